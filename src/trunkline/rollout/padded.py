"""The fallback sampler. `generate` runs the model and its cache, whatever their kind; the draws are ours."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from trunkline.model.linear import fast_linears
from trunkline.model.loading import base_of
from trunkline.model.modes import training_mode
from trunkline.model.policy import Policy
from trunkline.rollout.draw import draw
from trunkline.rollout.sampler import Decode, LogitsHook, Request, Row, rows_of
from trunkline.sample import Sample, SamplingSpec
from trunkline.tree.batch import Rectangle, pack


@dataclass
class PaddedSampler:
    policy: Policy
    decode: Decode
    max_rows: int
    max_tokens: int
    decoder_start: int | None = None
    pad: bool = True  # False batches only prompts of one length, for a model that mishandles left padding
    use_cache: bool = True

    def sample(
        self, requests: Sequence[Request], spec: SamplingSpec, version: int = 0, hook: LogitsHook | None = None
    ) -> list[list[Sample]]:
        groups = [rows_of(request) for request in requests]
        model = base_of(self.policy.model)
        inherited = model.generation_config
        try:
            model.generation_config = GenerationConfig()  # or `generate` would fill unset fields from it
            with (
                torch.no_grad(),
                training_mode(model, False),
                self.policy.autocast(),
                fast_linears(model, decoding=True),
            ):
                for rows in self._batches([row for group in groups for row in group], spec):
                    (self._generate if self.use_cache else self._recompute)(rows, spec, hook)
        finally:
            model.generation_config = inherited
        return [[row.to_sample(version, self.decoder_start) for row in group] for group in groups]

    def _batches(self, rows: list[Row], spec: SamplingSpec) -> Iterator[list[Row]]:
        rows = sorted(rows, key=lambda row: -len(row.prompt))
        for _, alike in groupby(rows, key=lambda row: self.pad or len(row.prompt)):
            waiting = list(alike)
            while waiting:
                size = max(1, min(self.max_rows, self.max_tokens // (len(waiting[0].prompt) + spec.max_new_tokens)))
                yield waiting[:size]
                waiting = waiting[size:]

    def _recompute(self, rows: list[Row], spec: SamplingSpec, hook: LogitsHook | None) -> None:
        """The last resort: training's own forward over the whole row, for every token."""
        while live := [row for row in rows if row.finish_reason is None]:
            samples = [row.to_sample(0, self.decoder_start) for row in live]
            for batch in pack(samples, self.policy.budget, tree=False, whole=True):
                hidden = self.policy.hidden_states(batch)[self.policy.tensor(batch.last)]
                logits = self.policy.head.logits(hidden)
                draw(hook(hidden, logits) if hook else logits, [[live[at]] for at in batch.rows], spec, self.decode)

    def _generate(self, rows: list[Row], spec: SamplingSpec, hook: LogitsHook | None) -> None:
        model = base_of(self.policy.model)
        latest: dict[str, Tensor] = {}

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            live = [index for index, row in enumerate(rows) if row.finish_reason is None]
            forced = torch.zeros_like(logits)
            if live:
                steered = hook(latest["hidden"][live], logits[live]) if hook else logits[live]
                draw(steered, [[rows[index]] for index in live], spec, self.decode)
            forced[range(len(rows)), [row.tokens[-1] for row in rows]] = 1
            return forced

        def finished(ids: Tensor, _: Tensor, **unused: Any) -> Tensor:
            return torch.tensor([row.finish_reason is not None for row in rows], device=ids.device)

        prompts = Rectangle.of([np.array(row.prompt) for row in rows], pad_left=self.decoder_start is None)
        with ExitStack() as stack:
            if hook:
                layer = model.get_output_embeddings()
                stack.enter_context(layer.register_forward_pre_hook(lambda _, x: latest.update(hidden=x[0][:, -1])))
            model.generate(
                input_ids=self.policy.tensor(prompts.ids),
                attention_mask=self.policy.tensor(prompts.mask),
                generation_config=GenerationConfig(
                    max_new_tokens=spec.max_new_tokens,
                    do_sample=False,
                    use_cache=True,
                    decoder_start_token_id=self.decoder_start,
                ),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
