"""Connects an online trainer to vLLM."""

from functools import partial
from math import inf
from typing import Any

from transformers import TrainerCallback

from trunkline._util.notices import notice
from trunkline.config.online import OnlineConfig
from trunkline.engine.setup import Setup
from trunkline.errors import TrunklineError
from trunkline.sampling.vllm.backend import Backend
from trunkline.sampling.vllm.colocated import Colocated
from trunkline.sampling.vllm.sampler import VllmSampler
from trunkline.sampling.vllm.servers import Servers
from trunkline.sampling.vllm.weights import check_adapter, check_reloadable


def connect(setup: Setup, args: OnlineConfig) -> Backend:
    """Makes every check that needs no weights, and holds prompts to vLLM's context."""
    source = setup.source
    if source.decoder_start is not None:
        raise TrunklineError("use_vllm takes a causal model, and this is an encoder-decoder. Leave use_vllm off.")
    if setup.adapter_config:
        check_adapter(setup.adapter_config)
    quantised = any(map(_is_quantised, (source.init_kwargs, vars(source.config))))
    engine: Backend
    if args.vllm_mode == "colocate":
        check_reloadable(source.config)
        context = args.vllm_max_model_length
        if context and source.context and context > source.context:
            raise TrunklineError(f"vllm_max_model_length={context} is over the model's context of {source.context}.")
        engine = Colocated(args, setup.tokenizer, quantised, partial(_longest_sequence, setup))
    elif (source.grow_to or 0) > source.config.get_text_config().vocab_size:
        raise TrunklineError(
            "chat_template_path brings new tokens, which a vLLM server cannot take on. Save the model with them "
            "first, and serve that."
        )
    else:
        engine = Servers(args, source.config, setup.device, quantised)
        context = min(facts.context for facts in engine.facts)
    if context and context < (source.context or context + 1):
        notice(f"The context is held to {context} tokens, which is vLLM's.")
        source.context = context
    return engine


def _longest_sequence(setup: Setup) -> int:
    prompts: Any = setup.training_rows
    encoder = prompts.encoder
    return max(min(prompts.tally.lengths[at], encoder.room[0] or inf) for at in prompts.tally.used) + encoder.new_tokens


def _is_quantised(settings: dict[str, Any]) -> bool:
    return settings.get("quantization_config") is not None


class WeightWatcher(TrainerCallback):
    """A resume loads weights just before a run begins, and `load_best_model_at_end` just before it ends."""

    def __init__(self, sampler: VllmSampler) -> None:
        self.sampler = sampler

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.sampler.weights_changed()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.sampler.close()

    on_train_end = on_train_begin
