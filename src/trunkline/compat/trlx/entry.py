"""`trlx.train`: checks a trlX program's arguments, and runs the trunkline trainer that they describe."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from trunkline import distributed
from trunkline.compat.trlx.data.configs import TRLConfig
from trunkline.compat.trlx.data.default_configs import default_ilql_config, default_ppo_config, default_sft_config
from trunkline.compat.trlx.eval_callback import EvalCallback, Evaluation
from trunkline.compat.trlx.options import Schedule, max_prompt_length, method_of, native_options, warn_idle_fields
from trunkline.compat.trlx.rows import (
    Prompts,
    Rank0Reward,
    Reward,
    Texts,
    as_list,
    check_callable,
    default_prompt,
    sample_rows,
)
from trunkline.compat.trlx.trackers import trackers
from trunkline.compat.trlx.trained import CheckpointLinks, Trainer, checkpoint_to_resume
from trunkline.compat.trlx.trainer_classes import adapter_config, classes, open_model, open_tokenizer, within_blocks
from trunkline.data.prompts import PromptEncoder
from trunkline.data.render import Renderer
from trunkline.errors import TrunklineError
from trunkline.model.loading import ModelSource

# For each method, the arguments of `train` that it needs, and the arguments that it does not use.
_INPUTS = {
    "PPO": (("reward_fn",), ("samples", "rewards")),
    "RFT": (("reward_fn",), ("samples", "rewards")),
    "ILQL": (("samples", "rewards"), ("prompts",)),
    "SFT": (("samples",), ("rewards", "prompts")),
}


def train(
    model_path: Any = None,
    reward_fn: Callable[..., Any] | None = None,
    dataset: Any = None,
    samples: Iterable[Any] | None = None,
    rewards: Iterable[Any] | None = None,
    prompts: Iterable[Any] | None = None,
    eval_prompts: Iterable[Any] | None = None,
    metric_fn: Callable[..., Any] | None = None,
    config: TRLConfig | None = None,
    stop_sequences: Sequence[str] | None = None,
) -> Trainer:
    """Trains with the method that `config.train.trainer` names. `dataset` is the pair (samples, rewards).

    Without a config, the method is PPO if `reward_fn` is given, ILQL if `rewards` is given, and otherwise SFT.
    """
    if dataset is not None:
        samples, rewards = _pair(dataset, samples, rewards)
    if config is None:
        config = _preset(model_path, reward_fn, rewards)
    method = method_of(config)
    stops = _stops(stop_sequences)
    _check_inputs(method, reward_fn=reward_fn, samples=samples, rewards=rewards, prompts=prompts)
    if model_path is not None:
        config.model.model_path = model_path
    prompts = [] if prompts is None else as_list(prompts, "prompts")
    trainer_class, config_class = classes(method)
    args = config_class(**native_options(config, method, len(prompts) or config.train.batch_size, stops))
    warn_idle_fields(config, args)
    resume = checkpoint_to_resume(config.train, overwrite=args.overwrite_output_dir)
    callbacks = [Schedule(config.scheduler), CheckpointLinks(config.train), *trackers(config)]

    source = open_model(config.model, args.seed, args.trust_remote_code)
    args.num_layers_unfrozen = within_blocks(args.num_layers_unfrozen, source)
    encoder = _encoder(config, source)
    texts = Texts(encoder.renderer, stops)
    batch = args.per_device_train_batch_size
    prompts = prompts or [default_prompt(encoder.renderer)] * batch
    if samples is None:
        data = _online(config, method, reward_fn, Prompts(prompts, "prompts", encoder), texts)
    else:
        data = {"train_dataset": sample_rows(samples, rewards, encoder.renderer)}
    held_out = Prompts(prompts[:batch] if eval_prompts is None else eval_prompts, "eval_prompts", encoder)
    evaluation = Evaluation(method, held_out, texts, config.method.gen_kwargs, reward_fn, metric_fn)
    evaluation.check()

    model = source.name if source.given is None else source.given
    tokenizer = encoder.renderer.tokenizer
    native = trainer_class(
        model, args=args, processing_class=tokenizer, peft_config=adapter_config(config.model), **data
    )
    for callback in (EvalCallback(native, config.train, evaluation), *callbacks):
        native.add_callback(callback)
    native.train(resume)
    return Trainer(native, config, evaluation)


def _pair(dataset: Any, samples: Any, rewards: Any) -> tuple[Any, Any]:
    parts = as_list(dataset, "dataset")
    if len(parts) != 2 or samples is not None or rewards is not None:
        raise TrunklineError("dataset must be the pair (samples, rewards), and cannot be used with either argument.")
    return parts[0], parts[1]


def _preset(model_path: Any, reward_fn: Any, rewards: Any) -> TRLConfig:
    if reward_fn:
        config = default_ppo_config()
    elif rewards is not None:
        config = default_ilql_config()
    else:
        config = default_sft_config()
    if isinstance(model_path, str | os.PathLike):
        config.tokenizer.tokenizer_path = os.fspath(model_path)
    return config


def _stops(given: Any) -> list[str]:
    stops = [] if given is None else as_list(given, "stop_sequences")
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise TrunklineError(f"stop_sequences must hold strings that are not empty, but is {stops!r:.60}.")
    return stops


def _check_inputs(method: str, **given: Any) -> None:
    needed, unused = _INPUTS[method]
    if missing := [name for name in needed if given[name] is None]:
        raise TrunklineError(
            f"Accelerate{method}Trainer needs {' and '.join(missing)}. train.trainer picks the method."
        )
    if extra := [name for name in unused if given[name] is not None]:
        raise TrunklineError(f"Accelerate{method}Trainer does not use {' and '.join(extra)}. Check train.trainer.")


def _encoder(config: TRLConfig, source: ModelSource) -> PromptEncoder:
    """Returns an encoder that truncates prompts as the trainer does."""
    tokenizer = open_tokenizer(config.tokenizer, source.init_kwargs["trust_remote_code"])
    renderer = Renderer(tokenizer, source.stop_ids, source.decoder_start)
    room = max_prompt_length(config)
    length = int(config.train.seq_length)
    return PromptEncoder(
        renderer,
        length - room,
        source.context,
        source.vocabulary,
        max_length=room,
        max_length_cause=f"the {room} tokens that seq_length={length} leaves beside max_new_tokens={length - room}",
        strategy="left" if config.tokenizer.truncation_side == "left" else "right",
    )


def _online(config: TRLConfig, method: str, reward_fn: Any, prompts: Prompts, texts: Texts) -> dict[str, Any]:
    """Returns the `reward_funcs` and `train_dataset` of a PPO or RFT trainer."""
    on_rank0 = config.train.reward_only_in_main_process and distributed.world_size() > 1
    if not on_rank0 or distributed.rank() == 0:
        check_callable("reward_fn", reward_fn, prompts, "tokenizer")
    chunk = int(config.method.chunk_size) if method == "PPO" else sys.maxsize
    reward = Reward(reward_fn, prompts, texts, chunk, per_token=method == "PPO")
    return {"reward_funcs": Rank0Reward(reward) if on_rank0 else reward, "train_dataset": prompts.rows()}
