"""Checks a DeepSpeed config, and turns it into a `StrategyPlan`.

DeepSpeed is used only for sharding. Our options set the precision, the optimizer, clipping and the batch size, so what
the config says about these is checked against the options and then removed.
"""

import math
from collections.abc import Iterator
from typing import Any

from trunkline import distributed
from trunkline.config.strategies import zero_settings
from trunkline.config.strategies.plan import AUTO, StrategyPlan, launched
from trunkline.config.strategies.zero_settings import is_number, wrong_value
from trunkline.errors import TrunklineError, suggest

Section = dict[str, Any]

_FIXED = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 0,
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}
_SECTIONS = ("zero_optimization", "bf16", "bfloat16", "fp16", "optimizer", "scheduler")
PASSED_ON = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "comms_logger")
REFUSED = {
    **dict.fromkeys(("amp", "torch_autocast"), "bf16 sets the precision"),
    **dict.fromkeys(("communication_data_type", "data_types"), "gradients are summed in float32"),
    **dict.fromkeys(
        ("prescale_gradients", "gradient_predivide_factor", "sparse_gradients"), "gradients are summed as they are"
    ),
    **dict.fromkeys(
        ("pipeline", "tensor_parallel", "sequence_parallel_size", "expert_parallel"),
        "only data parallelism is supported",
    ),
    **dict.fromkeys(("tensorboard", "wandb", "comet", "csv_monitor"), "choose trackers with report_to"),
    **dict.fromkeys(
        ("checkpoint", "nebula"), "checkpoints are always in trunkline's format, in a folder that all nodes share"
    ),
    **dict.fromkeys(
        ("curriculum_learning", "data_efficiency", "elasticity"),
        "trunkline's own options decide which data each step uses",
    ),
    **dict.fromkeys(("compression_training", "progressive_layer_drop", "sparse_attention"), "it changes the model"),
    **dict.fromkeys(("flops_profiler", "autotuning", "compile"), "a batch's prefix tree changes shape at every step"),
    "activation_checkpointing": "use gradient_checkpointing",
    "hybrid_engine": "sampling does not go through DeepSpeed",
    "aio": "NVMe offload is not supported",
}
_WARMUP = ("warmup_num_steps", "warmup_type")
# For each of DeepSpeed's schedules: the values of lr_scheduler_type with the same shape, and the keys that it takes.
_SCHEDULES = {
    "WarmupLR": (("constant", "constant_with_warmup"), (*_WARMUP, "warmup_min_lr", "warmup_max_lr")),
    "WarmupDecayLR": (("linear",), (*_WARMUP, "warmup_min_lr", "warmup_max_lr", "total_num_steps")),
    "WarmupCosineLR": (("cosine",), (*_WARMUP, "warmup_min_ratio", "cos_min_ratio", "total_num_steps")),
}


def wants_bf16(config: Section) -> bool | None:
    """Returns the config's `bf16.enabled`, or None if that is missing or "auto"."""
    section = config.get("bf16", config.get("bfloat16"))
    enabled = section.get("enabled") if isinstance(section, dict) else None
    return enabled if isinstance(enabled, bool) else None


def plan(config: Section, args: Any) -> StrategyPlan:
    """Returns the plan for `config`. One error lists everything that is not supported or that differs from `args`."""
    config = {key: value for key, value in config.items() if value is not None}
    if problems := list(_shape_problems(config)) or list(_problems(config, args)):
        raise TrunklineError("\n".join(f"deepspeed: {problem}" for problem in problems))
    own = {key: config[key] for key in PASSED_ON if key in config}
    own["zero_optimization"] = zero_settings.passed_on(zero_settings.with_full_names(config["zero_optimization"]))
    schedule = _schedule(config["scheduler"], args) if config.get("scheduler") else None
    return StrategyPlan("deepspeed", deepspeed=own | _FIXED, schedule=schedule)


def _shape_problems(config: Section) -> Iterator[str]:
    for key in _SECTIONS:
        if not isinstance(section := config.get(key, {}), dict):
            yield wrong_value(key, section, "an object")
        elif not isinstance(section.get("params", {}), dict):
            yield wrong_value(f"{key}.params", section["params"], "an object")


def _problems(config: Section, args: Any) -> Iterator[str]:
    for key, value in config.items():
        if key not in (known := (*_FIXED, "train_batch_size", *_SECTIONS, *PASSED_ON, *REFUSED)):
            yield f"{key} is not a supported key.{suggest(key, known)}"
        elif key in REFUSED and not _is_off(value):
            yield f"{key} is not supported: {REFUSED[key]}."
        elif key in PASSED_ON and value == AUTO:
            yield wrong_value(key, value, "a value")
    yield from zero_settings.problems(zero_settings.with_full_names(config.get("zero_optimization", {})))
    yield from _precision_problems(config, args)
    pairs = {
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", args.per_device_train_batch_size),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", args.gradient_accumulation_steps),
        "gradient_clipping": ("max_grad_norm", args.max_grad_norm or 0),
    }
    if launched():  # before that, the number of ranks is unknown
        product = f"per_device_train_batch_size x gradient_accumulation_steps x {distributed.world_size()} ranks"
        pairs["train_batch_size"] = (product, args.rows_per_update)
    yield from _mismatches("", config, pairs)
    if config.get("optimizer"):
        yield from _optimizer_problems(config["optimizer"], args)
    if config.get("scheduler"):
        yield from _schedule_problems(config["scheduler"], args)


