"""`fsdp` and `fsdp_config`, in the spellings of transformers and of Accelerate, as the few settings of FSDP2."""

from collections.abc import Iterator
from typing import Any

from trunkline.errors import TrunklineError, suggest

# What is asked for: "sharding", "offload", "blocks" or "checkpointing", its value, and the words that asked.
Wish = tuple[str, Any, str]

# In the order of the numbers, from 1, that older Accelerate files give for them.
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_SWITCHES = {"cpu_offload": "offload", "offload_params": "offload", "activation_checkpointing": "checkpointing"}
_SHARDING = ("reshard_after_forward", "sharding_strategy")
_BLOCKS = ("transformer_layer_cls_to_wrap", "transformer_cls_to_wrap", "transformer_cls_names_to_wrap")
# FSDP2 shards block by block, and loading and checkpoints each have one form.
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
    """Empty if FSDP is off."""
    words = " ".join(fsdp if isinstance(fsdp, list) else [str(fsdp or "")]).lower().split()
    return [] if words == ["false"] else words


def from_words(words: list[str]) -> Iterator[Wish]:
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


def from_config(config: dict[str, Any], source: str) -> Iterator[Wish]:
    for spelt, value in config.items():
        key, told = spelt.removeprefix("fsdp_"), f"{spelt}={value!r} in {source}"
        if key not in (known := (*_SWITCHES, *_SHARDING, *_BLOCKS, *NO_EFFECT, *REFUSED)):
            raise TrunklineError(f"{source} has no key {spelt!r}.{suggest(key, known)}")
        text = str(value).lower()
        if key in NO_EFFECT or text in ("none", "", "[]", "{}"):
            continue
        if key in _BLOCKS:
            names = ",".join(map(str, value if isinstance(value, list | tuple) else [value])).split(",")
            yield "blocks", tuple(sorted({name.strip() for name in names} - {""})), told
        elif key in _SHARDING:
            numbered = {str(n): name for n, name in enumerate(_STRATEGIES, 1)} if key == "sharding_strategy" else {}
            yield _sharding(({"true": "full_shard", "false": "shard_grad_op"} | numbered).get(text, text), told)
        elif key in REFUSED:
            if _TRUTH.get(text, True):
                raise TrunklineError(f"{told} cannot be honoured: {REFUSED[key]}.")
        elif text not in _TRUTH:
            raise TrunklineError(f"{told} must be true or false.")
        elif _TRUTH[text] or key != "activation_checkpointing":  # false leaves gradient_checkpointing to decide
            yield _SWITCHES[key], _TRUTH[text], told


def agreed(wishes: list[Wish]) -> dict[str, Any]:
    first: dict[str, tuple[Any, str]] = {}
    for name, value, told in wishes:
        if first.setdefault(name, (value, told))[0] != value:
            raise TrunklineError(f"{first[name][1]} contradicts {told}. Change one.")
    if "offload" in first and first["offload"][0] and first.get("sharding", ("",))[0] == "no_shard":
        raise TrunklineError(f"{first['offload'][1]} cannot be honoured: no_shard is DDP, which does not offload.")
    return {name: value for name, (value, _) in first.items()}


def _sharding(strategy: str, told: str) -> Wish:
    if strategy in _STRATEGIES[3:]:
        raise TrunklineError(f"{told} cannot be honoured: weights are sharded over all ranks. Use full_shard.")
    if strategy not in _STRATEGIES:
        raise TrunklineError(f"{told} must be true, false or one of {', '.join(_STRATEGIES[:3])}.")
    return "sharding", strategy, told
