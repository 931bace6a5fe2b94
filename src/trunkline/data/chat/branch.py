"""A sample that is stored as its difference from an earlier one, so that a long chat's samples share their history."""

from dataclasses import dataclass

import numpy as np

from trunkline.data.chat.encoder import Ids
from trunkline.types import Floats, Sample


@dataclass(frozen=True, eq=False, repr=False)
class SampleDiff:
    """A sample that consists of the first `kept` tokens of `parent`, followed by `ids`."""

    parent: "SampleDiff | None"
    kept: int
    ids: Ids
    weights: Floats  # one loss weight for each of `ids`
    extends: bool  # whether all of `parent` is kept, with its weights. If not, the kept tokens are not trained
    first_target: int  # a position in the full sample, or 0 if there is no target

    @classmethod
    def empty(cls) -> "SampleDiff":
        return cls(None, 0, np.zeros(0, np.int32), np.zeros(0, np.float32), False, 0)

    def __len__(self) -> int:
        return self.kept + len(self.ids)

    def grown(self, dropped: int, ids: Ids, weights: Floats) -> "SampleDiff":
        """Returns a new sample in which `ids` replace the last `dropped` tokens."""
        kept = len(self) - dropped
        trained = weights != 0
        if kept == 0:
            trained[:1] = False  # nothing predicts the first token
        own = kept + int(trained.argmax()) if trained.any() else 0
        first_target = self.first_target if self.first_target and not dropped else own
        return SampleDiff(self, kept, ids.copy(), weights.copy(), not dropped, first_target)

    def part(self, span: slice = slice(None)) -> Sample:
        """Returns the tokens in `span` as a sample of their own."""
        start, end, _ = span.indices(len(self))
        ids, weights = np.empty(end - start, np.int64), np.zeros(end - start, np.float32)
        branch: SampleDiff | None = self
        weighted = True
        while branch is not None and end > start:
            begin = max(branch.kept, start)
            if begin < end:
                own, place = slice(begin - branch.kept, end - branch.kept), slice(begin - start, end - start)
                ids[place] = branch.ids[own]
                end = begin
                if weighted:
                    weights[place] = branch.weights[own]
            weighted = weighted and branch.extends
            branch = branch.parent
        weights[0] = 0
        return Sample(ids, weights)

    def ends_with(self, ids: Ids) -> bool:
        return not len(ids) or np.array_equal(self.part(slice(-len(ids), None)).ids, ids)


Uncut = Sample | SampleDiff
