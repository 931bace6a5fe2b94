"""Turns a `TRLConfig` into the options of a trunkline config, and refuses by name whatever is not supported."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from numbers import Real
from typing import Any

from transformers import TrainerCallback

from trunkline import distributed
from trunkline.compat.trlx import generation
from trunkline.compat.trlx.data.configs import OptimizerConfig, SchedulerConfig, TRLConfig
from trunkline.compat.trlx.data.method_configs import METHODS, MethodConfig, check_assigned
from trunkline.config.idle import warn_idle
from trunkline.config.options import Options
from trunkline.config.strategies import accelerate_settings
from trunkline.config.strategies.plan import read_object
from trunkline.errors import TrunklineError, suggest

# For each of trlX's optimizers, its name in trunkline and its default weight decay.
_OPTIMIZERS = {
    "adam": ("adamw_torch", 0.0),
    "adamw": ("adamw_torch", 0.01),
    "adam_8bit_bnb": ("adamw_bnb_8bit", 0.0),
    "adamw_8bit_bnb": ("adamw_bnb_8bit", 0.01),
    "sgd": ("sgd", 0.0),
}
# For each of trlX's schedulers, its arguments and their defaults. None marks a required argument.
_SCHEDULES: dict[str, dict[str, float | None]] = {
    "cosine_annealing": {"T_max": None, "eta_min": 0.0},
    "linear": {"start_factor": 1 / 3, "end_factor": 1.0, "total_iters": 5},
}
_COUNTS = {
    "train": ("total_steps", "seq_length", "epochs", "batch_size", "checkpoint_interval", "eval_interval"),
    "method": ("num_rollouts", "chunk_size", "ppo_epochs"),
}
_SAME_NAMES = {
    "PPO": (
        *("ppo_epochs", "init_kl_coef", "horizon", "gamma", "lam"),
        *("cliprange", "cliprange_value", "vf_coef", "cliprange_reward"),
    ),
    "ILQL": ("tau", "gamma", "cql_scale", "awac_scale", "alpha", "beta", "steps_for_target_q_sync", "two_qs"),
    "RFT": ("start_percentile", "end_percentile", "n_improve_steps", "n_generations_per_prompt"),
    "SFT": (),
}
_TRACKER_FIELDS = {
    **dict.fromkeys(("run_name", "entity_name", "group_name", "tags"), ("wandb",)),
    "logging_dir": ("wandb", "tensorboard"),
}
_ADJUSTABLE = {"max_grad_norm", "logging_steps"}  # trlX has no field for these, so trainer_kwargs may set them


def method_of(config: TRLConfig) -> str:
    """Checks the config, and returns its method: "PPO", "ILQL", "SFT" or "RFT"."""
    if not isinstance(config, TRLConfig) or not isinstance(config.method, MethodConfig):
        raise TrunklineError("config must be a TRLConfig from trunkline.compat.trlx, and so must each of its sections.")
    for section in (config, *(getattr(config, field.name) for field in fields(config))):
        check_assigned(section)
    trainers = {f"Accelerate{method}Trainer": method for method in METHODS}
    method = next((m for name, m in trainers.items() if name.lower() == str(config.train.trainer).lower()), None)
    if method is None:
        raise TrunklineError(f"train.trainer={config.train.trainer!r} is not one of {', '.join(trainers)}.")
    if method != "SFT" and not isinstance(config.method, METHODS[method]):
        raise TrunklineError(
            f"train.trainer={config.train.trainer!r} needs {method}Config as method, but has "
            f"{type(config.method).__name__}."
        )
    if errors := list(_field_errors(config)):
        raise TrunklineError("\n".join(errors))
    _check_generation(config, method)
    return method


def native_options(config: TRLConfig, method: str, prompts: int, stop_sequences: Sequence[str]) -> dict[str, Any]:
    """Returns the keyword arguments of the trunkline config for `method`. `prompts` is the number of prompts."""
    options = _shared(config) | {name: getattr(config.method, name) for name in _SAME_NAMES[method]}
    if method in ("PPO", "RFT"):
        options |= _online(config, method, stop_sequences)
    else:
        side = {"right": "keep_start", "left": "keep_end"}[config.tokenizer.truncation_side]
        options |= {"max_length": config.train.seq_length, "truncation_mode": side}
    if method == "PPO":
        options |= _ppo(config, prompts)
    if method == "ILQL":
        options |= _guidance(config)
    extra = dict(config.train.trainer_kwargs or {})
    if taken := sorted(extra.keys() & (options.keys() | {"resume_from_checkpoint", "max_steps"}) - _ADJUSTABLE):
        raise TrunklineError(f"train.trainer_kwargs cannot set {', '.join(taken)}. Use the trlX config's own fields.")
    return options | {"max_grad_norm": _clipping(extra.get("deepspeed"))} | extra


def max_prompt_length(config: TRLConfig) -> int:
    """Returns the number of tokens that `seq_length` leaves for a prompt beside the longest output."""
    longest = max(one["max_new_tokens"] for one in generation.sweep(config.method.gen_kwargs).values())
    return int(config.train.seq_length) - int(longest)


def rollout_kwargs(config: TRLConfig) -> tuple[dict[str, Any], str]:
    """Returns the settings that training samples with, and the name of the field that they come from.

    `gen_experience_kwargs`, if they are set, replace `gen_kwargs`, and inherit only `max_new_tokens` from them.
    """
    general = generation.unswept(config.method.gen_kwargs)
    own = getattr(config.method, "gen_experience_kwargs", None)
    if own is None:
        return general, "method.gen_kwargs"
    return {"max_new_tokens": general["max_new_tokens"], **own}, "method.gen_experience_kwargs"


def warn_idle_fields(config: TRLConfig, args: Options) -> None:
    """Warns of fields that have no effect.

    trlX's configs and presets fill in most fields, so only a field that they leave empty counts as set by the user.
    """
    train = config.train
    args.count_as_set({args.aliases.get(name, name): name for name in train.trainer_kwargs or ()})
    idle = {}
    if train.minibatch_size:
        idle["train.minibatch_size"] = "micro-batches are sized from free memory, and never change a result"
    for name, readers in _TRACKER_FIELDS.items():
        if getattr(train, name) and train.tracker not in readers and not (name == "run_name" and args.report_to):
            idle[f"train.{name}"] = f"train.tracker is {train.tracker!r}"
    warn_idle(idle)


def optimizer_options(config: OptimizerConfig) -> dict[str, Any]:
    name = _named("optimizer", config.name, _OPTIMIZERS)
    kwargs = dict(config.kwargs or {})
    optim, decay = _OPTIMIZERS[name]
    decay = _number("optimizer", "weight_decay", kwargs.pop("weight_decay", decay))
    if name == "adam" and decay:
        raise TrunklineError("optimizer.kwargs['weight_decay'] is not supported with adam. Use adamw, or set it to 0.")
    options = {"optim": optim, "learning_rate": kwargs.pop("lr", 1e-3), "weight_decay": decay}
    if name != "sgd":
        betas = kwargs.pop("betas", (0.9, 0.999))
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise TrunklineError(f"optimizer.kwargs['betas'] must be two numbers, but is {betas!r}.")
        options |= {"adam_beta1": betas[0], "adam_beta2": betas[1], "adam_epsilon": kwargs.pop("eps", 1e-8)}
    others = ",".join(f"{key}={value}" for key, value in kwargs.items())
    return options | {"optim_args": others or None, "max_grad_norm": None, "lr_scheduler_type": "constant"}


class Schedule(TrainerCallback):
    """Sets each step's learning rate as `CosineAnnealingLR` or `LinearLR` would, whatever the length of the run."""

    def __init__(self, config: SchedulerConfig) -> None:
        name = _named("scheduler", config.name, _SCHEDULES)
        known = _SCHEDULES[name]
        given = dict(config.kwargs or {})
        given.pop("verbose", None)
        if given.get("last_epoch") == -1:
            del given["last_epoch"]
        if key := min(given.keys() - known.keys(), default=None):
            raise TrunklineError(f"scheduler.kwargs[{key!r}] is not supported by {name}.{suggest(key, known)}")
        self._values = {key: _number("scheduler", key, value) for key, value in (known | given).items()}
        for key in ("T_max", "total_iters"):
            if self._values.get(key) == 0:
                raise TrunklineError(f"scheduler.kwargs[{key!r}] must be above 0.")
        self._rate: Callable[..., float] = _cosine if name == "cosine_annealing" else _linear

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for group in kwargs["optimizer"].param_groups:
            group["lr"] = self._rate(args.learning_rate, state.global_step, **self._values)


