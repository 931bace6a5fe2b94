"""A one-label sequence classifier behind `Policy`'s interface, for value and reward models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trunkline.model.head import Head
from trunkline.model.modes import training_mode
from trunkline.model.policy import Policy
from trunkline.model.probe import TOLERANCE, exact_as_possible, probe_samples, tree_objection, tuned_or_not
from trunkline.model.scores import Scores
from trunkline.model.wrappers import base_of
from trunkline.tree.batch import Batch, PaddedBatch
from trunkline.tree.hook import Unsupported
from trunkline.types import Ints, Sample


class Classifier(Policy):
    """A causal one is read at each sample's last token, known by position and never by the pad id.

    Any other runs its own forward on padded batches. `Scores.heads["score"]` is [samples].
    """

    reads_whole = True

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        layer = getattr(base_of(model), "score", None)
        super().__init__(model, Head(layer if isinstance(layer, nn.Module) else None, 1), dtype)
        with torch.no_grad(), training_mode(model, False), exact_as_possible(self):
            self.fallback, self.tuned, samples = "it reads its input both ways", False, probe_samples(self)
            if self.head.layer is not None:
                self.fallback = None
                self.fallback = tree_objection(self, samples, self._compare)
            plain, self.tuned = self._scores(samples), True
            tuned_or_not(self, lambda: self._hold_to(plain, self._scores(samples), "scores"))

    def forward(self, batch: Batch, temperature: float = 1.0, reference: Any = None) -> Scores:
        with self.autocast():
            if self.head.layer is not None:
                scores = self.head.layer(self.hidden_states(batch)[self.tensor(batch.last)])
            else:
                assert isinstance(batch, PaddedBatch)
                ids = np.where(batch.tokens.mask, batch.tokens.ids, self.text_config.pad_token_id or 0)
                scores = self.model(input_ids=self.tensor(ids), attention_mask=self.tensor(batch.tokens.mask)).logits
        none = torch.zeros(0, device=self.device)
        return Scores(batch.rows, none.long(), none, none, none, {"score": scores[:, 0].float()})

    def _trunk(self, **arrays: Ints | Tensor) -> Tensor:
        inputs = {name: self.tensor(values) for name, values in arrays.items()}
        return base_of(self.model).base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)

    def _compare(self, _: Policy, samples: Sequence[Sample]) -> None:
        for batch in self.batches(samples):
            with self.running(batch), self.autocast():
                ours = self.hidden_states(batch)[batch.last].float()
            with self.autocast():
                stock = torch.stack([self._trunk(input_ids=samples[row].ids[None])[-1] for row in batch.rows]).float()
            self._hold_to(stock, ours, "hidden states")

    def _scores(self, samples: Sequence[Sample]) -> Tensor:
        return torch.cat(self.read(self.batches(samples), lambda scores: scores.heads["score"], 1.0))

    def _hold_to(self, stock: Tensor, ours: Tensor, what: str) -> None:
        if not (gap := float((ours - stock).norm() / stock.norm().clamp(min=1e-2))) <= TOLERANCE[self.rounding]:
            raise Unsupported(f"its {what} differ from the stock forward by {gap:.1e}")
