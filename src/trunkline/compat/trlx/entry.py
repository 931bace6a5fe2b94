"""`trlx.train`: checks a trlX program's arguments, and runs the trunkline trainer that they describe."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from trunkline import distributed
from trunkline.compat.trlx.data.configs import TRLConfig
from trunkline.compat.trlx.data.default_configs import default_ilql_config, default_ppo_config, default_sft_config
from trunkline.compat.trlx.eval_callback import Cadence, Evaluation
from trunkline.compat.trlx.options import Schedule, method_of, name_idle, native_options, prompt_room
from trunkline.compat.trlx.rows import (
    FirstRankReward,
    Prompts,
    Reward,
    Texts,
    check_callable,
    listed,
    opening,
    sample_rows,
)
from trunkline.compat.trlx.trackers import trackers
from trunkline.compat.trlx.trained import Exports, Trainer, checkpoint_to_resume
from trunkline.compat.trlx.trainer_classes import adapter_config, classes, open_model, open_tokenizer, within_blocks
from trunkline.data.prompts import PromptEncoder
from trunkline.data.render import Renderer
from trunkline.errors import TrunklineError
from trunkline.model.loading import ModelSource

# Method: the arguments of `train` that it needs, and those that it has no use for.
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

    Without a config, `reward_fn` chooses PPO, `rewards` ILQL, and `samples` alone SFT.
    """
    samples, rewards = (samples, rewards) if dataset is None else _pair(dataset, samples, rewards)
    config = _preset(model_path, reward_fn, rewards) if config is None else config
    method, stops = method_of(config), _stops(stop_sequences)
    _check_inputs(method, reward_fn=reward_fn, samples=samples, rewards=rewards, prompts=prompts)
    config.model.model_path = config.model.model_path if model_path is None else model_path
    prompts = [] if prompts is None else listed(prompts, "prompts")
    trainer_class, config_class = classes(method)
    args = config_class(**native_options(config, method, len(prompts) or config.train.batch_size, stops))
    name_idle(config, args)
    resume = checkpoint_to_resume(config.train, overwrite=args.overwrite_output_dir)
    callbacks = [Schedule(config.scheduler), Exports(config.train), *trackers(config)]

    source = open_model(config.model, args.seed, args.trust_remote_code)
    args.num_layers_unfrozen = within_blocks(args.num_layers_unfrozen, source)
    encoder = _encoder(config, source)
    texts, batch = Texts(encoder.renderer, stops), args.per_device_train_batch_size
    prompts = prompts or [opening(encoder.renderer)] * batch
    if samples is None:
        data = _online(config, method, reward_fn, Prompts(prompts, "prompts", encoder), texts)
    else:
        data = {"train_dataset": sample_rows(samples, rewards, encoder.renderer)}
    held_out = Prompts(prompts[:batch] if eval_prompts is None else eval_prompts, "eval_prompts", encoder)
    evaluation = Evaluation(method, held_out, texts, config.method.gen_kwargs, reward_fn, metric_fn)
    evaluation.check()

    model, tokenizer = source.name if source.given is None else source.given, encoder.renderer.tokenizer
    native = trainer_class(
        model, args=args, processing_class=tokenizer, peft_config=adapter_config(config.model), **data
    )
    for callback in (Cadence(native, config.train, evaluation), *callbacks):
        native.add_callback(callback)
    native.train(resume)
    return Trainer(native, config, evaluation)


def _pair(dataset: Any, samples: Any, rewards: Any) -> tuple[Any, Any]:
    parts = listed(dataset, "dataset")
    if len(parts) != 2 or samples is not None or rewards is not None:
        raise TrunklineError("dataset is the pair (samples, rewards), and takes the place of those two arguments.")
    return parts[0], parts[1]


def _preset(model_path: Any, reward_fn: Any, rewards: Any) -> TRLConfig:
    preset = default_ppo_config if reward_fn else default_sft_config if rewards is None else default_ilql_config
    config = preset()
    if isinstance(model_path, str | os.PathLike):
        config.tokenizer.tokenizer_path = os.fspath(model_path)
    return config


def _stops(given: Any) -> list[str]:
    stops = [] if given is None else listed(given, "stop_sequences")
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise TrunklineError(f"stop_sequences must hold strings that are not empty, and is {stops!r:.60}.")
    return stops


def _check_inputs(method: str, **given: Any) -> None:
    needed, unused = _INPUTS[method]
    if missing := [name for name in needed if given[name] is None]:
        raise TrunklineError(
            f"Accelerate{method}Trainer needs {' and '.join(missing)}. train.trainer picks the method."
        )
    if extra := [name for name in unused if given[name] is not None]:
        raise TrunklineError(f"Accelerate{method}Trainer has no use for {' and '.join(extra)}. Check train.trainer.")


def _encoder(config: TRLConfig, source: ModelSource) -> PromptEncoder:
    """Cuts prompts as the trainer does."""
    tokenizer = open_tokenizer(config.tokenizer, source.init_kwargs["trust_remote_code"])
    renderer = Renderer(tokenizer, source.stop_ids, source.decoder_start)
    room, length = prompt_room(config), int(config.train.seq_length)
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
    on_first = config.train.reward_only_in_main_process and distributed.world_size() > 1
    if not (on_first and distributed.rank()):
        check_callable("reward_fn", reward_fn, prompts, "tokenizer")
    chunk = int(config.method.chunk_size) if method == "PPO" else sys.maxsize
    reward = Reward(reward_fn, prompts, texts, chunk, per_token=method == "PPO")
    return {"reward_funcs": FirstRankReward(reward) if on_first else reward, "train_dataset": prompts.rows()}