def _cosine(rate: float, step: int, T_max: float, eta_min: float) -> float:
    return eta_min + (rate - eta_min) * (1 + math.cos(math.pi * step / T_max)) / 2


def _linear(rate: float, step: int, start_factor: float, end_factor: float, total_iters: float) -> float:
    return rate * (start_factor + (end_factor - start_factor) * min(step / total_iters, 1))


def _named(section: str, name: Any, known: dict[str, Any]) -> str:
    if name not in known:
        raise TrunklineError(f"{section}.name={name!r} is not one of {', '.join(known)}.")
    return str(name)


def _number(section: str, key: str, value: Any) -> float:
    """Returns `value` as a finite number of 0 or more. It accepts text, since YAML reads `1e-4` as text."""
    try:
        number = float(value)
        if 0 <= number < math.inf:
            return number
    except (TypeError, ValueError):
        pass
    raise TrunklineError(f"{section}.kwargs[{key!r}] must be a number of 0 or more, but is {value!r}.")


def _clipping(deepspeed: Any) -> float | None:
    """Returns the limit on the gradient norm. trlX clips only if its DeepSpeed or Accelerate config sets a limit."""
    config = accelerate_settings.deepspeed_config(read_object("deepspeed", deepspeed) if deepspeed else None) or {}
    limit = accelerate_settings.settings().get("max_grad_norm", config.get("gradient_clipping"))
    return float(limit) if isinstance(limit, Real) else None


