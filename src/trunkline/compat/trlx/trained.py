"""What `train` returns."""

import os
from pathlib import Path
from typing import Any

import torch

from trunkline.compat.trlx import gen_kwargs
from trunkline.compat.trlx.data.configs import TRLConfig
from trunkline.compat.trlx.evaluation import Evaluation
from trunkline.compat.trlx.exports import MODEL
from trunkline.compat.trlx.generation import continue_ids, padded, unpadded
from trunkline.compat.trlx.options import rollout_kwargs
from trunkline.errors import TrunklineError
from trunkline.model.sharding.shards import is_sharded
from trunkline.rollout.collector import GENERATING


class _Wrapper(torch.nn.Module):
    """As in trlX, `base_model` is the whole language model. On the model itself that name is its headless trunk."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.base_model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._check_whole("forward")
        return self.base_model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        model = vars(self).get("_modules", {}).get("base_model")
        if name in ("generate", "save_pretrained", "push_to_hub"):
            self._check_whole(name)
        return model if name == "base_model" else getattr(model, name)

    def _check_whole(self, name: str) -> None:
        if is_sharded(self.base_model):
            raise TrunklineError(
                f"trainer.model.{name} needs whole weights, and they are sharded. Call trainer.generate or "
                "trainer.save_pretrained on every rank."
            )


class Trainer:
    """trlX's methods on `native`, the trunkline trainer that did the work."""

    def __init__(self, native: Any, config: TRLConfig, evaluation: Evaluation) -> None:
        self.native, self.config, self._evaluation = native, config, evaluation
        self.model, self.tokenizer = _Wrapper(native.model), native.processing_class
        self.reward_fn, self.metric_fn = evaluation.reward_fn, evaluation.metric_fn
        self._calls = 0

    @property
    def iter_count(self) -> int:
        return int(self.native.state.global_step)

    @property
    def accelerator(self) -> Any:
        return self.native.accelerator

    def save_pretrained(self, directory: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        """The model or its adapter, its heads and the tokenizer. By default to `hf_model` in `checkpoint_dir`."""
        if refused := [name for name, value in kwargs.items() if (name, value) != ("safe_serialization", True)]:
            raise TrunklineError(f"save_pretrained cannot honour {', '.join(refused)}. Use trainer.model's own.")
        folder = Path(directory or Path(self.config.train.checkpoint_dir) / MODEL)
        self.native.save_model(folder)

    def evaluate(self) -> dict[str, float]:
        return self._evaluation(self.native)

    def generate(self, input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        """Samples as training did. Ids give a tensor laid out as transformers' is, and strings give the outputs."""
        return self._generate(input_ids, attention_mask, rollout_kwargs(self.config)[0] | _checked(kwargs))

    def generate_eval(self, input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        """The same with `gen_kwargs`, even where there are `gen_experience_kwargs`."""
        return self._generate(
            input_ids, attention_mask, gen_kwargs.unswept(self.config.method.gen_kwargs) | _checked(kwargs)
        )

    def _generate(self, given: Any, attention_mask: Any, setting: dict[str, Any]) -> Any:
        texts, tokenizer, count = self._evaluation.texts, self.tokenizer, setting.pop("num_return_sequences", 1)
        if isinstance(given, str) or not isinstance(count, int) or count < 1:
            raise TrunklineError(
                "generate takes input_ids or a list of strings, and num_return_sequences of 1 or more."
            )
        if isinstance(given, list | tuple) and all(isinstance(prompt, str) for prompt in given):
            prompts = [texts.renderer.prompt(prompt) for prompt in given]
            return [texts.output(ids) for ids in self._sample(prompts, count, setting)]
        input_ids, pad, start = torch.as_tensor(given), tokenizer.pad_token_id, texts.renderer.decoder_start
        prompts = unpadded(input_ids, attention_mask, None if pad == tokenizer.eos_token_id else pad)
        starts = input_ids if start is None else input_ids.new_full((len(input_ids), 1), start)
        return padded(starts.repeat_interleave(count, 0), self._sample(prompts, count, setting), pad or 0)

    def _sample(self, prompts: list[list[int]], count: int, setting: dict[str, Any]) -> list[list[int]]:
        self._calls += 1
        repeated, key = [ids for ids in prompts for _ in range(count)], (GENERATING, self.iter_count, self._calls)
        return continue_ids(self.native, self._evaluation.method, repeated, setting, key)


def _checked(kwargs: dict[str, Any]) -> dict[str, Any]:
    if "max_length" in kwargs and "max_new_tokens" not in kwargs:
        raise TrunklineError("generate cannot honour max_length, since max_new_tokens overrides it. Give that.")
    return kwargs
