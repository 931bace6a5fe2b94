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

# Name: trunkline's optimizer, and the weight decay that the class has by default.
_OPTIMIZERS = {
    "adam": ("adamw_torch", 0.0),
    "adamw": ("adamw_torch", 0.01),
    "adam_8bit_bnb": ("adamw_bnb_8bit", 0.0),
    "adamw_8bit_bnb": ("adamw_bnb_8bit", 0.01),
    "sgd": ("sgd", 0.0),
}
# Name: its arguments and their defaults. None marks a required one.
_SCHEDULES: dict[str, dict[str, float | None]] = {
    "cosine_annealing": {"T_max": None, "eta_min": 0.0},
    "linear": {"start_factor": 1 / 3, "end_factor": 1.0, "total_iters": 5},
}


def optimizer_options(config: OptimizerConfig) -> dict[str, Any]:
    name, kwargs = _named("optimizer", config.name, _OPTIMIZERS), dict(config.kwargs or {})
    optim, decay = _OPTIMIZERS[name]
    decay = _number("optimizer", "weight_decay", kwargs.pop("weight_decay", decay))
    if name == "adam" and decay:
        raise TrunklineError(
            "optimizer.kwargs['weight_decay'] cannot be honoured with adam. Use adamw, or set it to 0."
        )
    options = {"optim": optim, "learning_rate": kwargs.pop("lr", 1e-3), "weight_decay": decay}
    if name != "sgd":
        betas = kwargs.pop("betas", (0.9, 0.999))
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise TrunklineError(f"optimizer.kwargs['betas'] must be two numbers, and is {betas!r}.")
        options |= {"adam_beta1": betas[0], "adam_beta2": betas[1], "adam_epsilon": kwargs.pop("eps", 1e-8)}
    others = ",".join(f"{key}={value}" for key, value in kwargs.items())
    return options | {"optim_args": others or None, "max_grad_norm": None, "lr_scheduler_type": "constant"}


class Schedule(TrainerCallback):
    """Sets each step's rate as `CosineAnnealingLR` or `LinearLR` would. Neither depends on the length of the run."""

    def __init__(self, config: SchedulerConfig) -> None:
        name = _named("scheduler", config.name, _SCHEDULES)
        known, given = _SCHEDULES[name], dict(config.kwargs or {})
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
        raise TrunklineError(f"{section}.name={name!r} is none of {', '.join(known)}.")
    return str(name)


def _number(section: str, key: str, value: Any) -> float:
    """YAML reads `1e-4` as text."""
    try:
        if 0 <= (number := float(value)) < math.inf:
            return number
    except (TypeError, ValueError):
        pass
    raise TrunklineError(f"{section}.kwargs[{key!r}] must be a number of 0 or more, and is {value!r}.")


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
_ADJUSTABLE = {"max_grad_norm", "logging_steps"}  # set here, and yet no field of trlX's says so


def method_of(config: TRLConfig) -> str:
    """PPO, ILQL, SFT or RFT, once the config is known to be sound."""
    if not isinstance(config, TRLConfig) or not isinstance(config.method, MethodConfig):
        raise TrunklineError("config must be a TRLConfig from trunkline.compat.trlx, and so must each of its sections.")
    for section in (config, *(getattr(config, field.name) for field in fields(config))):
        check_assigned(section)
    trainers = {f"Accelerate{method}Trainer": method for method in METHODS}
    method = next((m for name, m in trainers.items() if name.lower() == str(config.train.trainer).lower()), None)
    if method is None:
        raise TrunklineError(f"train.trainer={config.train.trainer!r} is none of {', '.join(trainers)}.")
    if method != "SFT" and not isinstance(config.method, METHODS[method]):
        raise TrunklineError(
            f"train.trainer={config.train.trainer!r} needs {method}Config as method, and has "
            f"{type(config.method).__name__}."
        )
    if faults := list(_faults(config)):
        raise TrunklineError("\n".join(faults))
    _check_generation(config, method)
    return method


def prompt_room(config: TRLConfig) -> int:
    """The most tokens that a prompt keeps."""
    longest = max(one["max_new_tokens"] for one in generation.sweep(config.method.gen_kwargs).values())
    return int(config.train.seq_length) - int(longest)


def native_options(config: TRLConfig, method: str, prompts: int, stop_sequences: Sequence[str]) -> dict[str, Any]:
    options = _shared(config) | {name: getattr(config.method, name) for name in _SAME_NAMES[method]}
    if method in ("PPO", "RFT"):
        options |= _online(config, method, stop_sequences) | (_ppo(config, prompts) if method == "PPO" else {})
    else:
        side = {"right": "keep_start", "left": "keep_end"}[config.tokenizer.truncation_side]
        options |= {"max_length": config.train.seq_length, "truncation_mode": side}
    if method == "ILQL":
        options |= _guidance(config)
    extra = dict(config.train.trainer_kwargs or {})
    if taken := sorted(extra.keys() & (options.keys() | {"resume_from_checkpoint", "max_steps"}) - _ADJUSTABLE):
        raise TrunklineError(f"train.trainer_kwargs cannot set {', '.join(taken)}: the config's own fields do.")
    return options | {"max_grad_norm": _clipping(extra.get("deepspeed"))} | extra


