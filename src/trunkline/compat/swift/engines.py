"""ms-swift's `--deepspeed` and `--fsdp`, which name presets or files, as our options."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trunkline.config.strategies.launch import launched
from trunkline.config.strategies.objects import read_object
from trunkline.config.strategies.plan import AUTO, BUCKETS
from trunkline.errors import TrunklineError, suggest

_ZERO = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")


def engine_options(given: dict[str, Any]) -> dict[str, Any]:
    """The values that replace those in `given`."""
    return _deepspeed(given.get("deepspeed")) | _fsdp(given.get("fsdp"), given.get("fsdp_config"))


def launch_faults() -> Iterator[str]:
    """`swift` starts torchrun itself when it sees these variables."""
    for variable in ("NPROC_PER_NODE", "NNODES"):
        if (count := os.environ.get(variable, "1")) not in ("", "1") and not launched():
            yield (
                f"{variable}={count} starts no ranks here. Run torchrun --nproc-per-node "
                f"{os.environ.get('NPROC_PER_NODE') or 'N'} -m trunkline rlhf with the same flags."
            )


def _deepspeed(name: Any) -> dict[str, Any]:
    if name not in _ZERO:
        if isinstance(name, str) and re.fullmatch(r"[\w-]+", name) and not Path(name).exists():
            raise TrunklineError(
                f"--deepspeed {name} is neither a file nor one of {', '.join(_ZERO)}.{suggest(name, _ZERO)}"
            )
        return {}
    if (stage := int(name[4])) == 0:
        return {"deepspeed": None}  # DDP
    zero: dict[str, Any] = {"stage": stage, "overlap_comm": False}
    zero |= dict.fromkeys(BUCKETS, AUTO) if stage == 3 else {"reduce_bucket_size": 2e8, "allgather_bucket_size": 2e8}
    if name.endswith("_offload"):
        for key in ("offload_optimizer", "offload_param")[: stage - 1]:
            zero[key] = {"device": "cpu", "pin_memory": True}
    return {"deepspeed": {"zero_optimization": zero}}


def _fsdp(fsdp: Any, own: Any) -> dict[str, Any]:
    if fsdp == "fsdp2":
        fsdp = {"fsdp_config": {"activation_checkpointing": True}}
    if not isinstance(fsdp, dict) and not (isinstance(fsdp, str) and re.search(r"[./{]", fsdp)):
        return {}  # the words of transformers
    preset = {key: value for key, value in read_object("--fsdp", fsdp).items() if not key.startswith("_")}
    if unknown := preset.keys() - {"fsdp", "fsdp_config"}:
        raise TrunklineError(f'--fsdp has no key {min(unknown)!r}. Its JSON holds "fsdp" and "fsdp_config".')
    configs = [preset.get("fsdp_config"), own]
    if not all(isinstance(config, dict | str | None) for config in configs):
        raise TrunklineError("--fsdp_config must be a JSON object or a file.")
    merged = read_object("--fsdp", configs[0]) | read_object("--fsdp_config", configs[1])
    return {"fsdp": preset.get("fsdp", True), "fsdp_config": merged}
