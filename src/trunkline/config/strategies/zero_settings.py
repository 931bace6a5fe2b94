"""Checks the `zero_optimization` section of a DeepSpeed config, and selects the keys to pass on to DeepSpeed."""

from collections.abc import Iterator
from typing import Any

from trunkline.config.strategies.plan import AUTO, BUCKETS
from trunkline.errors import suggest

OFFLOADS = ("offload_optimizer", "offload_param")
_SIZES = (
    *BUCKETS,
    *("allgather_bucket_size", "sub_group_size", "stage3_model_persistence_threshold", "stage3_max_live_parameters"),
    *("stage3_max_reuse_distance", "stage3_module_granularity_threshold"),
)
_SWITCHES = (
    *("contiguous_gradients", "reduce_scatter", "use_multi_rank_bucket_allreduce", "allgather_partitions"),
    *("overlap_comm", "round_robin_gradients", "ignore_unused_parameters", "memory_efficient_linear"),
    *("stage3_use_all_reduce_for_fetch_params", "stage3_allgather_sequential", "log_trace_cache_warnings"),
)
PASSED_ON = (*_SIZES, *_SWITCHES, "leaf_module")
# These keys have no effect, since checkpoints and the saved model are always written in the same format.
NO_EFFECT = (
    *("stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"),
    *("load_from_fp32_weights", "elastic_checkpoint"),
)
_QUANTISED = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients")
REFUSED = {
    **dict.fromkeys((*_QUANTISED, "zeropp_loco_param"), "quantising what the ranks exchange would change the update"),
    **dict.fromkeys(("zero_hpz_partition_size", "mics_shard_size"), "weights are sharded over all ranks"),
    "mics_hierarchical_params_gather": "weights are sharded over all ranks",
    **dict.fromkeys(("zenflow", "reflow"), "the optimizer is the one that optim names"),
    **dict.fromkeys(("cpu_offload", "cpu_offload_use_pin_memory"), 'write "offload_optimizer": {"device": "cpu"}'),
    "cpu_offload_param": 'write "offload_param": {"device": "cpu"}',
}
# These keys tune NVMe or DeepSpeed's own optimizer, and have no effect when offloading to the CPU.
_NO_EFFECT_ON_CPU = (
    "nvme_path",
    "buffer_count",
    "buffer_size",
    "max_in_cpu",
    "pipeline_read",
    "pipeline_write",
    "fast_init",
)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def wrong_value(path: str, value: Any, wanted: str) -> str:
    """Returns the error message for a key whose value is not of the `wanted` kind."""
    if value == AUTO:
        return f'{path} is "auto", and no option says what it should be. Give {wanted}, or leave it out.'
    return f"{path} is {value!r}, but must be {wanted}."


def with_full_names(zero: dict[str, Any]) -> dict[str, Any]:
    """Adds the prefix `stage3_` to the keys that lack it, since DeepSpeed accepts them with or without it."""
    return {f"stage3_{key}" if f"stage3_{key}" in (*PASSED_ON, *NO_EFFECT) else key: v for key, v in zero.items()}


def problems(zero: dict[str, Any]) -> Iterator[str]:
    stage = zero.get("stage", 0)
    if stage == 0:
        yield "zero_optimization.stage is 0 or missing, which is DDP. For that, leave deepspeed out."
    elif not is_number(stage) or stage not in (1, 2, 3):
        yield f"zero_optimization.stage is {stage!r}, but must be 1, 2 or 3."
    for key, value in zero.items():
        path = f"zero_optimization.{key}"
        if key not in (known := ("stage", *OFFLOADS, *PASSED_ON, *NO_EFFECT, *REFUSED)):
            yield f"{path} is not a supported key.{suggest(key, known)}"
        elif value is None or (key in BUCKETS and value == AUTO):
            continue
        elif key in OFFLOADS:
            yield from _offload_problems(path, value, stage)
        elif key in REFUSED and value and not (is_number(value) and value <= 1):
            yield f"{path} is not supported: {REFUSED[key]}."
        elif key in _SIZES and not (is_number(value) and value >= 0 and value % 1 == 0):
            yield wrong_value(path, value, "a whole number")
        elif key in _SWITCHES and not isinstance(value, bool):
            yield wrong_value(path, value, "true or false")
        elif key == "leaf_module" and not isinstance(value, dict):
            yield wrong_value(path, value, "an object")


def passed_on(zero: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys to pass on to DeepSpeed. `zero` must already have passed the checks."""
    section = {key: value for key, value in zero.items() if key in PASSED_ON and value is not None}
    section |= {key: int(section[key]) for key in _SIZES if is_number(section.get(key))}
    for key in OFFLOADS:
        if (zero.get(key) or {}).get("device") == "cpu":
            section[key] = {name: value for name, value in zero[key].items() if name in ("device", "pin_memory")}
    return {"stage": int(zero["stage"]), **section}


def _offload_problems(path: str, offload: Any, stage: Any) -> Iterator[str]:
    if not isinstance(offload, dict):
        yield wrong_value(path, offload, 'an object such as {"device": "cpu"}')
        return
    device = offload.get("device") or "none"
    if device == "nvme":
        yield f'{path}.device is not supported: NVMe offload is not supported. Use "cpu".'
    elif device not in ("cpu", "none"):
        yield wrong_value(f"{path}.device", device, '"cpu" or "none"')
    elif device == "cpu" and path.endswith("param") and stage in (1, 2):
        yield f"{path} is not supported: only stage 3 offloads weights."
    for key, value in offload.items():
        if key not in (known := ("device", "pin_memory", "ratio", "super_offload", *_NO_EFFECT_ON_CPU)):
            yield f"{path}.{key} is not a supported key.{suggest(key, known)}"
        elif key == "pin_memory" and not isinstance(value, bool):
            yield wrong_value(f"{path}.{key}", value, "true or false")
        elif (key == "ratio" and value != 1) or (key == "super_offload" and value):
            yield f"{path}.{key} is not supported: it needs DeepSpeed's own optimizer."
