"""What `accelerate launch` was told, by a config file or by flags. It reaches a script as environment variables."""

import os
from collections.abc import Iterator
from typing import Any

from trunkline import distributed
from trunkline.config.strategies import fsdp_settings
from trunkline.config.strategies.plan import AUTO, read_object
from trunkline.config.strategies.zero_settings import OFFLOADS
from trunkline.errors import TrunklineError

SOURCE = "the Accelerate config"
_FSDP_KEYS = (
    *("sharding_strategy", "reshard_after_forward", "offload_params", "transformer_cls_to_wrap"),
    *("activation_checkpointing", "ignored_modules"),
)


def uses(engine: str) -> bool:
    return _get(f"ACCELERATE_USE_{engine.upper()}") in ("true", "1", "yes")


def settings() -> dict[str, Any]:
    """Values for our options. The launcher also exports its defaults, which therefore say nothing."""
    values: dict[str, Any] = {"use_cpu": True} if uses("cpu") else {}
    if (precision := _get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        values[precision] = True
    if (steps := _number("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")) not in (None, 1):
        values["gradient_accumulation_steps"] = steps
    if (norm := _number("ACCELERATE_GRADIENT_CLIPPING")) is not None:
        values["max_grad_norm"] = norm
    return values


def refusals() -> Iterator[str]:
    reasons = {}
    if (precision := _get("ACCELERATE_MIXED_PRECISION")) not in ("", "no", "bf16", "fp16"):
        reasons[f"mixed_precision: {precision}"] = "use bf16"
    if (backend := _get("ACCELERATE_DYNAMO_BACKEND")) not in ("", "no"):
        reasons[f"dynamo_backend: {backend}"] = "a tree changes shape at every step"
    if uses("megatron_lm"):
        reasons["MEGATRON_LM"] = "use FSDP or DEEPSPEED"
    if _get("ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES"):
        reasons["deepspeed_moe_layer_cls_names"] = "name them in zero_optimization.leaf_module of a DeepSpeed config"
    for axis in ("dp_replicate", "dp_shard", "tp", "cp", "sp") if uses("parallelism_config") else ():
        size = _number(f"PARALLELISM_CONFIG_{axis.upper()}_SIZE") or 1
        if size > 1 and (axis, size) != ("dp_shard", distributed.world_size()):
            reasons[f"parallelism_config_{axis}_size: {size}"] = "only data is parallel, in one group of all ranks"
    for told, reason in reasons.items():
        yield f"{told} in {SOURCE} cannot be honoured: {reason}."


def fsdp_wishes() -> list[fsdp_settings.Wish]:
    if not uses("fsdp"):
        return []
    config = {f"fsdp_{key}": os.environ.get(f"FSDP_{key.upper()}") for key in _FSDP_KEYS}
    wishes = list(fsdp_settings.from_config(config, SOURCE))
    # Two keys name the sharding, and the one that the file leaves out arrives as its default.
    chosen = [wish for wish in wishes if wish[:2] != ("sharding", "full_shard")]
    return chosen if any(name == "sharding" for name, _, _ in chosen) else wishes


def deepspeed_config(own: dict[str, Any] | None) -> dict[str, Any] | None:
    """The DeepSpeed config of the options, completed by the launcher's or replaced by it if there is none."""
    if not uses("deepspeed"):
        return own
    if _get("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        path = os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"]
        theirs = read_object("deepspeed_config_file", path)
        if own not in (None, theirs):
            raise TrunklineError(f"deepspeed differs from {path}, which {SOURCE} names. Give one.")
        own = theirs
    config = {} if own is None else own
    if not isinstance(zero := config.setdefault("zero_optimization", {}), dict):
        return config
    if (stage := _number("ACCELERATE_DEEPSPEED_ZERO_STAGE")) is not None:
        _merge(zero, "stage", stage, "zero_stage")
    elif own is None:
        zero["stage"] = 2  # Accelerate's default
    for key in OFFLOADS:
        device = os.environ.get(f"ACCELERATE_DEEPSPEED_{key.upper()}_DEVICE")
        if device and isinstance(zero.setdefault(key, {}), dict):
            _merge(zero[key], "device", device.lower(), f"{key}_device")
    return config


def _merge(section: dict[str, Any], key: str, value: Any, name: str) -> None:
    if section.get(key, AUTO) not in (AUTO, value):
        raise TrunklineError(f"{name} is {value} in {SOURCE}, but {section[key]} in the DeepSpeed config. Change one.")
    section[key] = value


def _get(variable: str) -> str:
    text = os.environ.get(variable, "").strip().lower()
    return "" if text in ("none", AUTO) else text


def _number(variable: str) -> float | None:
    if not (text := _get(variable)):
        return None
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise TrunklineError(f"{variable} is {text!r}, and must be a number. Mend {SOURCE}.") from None
