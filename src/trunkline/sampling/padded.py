"""The fallback sampler. `generate` runs the model and its cache, whatever their kind; the draws are ours."""

from collections import abc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from trunkline._util.notices import warn
from trunkline.model.architecture import base_of
from trunkline.model.memory import is_out_of_memory, release_memory
from trunkline.model.policy import Policy
from trunkline.sampling.draw import draw
from trunkline.sampling.modes import Decoding
from trunkline.sampling.sampler import Decode, LogitsHook, Sampler, Sequence, Stream, out_of_memory
from trunkline.tree.batch import Rectangle, pack
from trunkline.types import SamplingSpec


@dataclass
class PaddedSampler(Sampler):
    policy: Policy
    decode: Decode
    max_rows: int
    max_tokens: int
    decoder_start: int | None = None
    pad: bool = True  # False batches only prompts of one length, for a model that mishandles left padding
    use_cache: bool = True
    name = "fallback: padded batches"

    def open(
        self, spec: SamplingSpec, hook: LogitsHook | None = None, span: int | None = None
    ) -> AbstractContextManager[Stream]:
        return closing(_PaddedStream(self, spec, hook))


class _PaddedStream:
    """A step is one batch's whole turn. No cache outlives it, so a later turn computes the earlier ones again."""

    def __init__(self, sampler: PaddedSampler, spec: SamplingSpec, hook: LogitsHook | None) -> None:
        self.sampler, self.spec, self.hook = sampler, spec, hook
        self.policy, self.decode, self.decoder_start = sampler.policy, sampler.decode, sampler.decoder_start
        self.decoding = Decoding(self.policy)
        self.waiting: list[Sequence] = []

    @property
    def ready(self) -> bool:
        return bool(self.waiting)

    def submit(self, siblings: abc.Sequence[Sequence]) -> None:
        self.waiting += siblings

    def resume(self, row: Sequence) -> None:
        self.waiting.append(row)

    def release(self, row: Sequence) -> None:
        """A row holds nothing between turns."""

    @contextmanager
    def running(self) -> Iterator[None]:
        model = base_of(self.policy.model)
        inherited = model.generation_config
        try:
            model.generation_config = GenerationConfig()  # or `generate` would fill unset fields from it
            with self.decoding():
                yield
        finally:
            model.generation_config = inherited

    def step(self) -> list[Sequence]:
        rows = self._batch()
        origins = {row: (len(row.tokens), row.random.bit_generator.state) for row in rows}
        try:
            if self.sampler.use_cache:
                self._generate(rows)
            else:
                self._recompute(rows)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        else:
            self.waiting = [row for row in self.waiting if row.finish_reason is None]
            return [row for row in rows if row.finish_reason]
        if len(rows) == 1:
            raise out_of_memory("one completion")
        for row, origin in origins.items():  # they will draw the same tokens again
            row.rewind(*origin)
        release_memory()  # outside the handler, because the traceback holds the cache
        self.sampler.max_rows = len(rows) // 2
        warn(f"Out of memory while sampling, so {self.sampler.max_rows} rows decode at once.")
        return []

    def close(self) -> None:
        self.decoding.close()

    def _batch(self) -> list[Sequence]:
        """The longest waiting row, and those nearest to it in length."""
        rows = sorted(self.waiting, key=lambda row: -_length(row))
        rows = [row for row in rows if self.sampler.pad or _length(row) == _length(rows[0])]
        return rows[: max(1, min(self.sampler.max_rows, self.sampler.max_tokens // self._width(rows)))]

    def _width(self, rows: list[Sequence]) -> int:
        """The greatest length that any of `rows` may reach in this turn."""
        return max(len(row.prompt) + row.turn_end(self.spec) for row in rows)

    def _recompute(self, rows: list[Sequence]) -> None:
        """The last resort: training's own forward over the whole row, for every token."""
        while live := [row for row in rows if row.finish_reason is None]:
            samples = [row.to_sample(0, self.decoder_start) for row in live]
            for batch in pack(samples, self.policy.budget, tree=False, whole=True):
                hidden = self.policy.hidden_states(batch)[self.policy.tensor(batch.last)]
                logits = self.policy.head.logits(hidden)
                steered = self.hook(hidden, logits) if self.hook else logits
                draw(steered, [[live[at]] for at in batch.sample_ids], self.spec, self.decode)

    def _generate(self, rows: list[Sequence]) -> None:
        model, head, hook = base_of(self.policy.model), self.policy.head, self.hook
        latest: dict[str, Tensor] = {}

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            """Draws from [rows, vocabulary] logits, and gives ones from which `generate` must pick the same."""
            live = [index for index, row in enumerate(rows) if row.finish_reason is None]
            if live:
                index = self.policy.tensor(np.array(live))
                # The model scales or caps its logits in half precision, and training's head does so in fp32.
                ours = logits[index] if head.layer is None else head.transform(latest["output"][index])
                steered = hook(latest["hidden"][index], ours) if hook else ours
                draw(steered, [[rows[at]] for at in live], self.spec, self.decode)
            ends = np.array([(row.tokens[-1], row.finish_reason is not None) for row in rows])
            tokens, latest["finished"] = self.policy.tensor(ends).T
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)

        def note(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            # Copies, since views would keep the prompts' states alive, and a model may scale its logits in place.
            latest.update(hidden=inputs[0][:, -1].clone(), output=output[:, -1].clone())

        def finished(ids: Tensor, _: Tensor, **unused: Any) -> Tensor:
            return latest["finished"].bool()

        contexts = [np.array([*row.prompt, *row.tokens]) for row in rows]
        prompts = Rectangle.of(contexts, pad_left=self.decoder_start is None)
        # Finished rows are fed on, and must stay in the model's context. A row that this cuts short waits again.
        steps = self._width(rows) - max(map(len, contexts))
        with ExitStack() as stack:
            if hook or head.layer is not None:
                stack.enter_context(model.get_output_embeddings().register_forward_hook(note))
            model.generate(
                input_ids=self.policy.tensor(prompts.ids),
                attention_mask=self.policy.tensor(prompts.mask),
                generation_config=GenerationConfig(
                    max_new_tokens=steps,
                    do_sample=False,
                    use_cache=True,
                    decoder_start_token_id=self.decoder_start,
                ),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )


def _length(row: Sequence) -> int:
    return len(row.prompt) + len(row.tokens)
