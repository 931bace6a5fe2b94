"""What the policy says about one micro-batch, and the means to line other values up with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trunkline.tree.transfer import to_device, to_host
from trunkline.types import Floats


@dataclass(frozen=True)
class Scored:
    """One sample's values from a pass without gradients, each [targets]."""

    logprobs: Floats
    entropy: Floats
    heads: dict[str, Floats]
    reference: Floats | None


@dataclass(frozen=True, eq=False)
class Scores:
    """N targets of S samples, listed sample by sample. There is no padding to mask."""

    sample_ids: list[int]  # [S] which of the update's samples these are
    token_to_sample: Tensor  # [N] index into `sample_ids`
    logprobs: Tensor  # [N]
    entropy: Tensor  # [N]
    is_argmax: Tensor  # [N] whether the target is the model's first choice
    heads: dict[str, Tensor] = field(default_factory=dict)  # each [N, ...]
    reference: Tensor | None = None  # [N] log-probs under the reference policy, if asked for

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        """Concatenates the scores of several micro-batches."""
        starts = accumulate((len(part.sample_ids) for part in parts), initial=0)
        references = [part.reference for part in parts if part.reference is not None]
        return cls(
            [row for part in parts for row in part.sample_ids],
            torch.cat([part.token_to_sample + start for part, start in zip(parts, starts, strict=False)]),
            torch.cat([part.logprobs for part in parts]),
            torch.cat([part.entropy for part in parts]),
            torch.cat([part.is_argmax for part in parts]),
            {name: torch.cat([part.heads[name] for part in parts]) for name in parts[0].heads},
            torch.cat(references) if references else None,
        )

    def per_token(self, values: Sequence[Any]) -> Tensor:
        """[N], from one array of per-target values for each sample of the update."""
        return self._tensor(np.concatenate([values[row] for row in self.sample_ids]))

    def per_sample(self, values: Floats) -> Tensor:
        """[S], from one value for each sample of the update. Index it with `token_to_sample` to get [N]."""
        return self._tensor(values[self.sample_ids])

    def tensor(self, values: np.ndarray) -> Tensor:
        """Copies an array to the device of the scores."""
        return to_device(values, self.logprobs.device)

    def where(self, mask: np.ndarray) -> Tensor:
        """Returns the places where a host `mask` is true. Indexing with a mask on the device would wait for it."""
        return self.tensor(np.flatnonzero(mask))

    def sum_by_sample(self, values: Tensor) -> Tensor:
        """[N] to [S]."""
        return values.new_zeros(len(self.sample_ids)).index_add(0, self.token_to_sample, values)

    def mean_by_sample(self, values: Tensor) -> Tensor:
        """[N] to [S]."""
        return self.sum_by_sample(values) / self.sum_by_sample(torch.ones_like(values)).clamp(min=1)

    def by_row(self, counts: Sequence[int]) -> dict[int, Scored]:
        """Each sample's own values, on the host. `counts` says how many targets each of the S has."""
        references = [] if self.reference is None else [self.reference]
        logprobs, entropy, *rest = to_host([self.logprobs, self.entropy, *self.heads.values(), *references])
        heads, reference = dict(zip(self.heads, rest, strict=False)), rest[-1] if references else None
        results = {}
        for row, (start, end) in zip(self.sample_ids, pairwise(accumulate(counts, initial=0)), strict=True):
            own = slice(start, end)
            parts = {name: values[own] for name, values in heads.items()}
            results[row] = Scored(logprobs[own], entropy[own], parts, None if reference is None else reference[own])
        return results

    def _tensor(self, values: Floats) -> Tensor:
        return self.tensor(np.array(values, dtype=np.float32))
