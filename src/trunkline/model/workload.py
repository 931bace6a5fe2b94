"""What a run asks of a model on one rank, as far as that decides its memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from trunkline.tree.batch import pack
from trunkline.types import Sample

Step = Sequence[Sequence[Sample]]  # the examples of an update


@dataclass(frozen=True)
class RolloutSize:
    """What is sampled at once."""

    prompts: int
    group: int  # completions of each
    prompt_length: int  # the longest
    completion_length: int  # the limit


@dataclass(frozen=True)
class Workload:
    length: int  # of the longest row
    rows: int  # sequences in an update
    together: int = 1  # sequences that must share a micro-batch
    dropout: bool = False
    reference: bool = False  # whether a copy of the trained weights is kept
    rollout: RolloutSize | None = None
    mixed: bool = False  # whether an update takes completions one by one, and not in whole groups
    steps: Callable[[], Iterable[Step]] | None = None  # some updates as they will be, the largest among them

    @property
    def smallest_batch(self) -> int:
        """No budget makes a micro-batch smaller than this, at the longest row."""
        return self.length * self.together

    def largest_batch(self, budget: int, padded: bool) -> tuple[int, int, int]:
        """Returns the most tokens and the most targets in a micro-batch, and the most micro-batches in an update."""
        step, targets = self.rows * self.length, self.rows * self.length
        if self.rollout:
            targets = self.rows * self.rollout.completion_length
            prompts = self.rows if padded or self.mixed else -(-self.rows // self.rollout.group)
            step = prompts * self.rollout.prompt_length + targets
        tokens = min(step, max(budget, self.smallest_batch))
        if self.steps is None:
            return tokens, min(tokens, targets), -(-step // tokens)
        cuts = []
        for examples in self.steps():
            samples = [sample for example in examples for sample in example]
            together = [len(example) for example in examples] if self.together > 1 else 1
            cuts.append(pack(samples, budget, tree=not padded, together=together, whole=True))
        batches = [batch for cut in cuts for batch in cut]
        tokens = min(tokens, max(batch.size for batch in batches))
        return tokens, min(tokens, max(len(batch.target) for batch in batches)), max(map(len, cuts))
