"""The trunkline trainer behind each of trlX's trainers, and the model and tokenizer that it is given.

This is the only file of the translator that uses a trainer's private attributes.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers

import trunkline
from trunkline.compat.trlx.data.configs import ModelConfig, TokenizerConfig
from trunkline.config.grpo import RolloutShape
from trunkline.data.feed import ListFeed
from trunkline.data.prompts import Prompt
from trunkline.errors import TrunklineError
from trunkline.methods.online import Replay
from trunkline.model.loading import ModelSource
from trunkline.train.journal import Journal
from trunkline.trainers.base import Trainer
from trunkline.trainers.ppo import PPOTrainer


def open_model(config: ModelConfig, seed: int, trust_remote_code: bool) -> ModelSource:
    """Opens the model without loading weights. A transformers config in place of a path gives random weights."""
    model = config.model_path
    if isinstance(model, transformers.PretrainedConfig):
        transformers.set_seed(seed)
        seq2seq = model.is_encoder_decoder
        loader = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
        model = loader.from_config(model, trust_remote_code=trust_remote_code)
    source = ModelSource(model, config.model_extra_configs, trust_remote_code)
    kind = "seq2seq" if source.config.is_encoder_decoder else "causal"
    if config.model_arch_type != kind:
        raise TrunklineError(f"model.model_arch_type is {config.model_arch_type!r}, but this model is {kind!r}.")
    return source


def within_blocks(unfrozen: int, source: ModelSource) -> int:
    """Limits `unfrozen` to the model's number of layers, since in trlX a larger number means all of them."""
    config = source.config.get_text_config()
    counts = (getattr(config, name, None) for name in ("num_decoder_layers", "decoder_layers", "num_hidden_layers"))
    return min(unfrozen, next(filter(None, counts), unfrozen))


def open_tokenizer(config: TokenizerConfig, trust_remote_code: bool) -> Any:
    role = "the tokenizer, which does not follow model_path, from tokenizer.tokenizer_path"
    source = ModelSource(config.tokenizer_path, config.tokenizer_extra_configs, trust_remote_code, role)
    tokenizer = source.read_tokenizer(**source.init_kwargs)
    tokenizer.padding_side, tokenizer.truncation_side = config.padding_side, config.truncation_side
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def adapter_config(config: ModelConfig) -> Any:
    import peft

    given = config.peft_config or None
    if isinstance(given, Mapping):
        kinds: Mapping[Any, Any] = peft.PEFT_TYPE_TO_CONFIG_MAPPING
        if given.get("peft_type") not in kinds:
            raise TrunklineError(
                f"model.peft_config needs a peft_type such as 'LORA', but has {given.get('peft_type')!r}."
            )
        kind = kinds[given["peft_type"]]
        if unknown := sorted(given.keys() - inspect.signature(kind).parameters.keys() - {"peft_type"}):
            raise TrunklineError(f"model.peft_config: {kind.__name__} has no {', '.join(unknown)}.")
        given = kind(**{name: value for name, value in given.items() if name != "peft_type"})
    if given is not None and given.is_prompt_learning:
        raise TrunklineError("model.peft_config: prompt and prefix tuning are not supported. Use LoRA or a variant.")
    return given


class _Endless(ListFeed[Prompt]):
    def take(self, count: int) -> list[Prompt]:
        taken: list[Prompt] = []
        while len(taken) < count:
            taken += super().take(count - len(taken))
        return taken


class AcceleratePPOTrainer(PPOTrainer):
    """A PPO trainer that repeats the prompts until a rollout is full, however few they are, as trlX does."""

    def _replay(self, shape: RolloutShape, notes: list[str], *, shuffle_passes: bool = False) -> Replay:
        replay, args = super()._replay(shape, notes, shuffle_passes=shuffle_passes), self.args
        replay.feed = _Endless(self._prepared.train.items, args.order_seed if args.shuffle_dataset else None)
        return replay


def classes(method: str) -> tuple[Any, Any]:
    trainer = AcceleratePPOTrainer if method == "PPO" else getattr(trunkline, f"{method}Trainer")
    return trainer, getattr(trunkline, f"{method}Config")


def journal_of(native: Trainer) -> Journal:
    """Returns the trainer's journal, which can add trlX's metrics to a step's line in metrics.jsonl. `log` cannot."""
    return native._loop.journal