def name_idle(config: TRLConfig, args: Options) -> None:
    """trlX's configs and presets fill in every field, so only those that they leave empty count as set by the user."""
    train = config.train
    args.count_as_set({args.aliases.get(name, name): name for name in train.trainer_kwargs or ()})
    idle = {}
    if train.minibatch_size:
        idle["train.minibatch_size"] = "micro-batches are sized from free memory, and never change a result"
    for name, readers in _TRACKER_FIELDS.items():
        if getattr(train, name) and train.tracker not in readers and not (name == "run_name" and args.report_to):
            idle[f"train.{name}"] = f"train.tracker is {train.tracker!r}"
    warn_idle(idle)


def _clipping(deepspeed: Any) -> float | None:
    """trlX itself never clips, but DeepSpeed does it for trlX if either config asks."""
    config = accelerate_settings.deepspeed_config(read_object("deepspeed", deepspeed) if deepspeed else None) or {}
    limit = accelerate_settings.settings().get("max_grad_norm", config.get("gradient_clipping"))
    return float(limit) if isinstance(limit, Real) else None


def _faults(config: TRLConfig) -> Iterator[str]:
    train, method = config.train, config.method
    for section, names in _COUNTS.items():
        for name in names:
            if not _is_count(value := getattr(getattr(config, section), name, 1)):
                yield f"{section}.{name} must be a whole number of 1 or more, and is {value!r}."
    for name in ("padding_side", "truncation_side"):
        if (side := getattr(config.tokenizer, name)) not in ("left", "right"):
            yield f"tokenizer.{name} must be 'left' or 'right', and is {side!r}."
    if str(train.pipeline).lower() != "promptpipeline":
        yield f"train.pipeline={train.pipeline!r} cannot be honoured: the only one is 'PromptPipeline'."
    if train.rollout_logging_dir:
        yield "train.rollout_logging_dir cannot be honoured. Every rollout is in completions.jsonl in checkpoint_dir."
    if (train.trainer_kwargs or {}).get("logit_mask") is not None:
        yield "train.trainer_kwargs['logit_mask'] cannot be honoured. suppress_tokens in gen_kwargs bans tokens."
    if getattr(method, "num_value_layers_unfrozen", 0):
        yield (
            "method.num_value_layers_unfrozen cannot be honoured. Set it to 0 for a head on the policy's trunk, and "
            "for a separate model add train.trainer_kwargs={'value_model': name}."
        )


def _check_generation(config: TRLConfig, method: str) -> None:
    for setting in generation.sweep(config.method.gen_kwargs or {}).values():
        if not _is_count(new := setting.get("max_new_tokens")):
            raise TrunklineError(f"method.gen_kwargs needs a max_new_tokens of 1 or more, and has {new!r}.")
        if config.train.seq_length <= setting["max_new_tokens"]:
            raise TrunklineError(
                f"train.seq_length={config.train.seq_length} with max_new_tokens={new} in method.gen_kwargs leaves no "
                "room for a prompt. Raise the first or lower the second."
            )
        if method == "ILQL" and (setting.get("max_length") or math.inf) < config.train.seq_length:
            raise TrunklineError("method.gen_kwargs['max_length'] cannot be honoured. Lower train.seq_length instead.")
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


def rollout_kwargs(config: TRLConfig) -> tuple[dict[str, Any], str]:
    """What training samples with, and the field that says so. `gen_experience_kwargs` replace `gen_kwargs`."""
    general, own = generation.unswept(config.method.gen_kwargs), getattr(config.method, "gen_experience_kwargs", None)
    if own is None:
        return general, "method.gen_kwargs"
    return {"max_new_tokens": general["max_new_tokens"], **own}, "method.gen_experience_kwargs"


def _online(config: TRLConfig, method: str, stop_sequences: Sequence[str]) -> dict[str, Any]:
    setting, source = rollout_kwargs(config)
    spec, _ = generation.sampling(method, setting, source)
    if not spec.temperature:
        raise TrunklineError(f"{source} ask for greedy outputs, and {method} learns from samples. Set do_sample=True.")
    stops = [*stop_sequences, *spec.stop_strings] or None
    room, length = prompt_room(config), config.train.seq_length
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
        "num_rollouts": updates * train.batch_size * distributed.world_size(),  # trlX counts both for each process
        "target_kl": method.target if method.init_kl_coef else None,  # a weight of 0 stays 0 however it is scaled
        "scale_reward": scale,
        "ref_std": method.ref_std if scale == "ref" and method.ref_mean is not None else None,
    }


def _guidance(config: TRLConfig) -> dict[str, Any]:
    spec, beta = generation.sampling("ILQL", generation.unswept(config.method.gen_kwargs), "method.gen_kwargs")
    options = {"advantage_beta": beta, "top_k": spec.top_k, "max_completion_length": spec.max_new_tokens}
    return options | ({"temperature": spec.temperature} if spec.temperature else {})