def _is_off(value: Any) -> bool:
    if isinstance(value, dict):
        return not value["enabled"] if "enabled" in value else all(map(_is_off, value.values()))
    return not value or value == "fp32" or (is_number(value) and value == 1)


def _precision_problems(config: Section, args: Any) -> Iterator[str]:
    for key in ("bf16", "bfloat16", "fp16"):
        enabled = config.get(key, {}).get("enabled", False)
        if enabled != AUTO and not isinstance(enabled, bool):
            yield f'{key}.enabled is {enabled!r}, but must be true, false or "auto".'
    for key in ("bf16", "bfloat16"):
        for name, value in config.get(key, {}).items():
            if name != "enabled" and value:
                yield f"{key}.{name} is not supported: weights, gradients and the optimizer stay in float32."
    if args.fp16 or config.get("fp16", {}).get("enabled") is True:
        yield "fp16 cannot be used with DeepSpeed, since its loss scaling is not supported there. Use bf16."
    if (bf16 := wants_bf16(config)) is not None and bf16 != bool(args.bf16):
        yield f'bf16.enabled is {bf16}, but bf16 is {args.bf16}. Make it "auto".'


def _optimizer_problems(section: Section, args: Any) -> Iterator[str]:
    if str(section.get("type")).lower() not in ("adam", "adamw"):
        yield f"optimizer.type {section.get('type')!r} is not supported. Remove the section, and set optim."
        return
    if not args.optim.startswith("adamw"):
        yield f"optimizer.type is {section['type']!r}, but optim is {args.optim!r}. Remove the section."
    params = section.get("params", {})
    pairs = {
        "lr": ("learning_rate", args.learning_rate),
        "betas": ("[adam_beta1, adam_beta2]", [args.adam_beta1, args.adam_beta2]),
        "eps": ("adam_epsilon", args.adam_epsilon),
        "weight_decay": ("weight_decay", args.weight_decay),
    }
    yield from _mismatches("optimizer.params.", params, pairs)
    usual = {"adam_w_mode": True, "bias_correction": True, "amsgrad": False}
    for key, value in params.items():
        if key not in (known := (*pairs, *usual, "torch_adam")):
            yield f"optimizer.params.{key} is not a supported key.{suggest(key, known)}"
        elif usual.get(key, value) != value and (key != "adam_w_mode" or args.weight_decay):
            yield f"optimizer.params.{key}={value!r} is not supported: the optimizer is torch's AdamW."


def _schedule_problems(section: Section, args: Any) -> Iterator[str]:
    name, params = str(section.get("type")), section.get("params", {})
    if name not in _SCHEDULES:
        yield f"scheduler.type {name!r} is not supported. Use one of {', '.join(_SCHEDULES)}, or remove the section."
        return
    shapes, known = _SCHEDULES[name]
    if args.lr_scheduler_type not in (*shapes, type(args).lr_scheduler_type):
        yield f"scheduler.type is {name}, but lr_scheduler_type is {args.lr_scheduler_type!r}. Remove one of them."
    if args.lr_scheduler_kwargs:
        yield f"scheduler.type is {name}, which takes no lr_scheduler_kwargs. Remove one of them."
    yield from _mismatches("scheduler.params.", params, {"warmup_max_lr": ("learning_rate", args.learning_rate)})
    for key, value in params.items():
        path = f"scheduler.params.{key}"
        if key not in known:
            yield f"{path} is not a key of {name}.{suggest(key, known)}"
        elif key == "warmup_type":
            if value not in ("log", "linear"):
                yield wrong_value(path, value, '"log" or "linear"')
        elif not is_number(value) and (value != AUTO or key.endswith("_ratio")):
            yield wrong_value(path, value, "a number")


def _schedule(section: Section, args: Any) -> Section:
    params, (_, known) = dict(section.get("params", {})), _SCHEDULES[section["type"]]
    if "warmup_max_lr" in known:
        params["warmup_max_lr"] = args.learning_rate
    if params.get("warmup_min_lr") == AUTO:
        params["warmup_min_lr"] = 0.0
    params |= {key: AUTO for key in known if key.endswith("_num_steps") and key not in params}
    return {"type": section["type"], "params": params}


def _mismatches(prefix: str, section: Section, pairs: dict[str, tuple[str, Any]]) -> Iterator[str]:
    for key, (name, ours) in pairs.items():
        if not _same(section.get(key, AUTO), ours):
            yield f'{prefix}{key} is {section[key]!r}, but {name} is {ours!r}. Make it "auto", or make them equal.'


def _same(theirs: Any, ours: Any) -> bool:
    if isinstance(theirs, list | tuple) and isinstance(ours, list):
        return len(theirs) == len(ours) and all(map(_same, theirs, ours))
    return theirs == AUTO or (is_number(theirs) and is_number(ours) and math.isclose(theirs, ours))
