"""What a method asks of a sampler, and one completion in the making."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from trunkline.sample import FinishReason, Sample, SamplingSpec

if TYPE_CHECKING:
    from torch import Tensor

Decode = Callable[[list[int]], str]
# ([rows, hidden] states, [rows, vocabulary] logits) -> the logits to sample from
LogitsHook = Callable[["Tensor", "Tensor"], "Tensor"]


@dataclass(frozen=True)
class Request:
    """`count` completions of one prompt. Draws follow from `key` and the sample's number, and nothing else."""

    prompt: tuple[int, ...]
    count: int
    key: tuple[int, ...]


class Sampler(Protocol):
    def sample(
        self, requests: Sequence[Request], spec: SamplingSpec, version: int = 0, hook: LogitsHook | None = None
    ) -> list[list[Sample]]:
        """A group for each request, from the policy's weights at `version`. It holds no memory afterwards."""
        ...


@dataclass(eq=False)
class Row:
    prompt: tuple[int, ...]
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def append(self, token: int, logprob: float, entropy: float, spec: SamplingSpec, decode: Decode) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.entropy.append(entropy)
        if token in spec.stop_ids or self._wrote_stop_string(spec, decode):
            self.finish_reason = "stop"
        elif len(self.tokens) >= spec.max_new_tokens:
            self.finish_reason = "length"

    def to_sample(self, version: int, decoder_start: int | None = None) -> Sample:
        return Sample.of(
            self.prompt if decoder_start is None else [decoder_start],
            self.tokens,
            sampler_logprobs=np.array(self.logprobs, dtype=np.float32),
            sampler_entropy=np.array(self.entropy, dtype=np.float32),
            finish_reason=self.finish_reason,
            policy_version=version,
            source_ids=None if decoder_start is None else np.array(self.prompt, dtype=np.int64),
        )

    def _wrote_stop_string(self, spec: SamplingSpec, decode: Decode) -> bool:
        if not spec.stop_strings or len(self.tokens) < spec.min_new_tokens:
            return False
        # A token is at least a byte. Two more keep a decoder from stripping the string's leading space.
        tail = decode(self.tokens[-max(len(stop.encode()) for stop in spec.stop_strings) - 2 :])
        return any(stop in tail for stop in spec.stop_strings)


def rows_of(request: Request) -> list[Row]:
    return [Row(request.prompt, np.random.default_rng([*request.key, number])) for number in range(request.count)]