def _field_errors(config: TRLConfig) -> Iterator[str]:
    train, method = config.train, config.method
    for section, names in _COUNTS.items():
        for name in names:
            value = getattr(getattr(config, section), name, 1)
            if not _is_count(value):
                yield f"{section}.{name} must be a whole number of 1 or more, but is {value!r}."
    for name in ("padding_side", "truncation_side"):
        if (side := getattr(config.tokenizer, name)) not in ("left", "right"):
            yield f"tokenizer.{name} must be 'left' or 'right', but is {side!r}."
    if str(train.pipeline).lower() != "promptpipeline":
        yield f"train.pipeline={train.pipeline!r} is not supported: the only pipeline is 'PromptPipeline'."
    if train.rollout_logging_dir:
        yield "train.rollout_logging_dir is not supported. Every rollout is in completions.jsonl in checkpoint_dir."
    if (train.trainer_kwargs or {}).get("logit_mask") is not None:
        yield "train.trainer_kwargs['logit_mask'] is not supported. Ban tokens with suppress_tokens in gen_kwargs."
    if getattr(method, "num_value_layers_unfrozen", 0):
        yield (
            "method.num_value_layers_unfrozen is not supported. Set it to 0, which puts a value head on the policy. "
            "For a separate value model, also add train.trainer_kwargs={'value_model': name}."
        )


def _check_generation(config: TRLConfig, method: str) -> None:
    for setting in generation.sweep(config.method.gen_kwargs or {}).values():
        new = setting.get("max_new_tokens")
        if not _is_count(new):
            raise TrunklineError(f"method.gen_kwargs needs a max_new_tokens of 1 or more, but has {new!r}.")
        if config.train.seq_length <= setting["max_new_tokens"]:
            raise TrunklineError(
                f"train.seq_length={config.train.seq_length} with max_new_tokens={new} in method.gen_kwargs leaves no "
                "room for a prompt. Raise seq_length or lower max_new_tokens."
            )
        if method == "ILQL" and (setting.get("max_length") or math.inf) < config.train.seq_length:
            raise TrunklineError("method.gen_kwargs['max_length'] is not supported. Lower train.seq_length instead.")
        generation.sampling(method, setting, "method.gen_kwargs")


def _is_count(value: Any) -> bool:
    return isinstance(value, Real) and float(value) >= 1 and float(value).is_integer()


def _shared(config: TRLConfig) -> dict[str, Any]:
    train, model = config.train, config.model
    return optimizer_options(config.optimizer) | {
        "output_dir": train.checkpoint_dir,
        "run_name": train.run_name,
        "seed": train.seed,
        "num_train_epochs": train.epochs,
        "per_device_train_batch_size": train.batch_size,
        "save_steps": train.checkpoint_interval,
        "save_only_model": not train.save_optimizer,
        "logging_steps": 1,
        "num_layers_unfrozen": -1 if model.peft_config else model.num_layers_unfrozen,
        "model_init_kwargs": model.model_extra_configs or None,
    }


def _online(config: TRLConfig, method: str, stop_sequences: Sequence[str]) -> dict[str, Any]:
    setting, source = rollout_kwargs(config)
    spec, _ = generation.sampling(method, setting, source)
    if not spec.temperature:
        raise TrunklineError(f"{source} ask for greedy outputs, but {method} learns from samples. Set do_sample=True.")
    stops = [*stop_sequences, *spec.stop_strings] or None
    room = max_prompt_length(config)
    length = config.train.seq_length
    return {
        "generation_kwargs": generation.translated(method, setting) | {"stop_strings": stops},
        "truncation_strategy": config.tokenizer.truncation_side,
        **({"seq_length": length} if room + spec.max_new_tokens == length else {"max_prompt_length": room}),
    }


def _ppo(config: TRLConfig, prompts: int) -> dict[str, Any]:
    train, method = config.train, config.method
    chunk = min(method.chunk_size, prompts)
    updates = math.ceil(math.ceil(method.num_rollouts / chunk) * chunk / train.batch_size)
    scale = method.scale_reward if method.scale_reward in ("running", "ref") else None
    return {
        "max_steps": min(train.total_steps, train.epochs * method.ppo_epochs * updates),
        "num_rollouts": updates * train.batch_size * distributed.world_size(),  # trlX's counts are per process
        "target_kl": method.target if method.init_kl_coef else None,  # a weight of 0 stays 0 however it is scaled
        "scale_reward": scale,
        "ref_std": method.ref_std if scale == "ref" and method.ref_mean is not None else None,
    }


def _guidance(config: TRLConfig) -> dict[str, Any]:
    spec, beta = generation.sampling("ILQL", generation.unswept(config.method.gen_kwargs), "method.gen_kwargs")
    options = {"advantage_beta": beta, "top_k": spec.top_k, "max_completion_length": spec.max_new_tokens}
    return options | ({"temperature": spec.temperature} if spec.temperature else {})
