"""Reads the settings of `accelerate launch`, which passes its config file and its flags as environment variables."""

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


def uses(feature: str) -> bool:
    """Tells whether the launcher turned on `feature`, such as "fsdp", "deepspeed" or "cpu"."""
    return _get(f"ACCELERATE_USE_{feature.upper()}") in ("true", "1", "yes")


def settings() -> dict[str, Any]:
    """Returns the launcher's values for our options. It exports its own defaults too, so those are left out."""
    values: dict[str, Any] = {"use_cpu": True} if uses("cpu") else {}
    if (precision := _get("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        values[precision] = True
    if (steps := _number("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")) not in (None, 1):
        values["gradient_accumulation_steps"] = steps
    if (norm := _number("ACCELERATE_GRADIENT_CLIPPING")) is not None:
        values["max_grad_norm"] = norm
    return values


def refusals() -> Iterator[str]:
    """Yields an error message for each of the launcher's settings that is not supported."""
    reasons = {}
    if (precision := _get("ACCELERATE_MIXED_PRECISION")) not in ("", "no", "bf16", "fp16"):
        reasons[f"mixed_precision: {precision}"] = "use bf16"
    if (backend := _get("ACCELERATE_DYNAMO_BACKEND")) not in ("", "no"):
        reasons[f"dynamo_backend: {backend}"] = (
            "the model is not compiled, since a batch's prefix tree changes shape at every step"
        )
    if uses("megatron_lm"):
        reasons["MEGATRON_LM"] = "use FSDP or DEEPSPEED"
    if _get("ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES"):
        reasons["deepspeed_moe_layer_cls_names"] = "name them in zero_optimization.leaf_module of a DeepSpeed config"
    axes = ("dp_replicate", "dp_shard", "tp", "cp", "sp") if uses("parallelism_config") else ()
    for axis in axes:
        size = _number(f"PARALLELISM_CONFIG_{axis.upper()}_SIZE") or 1
        if size > 1 and (axis, size) != ("dp_shard", distributed.world_size()):
            reasons[f"parallelism_config_{axis}_size: {size}"] = "only data parallelism over all ranks is supported"
    for described, reason in reasons.items():
        yield f"{described} in {SOURCE} is not supported: {reason}."


def fsdp_requests() -> list[fsdp_settings.Request]:
    if not uses("fsdp"):
        return []
    config = {f"fsdp_{key}": os.environ.get(f"FSDP_{key.upper()}") for key in _FSDP_KEYS}
    requests = list(fsdp_settings.from_config(config, SOURCE))
    # Two keys set the sharding. The launcher exports full_shard for a key that its file leaves out, so the other wins.
    chosen = [request for request in requests if request[:2] != ("sharding", "full_shard")]
    return chosen if any(name == "sharding" for name, _, _ in chosen) else requests


def deepspeed_config(own: dict[str, Any] | None) -> dict[str, Any] | None:
    """Returns `own`, the options' DeepSpeed config, with the launcher's settings added. `own` may be changed.

    If `own` is None, the launcher's settings alone make the config.
    """
    if not uses("deepspeed"):
        return own
    if _get("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        path = os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"]
        theirs = read_object("deepspeed_config_file", path)
        if own not in (None, theirs):
            raise TrunklineError(f"deepspeed differs from {path}, which {SOURCE} names. Set only one of them.")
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
        raise TrunklineError(f"{variable} is {text!r}, but must be a number. Fix {SOURCE}.") from None
