"""What the sampler asks of vLLM, wherever that runs."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from trunkline import distributed
from trunkline.errors import TrunklineError
from trunkline.model.policy import Policy
from trunkline.types import SamplingSpec

T = TypeVar("T")
LEAST_TEMPERATURE = 0.01  # vLLM raises a lower one to this
BANNED = -100.0  # the lowest bias that vLLM takes
# It can be no extra, since pip cannot resolve its requirements together with ours.
INSTALL = "pip install vllm==0.31.0, and then install trunkline again, which restores its newer transformers"


class BackendError(TrunklineError):
    """A failure that waiting, or sending the weights again, may mend."""


def on_first(function: Callable[[], T]) -> T:
    """As `ranks.on_first`. `BackendError` reaches every rank as itself, so that they all try again together."""

    def guarded() -> Any:
        try:
            return function(), None
        except BackendError as trouble:
            return None, str(trouble)

    result, trouble = distributed.run_on_rank0(guarded)
    if trouble:
        raise BackendError(trouble)
    return result


@dataclass(frozen=True)
class Order:
    """`count` continuations of `ids`. Equal orders give equal draws from equal weights."""

    ids: tuple[int, ...]
    count: int
    seed: int
    spec: SamplingSpec

    def parameters(self) -> dict[str, Any]:
        """Every field that shapes a draw, since vLLM fills those left out from the model's generation config."""
        spec = self.spec
        return {
            "n": self.count,
            "seed": self.seed,
            "max_tokens": spec.max_new_tokens,
            "min_tokens": min(spec.min_new_tokens, spec.max_new_tokens),
            "temperature": spec.temperature,
            "top_k": spec.top_k,
            "top_p": spec.top_p,
            "min_p": spec.min_p,
            "repetition_penalty": spec.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logit_bias": dict.fromkeys(spec.suppress_ids, BANNED) or None,
            "ignore_eos": True,
            "stop_token_ids": list(spec.stop_ids),
            "stop": list(spec.stop_strings),
            "skip_special_tokens": False,
            "logprobs": 0,
        }


@dataclass(frozen=True)
class Drawn:
    tokens: list[int]
    logprobs: list[float]


Answer = Future[list[Drawn]]


@dataclass(frozen=True)
class Facts:
    """What one engine says of itself."""

    name: str  # for messages
    dtype: torch.dtype
    context: int
    processed: bool  # whether its log-probs come after the temperature and the filters, or before both

    def gives_logprobs(self, spec: SamplingSpec) -> bool:
        """Whether they are those of the temperature-scaled full softmax."""
        if not self.processed:
            return spec.temperature in (0, 1)
        filtered = spec.top_k or spec.top_p < 1 or spec.min_p or spec.repetition_penalty != 1
        banned = spec.suppress_ids or spec.min_new_tokens
        return not (filtered or banned or 0 < spec.temperature < LEAST_TEMPERATURE)


class Backend(Protocol):
    """One or more copies of the model. A `place` is an index into `facts`."""

    facts: list[Facts]

    @property
    def own(self) -> range:
        """The places that this rank checks."""

    def refresh(self, policy: Policy, changed: bool) -> bool:
        """Collective. Leaves every place with the policy's weights and no older cache, and says if any were sent."""

    def start(self, order: Order, place: int) -> Answer:
        """Returns at once."""

    def wait(self, answers: Collection[Answer]) -> None:
        """Lets work go on for a moment, or until one of `answers` is done."""

    def recover(self, place: int, trouble: BackendError, tries: int) -> None:
        """Makes `place` ready for an order that has failed `tries` times, or raises. It needs no other rank."""

    def rest(self) -> None:
        """The rollout is over."""

    def close(self) -> None:
        """Training is over. A later `refresh` starts again."""
