"""Reduces `fsdp` and `fsdp_config`, as transformers and Accelerate spell them, to the few settings of FSDP2."""

from collections.abc import Iterator
from typing import Any

from trunkline.errors import TrunklineError, suggest

# One requested setting: its name ("sharding", "offload", "blocks" or "checkpointing"), its value, and, for error
# messages, how the user wrote it.
Request = tuple[str, Any, str]

# Older Accelerate files give these as numbers, in this order and starting from 1.
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SWITCHES = {"cpu_offload": "offload", "offload_params": "offload", "activation_checkpointing": "checkpointing"}
_SHARDING = ("reshard_after_forward", "sharding_strategy")
_BLOCKS = ("transformer_layer_cls_to_wrap", "transformer_cls_to_wrap", "transformer_cls_names_to_wrap")
# These keys have no effect: FSDP2 always shards block by block, and there is only one way to load and to checkpoint.
NO_EFFECT = (
    *("version", "auto_wrap_policy", "min_num_params", "state_dict_type", "cpu_ram_efficient_loading"),
    *("sync_module_states", "use_orig_params", "forward_prefetch", "backward_prefetch", "backward_prefetch_policy"),
    *("limit_all_gathers", "activation_checkpointing_offload"),
)
REFUSED = {
    **dict.fromkeys(("xla", "xla_fsdp_v2", "xla_fsdp_grad_ckpt", "xla_fsdp_settings"), "XLA is not supported"),
    "ignored_modules": "every weight is sharded",
    "mixed_precision_policy": "bf16 and fp16 set the precision",
}


def words_of(fsdp: bool | str | list[str] | None) -> list[str]:
    """Splits the option `fsdp` into lower-case words. The list is empty if FSDP is off."""
    words = " ".join(fsdp if isinstance(fsdp, list) else [str(fsdp or "")]).lower().split()
    return [] if words == ["false"] else words


def from_words(words: list[str]) -> Iterator[Request]:
    for word in words:
        if word in _STRATEGIES:
            yield _sharding(word, f"fsdp={word!r}")
        elif word == "offload":
            yield "offload", True, "fsdp='offload'"
        elif word not in ("true", "auto_wrap"):
            known = (*_STRATEGIES[:3], "offload", "auto_wrap")
            raise TrunklineError(
                f"fsdp takes true or words from {', '.join(known)}, not {word!r}.{suggest(word, known)}"
            )


def from_config(config: dict[str, Any], source: str) -> Iterator[Request]:
    for written, value in config.items():
        key, described = written.removeprefix("fsdp_"), f"{written}={value!r} in {source}"
        if key not in (known := (*_SWITCHES, *_SHARDING, *_BLOCKS, *NO_EFFECT, *REFUSED)):
            raise TrunklineError(f"{source} has no key {written!r}.{suggest(key, known)}")
        text = str(value).lower()
        if key in NO_EFFECT or text in ("none", "", "[]", "{}"):
            continue
        if key in _BLOCKS:
            names = ",".join(map(str, value if isinstance(value, list | tuple) else [value])).split(",")
            yield "blocks", tuple(sorted({name.strip() for name in names} - {""})), described
        elif key in _SHARDING:
            numbered = {str(n): name for n, name in enumerate(_STRATEGIES, 1)} if key == "sharding_strategy" else {}
            yield _sharding(({"true": "full_shard", "false": "shard_grad_op"} | numbered).get(text, text), described)
        elif key in REFUSED:
            if _TRUTH.get(text, True):
                raise TrunklineError(f"{described} is not supported: {REFUSED[key]}.")
        elif text not in _TRUTH:
            raise TrunklineError(f"{described} must be true or false.")
        elif _TRUTH[text] or key != "activation_checkpointing":  # false leaves gradient_checkpointing to decide
            yield _SWITCHES[key], _TRUTH[text], described


def merge(requests: list[Request]) -> dict[str, Any]:
    """Returns the value of each setting, or raises an error if two requests contradict each other."""
    first: dict[str, tuple[Any, str]] = {}
    for name, value, described in requests:
        if first.setdefault(name, (value, described))[0] != value:
            raise TrunklineError(f"{first[name][1]} contradicts {described}. Change one.")
    if "offload" in first and first["offload"][0] and first.get("sharding", ("",))[0] == "no_shard":
        raise TrunklineError(f"{first['offload'][1]} is not supported: no_shard is DDP, which does not offload.")
    return {name: value for name, (value, _) in first.items()}


def _sharding(strategy: str, described: str) -> Request:
    if strategy in _STRATEGIES[3:]:
        raise TrunklineError(f"{described} is not supported: weights are sharded over all ranks. Use full_shard.")
    if strategy not in _STRATEGIES:
        raise TrunklineError(f"{described} must be true, false or one of {', '.join(_STRATEGIES[:3])}.")
    return "sharding", strategy, described
