"""The types that cross every package: a sequence to train on, and how to draw one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, eq=False)
class Sample:
    """One token sequence. A token with a non-zero weight is a *target*, predicted from those before it.

    Nothing is ever inferred from the pad id. For an encoder-decoder, `source_ids` feed the encoder and
    `ids` are the decoder's, beginning with its start token.
    """

    ids: Ints  # [length]
    weights: Floats  # [length]; the first is 0, since nothing predicts it
    sampler_logprobs: Floats | None = None  # [targets]
    sampler_entropy: Floats | None = None  # [targets]
    finish_reason: FinishReason | None = None
    policy_version: int | None = None  # updates made before it was sampled
    source_ids: Ints | None = None
    labels: Ints | None = None  # [length]; what to predict at each target, where that is not `ids`
    preferred: bool | None = None  # in preference data: chosen or desirable, or not
    margin: float = 0.0  # by which a reward model should set its pair apart

    def __post_init__(self) -> None:
        assert len(self.ids) == len(self.weights) > 0 and self.weights[0] == 0

    @classmethod
    def of(cls, context: Sequence[int] | Ints, targets: Sequence[int] | Ints, **fields: Any) -> "Sample":
        """A context followed by targets of weight 1."""
        ids = np.array([*context, *targets], dtype=np.int64)
        return cls(ids, (np.arange(len(ids)) >= len(context)).astype(np.float32), **fields)

    @cached_property
    def targets(self) -> Ints:
        """Positions of the targets in `ids`."""
        return np.flatnonzero(self.weights)

    @property
    def target_weights(self) -> Floats:
        return self.weights[self.targets]

    @property
    def target_ids(self) -> list[int]:
        return (self.ids if self.labels is None else self.labels)[self.targets].tolist()

    @property
    def size(self) -> int:
        return len(self.ids) + (0 if self.source_ids is None else len(self.source_ids))


@dataclass(frozen=True)
class SamplingSpec:
    """Drives sampler and trainer alike.

    Log-probs are those of the temperature-scaled full softmax. The filters and the penalty decide only
    which token is drawn. Temperature 0 is greedy, and reports log-probs at temperature 1.
    """

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    suppress_ids: tuple[int, ...] = ()
    stop_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()


def shared_prefix(a: Sequence[int] | NDArray[np.integer[Any]], b: Sequence[int] | NDArray[np.integer[Any]]) -> int:
    """How many leading ids `a` and `b` have in common."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(np.asarray(a[:length]) != np.asarray(b[:length]))
    return int(differences[0]) if len(differences) else length


GAP = "sampling/sampling_logp_difference"  # the metrics' prefix
STOPPING_GAP = {"float32": 5e-3, "float16": 0.1, "bfloat16": 0.5}  # for the built-in sampler; far above rounding
