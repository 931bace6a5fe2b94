"""The softmax over a vocabulary, as training's head and the samplers both read it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.cpu import layers
from trunkline.cpu.check import usable


def entropy_of(logprobs: Tensor, probs: Tensor) -> Tensor:
    """[rows] from [rows, vocabulary]. A banned token adds 0 rather than 0 × infinity."""
    return -(probs * logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1)


def probs_of(logits: Tensor) -> Tensor:
    """Returns `Distribution.of(logits).probs`, without the passes over the vocabulary that its other fields take."""
    return layers.softmax(logits)[0] if _suits_kernel(logits) else logits.log_softmax(-1).exp_()


def _suits_kernel(logits: Tensor) -> bool:
    return logits.is_cpu and logits.dtype == torch.float32 and usable()


@dataclass(frozen=True)
class Distribution:
    """The softmax of [rows, vocabulary] logits, outside autograd."""

    logits: Tensor
    probs: Tensor  # [rows, vocabulary]
    top: Tensor  # [rows] the largest logit
    log_sum: Tensor  # [rows] of exp(logit - top)
    entropy: Tensor  # [rows]

    @classmethod
    def of(cls, logits: Tensor) -> "Distribution":
        if _suits_kernel(logits):
            probs, summary = layers.softmax(logits)
            return cls(logits, probs, *summary.unbind(1))
        logprobs = logits.log_softmax(-1)
        probs = logprobs.exp()
        return cls(logits, probs, logits.amax(-1), -logprobs.amax(-1), entropy_of(logprobs, probs))

    def logprobs(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """[n], for [n] tokens and the row of each."""
        return self.logits[rows, tokens] - self.top[rows] - self.log_sum[rows]
