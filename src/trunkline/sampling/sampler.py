"""What a method asks of a sampler, and one completion in the making."""

from collections import abc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from trunkline.errors import OutOfMemoryError
from trunkline.types import FinishReason, Floats, Sample, SamplingSpec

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


@dataclass(eq=False)
class Sequence:
    """The four lists run in step, over all that follows the prompt. A token that was not sampled has weight 0.

    A log-prob or an entropy that the sampler cannot give is NaN.
    """

    prompt: tuple[int, ...]
    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # of the latest turn
    turn_start: int = 0  # where that turn begins in `tokens`
    limit: int | None = None  # see `turn_end`
    resumable: bool = False  # the stream keeps its KV after a turn, until it is resumed or released
    lag: int = 0  # updates between its sampling and the rollout that it belongs to

    def append(self, token: int, logprob: float, entropy: float, spec: SamplingSpec, decode: Decode) -> None:
        self.tokens.append(token)
        self.weights.append(1.0)
        self.logprobs.append(logprob)
        self.entropy.append(entropy)
        if token in spec.stop_ids or self._wrote_stop_string(spec, decode):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.turn_end(spec):
            self.finish_reason = "length"

    def begin_turn(self, keep: int, given: abc.Sequence[int], limit: int) -> None:
        """Cuts the row to `keep` tokens, and puts `given` between those and the next turn."""
        self.tokens[keep:] = given
        for values in (self.weights, self.logprobs, self.entropy):
            values[keep:] = [0.0] * len(given)
        self.turn_start, self.limit, self.finish_reason = len(self.tokens), limit, None

    def rewind(self, length: int, random_state: Mapping[str, Any]) -> None:
        """Takes back the draws of this turn since the row had `length` tokens and that state."""
        for values in (self.tokens, self.weights, self.logprobs, self.entropy):
            del values[length:]
        self.random.bit_generator.state, self.finish_reason = random_state, None

    def turn_end(self, spec: SamplingSpec) -> int:
        """The length of `tokens` at which the turn is cut off."""
        return self.limit or spec.max_new_tokens

    @property
    def turn_length(self) -> int:
        return len(self.tokens) - self.turn_start

    def to_sample(self, version: int, decoder_start: int | None = None) -> Sample:
        context = self.prompt if decoder_start is None else [decoder_start]
        trained = np.flatnonzero(self.weights)
        return Sample(
            np.array([*context, *self.tokens], dtype=np.int64),
            np.array([0.0] * len(context) + self.weights, dtype=np.float32),
            sampler_logprobs=_if_known(np.array(self.logprobs, dtype=np.float32)[trained]),
            sampler_entropy=_if_known(np.array(self.entropy, dtype=np.float32)[trained]),
            finish_reason=self.finish_reason,
            policy_version=version - self.lag,
            source_ids=None if decoder_start is None else np.array(self.prompt, dtype=np.int64),
        )

    def _wrote_stop_string(self, spec: SamplingSpec, decode: Decode) -> bool:
        if not spec.stop_strings or self.turn_length < spec.min_new_tokens:
            return False
        # A token is at least a byte. Two more keep a decoder from stripping the string's leading space.
        reach = max(len(stop.encode()) for stop in spec.stop_strings) + 2
        tail = decode(self.tokens[-min(reach, self.turn_length) :])
        return any(stop in tail for stop in spec.stop_strings)


def _if_known(values: Floats) -> Floats | None:
    return None if np.isnan(values).any() else values


class Stream(Protocol):
    """A running sampler, which rows may join between any two steps. The weights must not change while it is in use."""

    @property
    def ready(self) -> bool:
        """Whether a step has anything to do."""

    def submit(self, siblings: abc.Sequence[Sequence]) -> None:
        """Queues new rows of one prompt."""

    def resume(self, row: Sequence) -> None:
        """Queues a resumable row for the turn that `Sequence.begin_turn` has set up."""

    def release(self, row: Sequence) -> None:
        """Frees what a resumable row holds after its last turn."""

    def running(self) -> AbstractContextManager[None]:
        """Must be open around steps. Outside it, the model and torch are as the caller left them."""

    def step(self) -> list[Sequence]:
        """Makes some progress, and returns the rows whose turn ended."""


class Sampler(Protocol):
    name: str = "built in"  # for the plan of a run
    decoder_start: int | None = None  # set for an encoder-decoder

    def open(
        self, spec: SamplingSpec, hook: LogitsHook | None = None, span: int | None = None
    ) -> AbstractContextManager[Stream]:
        """Memory is planned for `span` tokens after each prompt, or `max_new_tokens`.

        It is freed on leaving, but for what CUDA graphs point into, which stays if training can spare it.
        """

    def sample(
        self, requests: abc.Sequence[Request], spec: SamplingSpec, version: int = 0, hook: LogitsHook | None = None
    ) -> list[list[Sample]]:
        """A group for each request, from the policy's weights at `version`."""
        groups = [sequences_of(request) for request in requests]
        with self.open(spec, hook) as stream, stream.running():
            for group in groups:
                stream.submit(group)
            while stream.ready:
                stream.step()
        return [[row.to_sample(version, self.decoder_start) for row in group] for group in groups]

    def sample_ahead(self, requests: abc.Sequence[Request], spec: SamplingSpec) -> None:
        """Collective. A hint that this rank will submit `requests` after the next update, and may start them now."""
        return

    def settle(self, samples: list[Sample], spec: SamplingSpec, version: int) -> tuple[list[Sample], dict[str, float]]:
        """Collective. A whole rollout with any missing log-probs filled in, and the sampler's own metrics."""
        return samples, {}


def out_of_memory(what: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"Out of memory while sampling {what}. "
        "Try a lower max_completion_length, shorter or fewer prompts, a LoRA adapter, or use_vllm=True."
    )


def sequences_of(request: Request) -> list[Sequence]:
    return [Sequence(request.prompt, np.random.default_rng([*request.key, number])) for number in range(request.count)]
