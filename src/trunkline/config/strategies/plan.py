"""The strategy that a run trains with, and the checks of how its processes were launched."""

import copy
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trunkline._util.notices import warn
from trunkline.errors import TrunklineError

AUTO = "auto"
# Keys of zero_optimization whose "auto" is resolved later, from the model's hidden size.
BUCKETS = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
_TORCHRUN = "torchrun --nproc-per-node N script.py (for a command: torchrun --nproc-per-node N -m trunkline ...)"
# SLURM_NTASKS is not listed: it is also set in a batch script, which runs only once.
_TASK_COUNTS = {
    "SLURM_STEP_NUM_TASKS": "srun",
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "MV2_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "mpirun",
    "WORLD_SIZE": "The launcher",
}


@dataclass(frozen=True)
class StrategyPlan:
    """The strategy of a run (one process, DDP, FSDP2 or ZeRO) and its settings."""

    kind: Literal["single", "ddp", "fsdp", "deepspeed"]
    reshard_after_forward: bool = True
    offload: bool = False  # for FSDP only; DeepSpeed's offloading is set in `deepspeed`
    blocks: tuple[str, ...] = ()  # classes that FSDP shards one by one; if empty, the model's own blocks
    deepspeed: dict[str, Any] | None = None  # without precision, optimizer and schedule, which our options set
    schedule: dict[str, Any] | None = None  # DeepSpeed's "scheduler" section

    @property
    def stage(self) -> int:
        return int(self.deepspeed["zero_optimization"]["stage"]) if self.deepspeed else 0

    @property
    def shards_weights(self) -> bool:
        return self.kind == "fsdp" or self.stage == 3

    @property
    def name(self) -> str:
        return {"single": "one process", "ddp": "DDP", "fsdp": "FSDP2", "deepspeed": f"ZeRO-{self.stage}"}[self.kind]

    def deepspeed_config(self, hidden_size: int) -> dict[str, Any]:
        """Returns a config for `deepspeed.initialize`, with the bucket sizes that transformers gives for "auto"."""
        assert self.deepspeed is not None
        config = copy.deepcopy(self.deepspeed)
        zero, sizes = config["zero_optimization"], (hidden_size**2, int(0.9 * hidden_size**2), 10 * hidden_size)
        zero |= {key: size for key, size in zip(BUCKETS, sizes, strict=True) if zero.get(key) == AUTO}
        return config

    def schedule_for(self, total_steps: int | None, warmup_steps: int) -> tuple[str, dict[str, Any]]:
        """Returns the name of a scheduler class in `deepspeed.runtime.lr_schedules`, and its keyword arguments."""
        assert self.schedule is not None
        name, params = self.schedule["type"], dict(self.schedule["params"])
        if params.get("total_num_steps") == AUTO and total_steps is None:
            raise TrunklineError(f"deepspeed: {name} needs the length of the run. Set max_steps.")
        problems = []
        for key, steps, described in (
            ("total_num_steps", total_steps, f"the run has {total_steps} steps"),
            ("warmup_num_steps", max(1, warmup_steps), f"warmup_steps comes to {warmup_steps}"),
        ):
            if params.get(key) == AUTO:
                params[key] = steps
            elif key in params and steps is not None and max(1, params[key]) != steps:
                problems.append(f'deepspeed: scheduler.params.{key} is {params[key]}, but {described}. Make it "auto".')
        if problems:
            raise TrunklineError("\n".join(problems))
        return name, params


def read_object(name: str, given: dict[str, Any] | str | None) -> dict[str, Any]:
    """Returns a new dict from a mapping, JSON text or the path of a JSON file. Errors name the option `name`."""
    if not isinstance(given, str):
        return copy.deepcopy(given or {})
    is_text = given.lstrip().startswith(("{", "["))
    where = name if is_text else f"{name} file {given}"

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise TrunklineError(f"{where}: {key} is given twice. Keep one.")
            values[key] = value
        return values

    try:
        values = json.loads(
            given if is_text else Path(given).expanduser().read_bytes(), object_pairs_hook=without_repeats
        )
    except OSError as error:
        raise TrunklineError(f"{where} cannot be read ({error.strerror}).") from error
    except json.JSONDecodeError as error:
        raise TrunklineError(
            f"{where}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})."
        ) from error
    except UnicodeError as error:
        raise TrunklineError(f"{where} is not UTF-8 text. Save it as UTF-8.") from error
    if not isinstance(values, dict):
        raise TrunklineError(f"{where} must hold one JSON object, in braces.")
    return values


def launched() -> bool:
    return "RANK" in os.environ


def check_launch(strategy: str | None) -> None:
    """Raises an error if the run needs a launcher, or if its launcher did not set up the processes to train together.

    `strategy` is the name of the strategy that the options ask for, if any.
    """
    if launched():
        return
    for variable, launcher in _TASK_COUNTS.items():
        if (count := os.environ.get(variable, "")).isdecimal() and int(count) > 1:
            raise TrunklineError(
                f"{launcher} started {count} tasks ({variable}) and set no RANK, so each would train alone. Start one "
                f"task on each node, and let it run {_TORCHRUN}. For separate runs in separate folders, set RANK=0 "
                "WORLD_SIZE=1."
            )
    if strategy:
        raise TrunklineError(f"{strategy} needs a launcher, and this process has no RANK. Start it with {_TORCHRUN}.")
    # Only Accelerate's one-process launcher sets ACCELERATE_USE_CPU. It adds MASTER_ADDR if num_processes is above 1.
    if "ACCELERATE_USE_CPU" in os.environ and "MASTER_ADDR" in os.environ:
        found = f"accelerate launch was asked for several processes and started one. For several, use {_TORCHRUN}."
        asked = _count_on_command_line()
        if asked > 1 or (not asked and os.environ["ACCELERATE_USE_CPU"].lower() == "true"):
            raise TrunklineError(f"{found} For one, pass --num_processes 1.")
        if not asked:  # config files for one GPU, including TRL's, often have a leftover num_processes
            warn(found)


def _count_on_command_line() -> int:
    """Returns the --num_processes of the `accelerate launch` that started this process, or 0 if it is not known."""
    import psutil

    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return 0
    match = re.search(r" --num[_-]processes[ =](\d+)", " ".join(words))
    return int(match[1]) if match else 0
