"""Whether the processes that were asked for were in fact started as ranks."""

import os
import re

from trunkline._util.notices import warn
from trunkline.errors import TrunklineError

_LINE = "torchrun --nproc-per-node N script.py (for a command: torchrun --nproc-per-node N -m trunkline ...)"
# SLURM_NTASKS would not do: a batch script has it too, and runs once.
_TASK_COUNTS = {
    "SLURM_STEP_NUM_TASKS": "srun",
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "MV2_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "mpirun",
    "WORLD_SIZE": "The launcher",
}


def launched() -> bool:
    return "RANK" in os.environ


def check_launch(engine: str | None) -> None:
    """`engine` names what the options ask for, if anything."""
    if launched():
        return
    for variable, launcher in _TASK_COUNTS.items():
        if (count := os.environ.get(variable, "")).isdecimal() and int(count) > 1:
            raise TrunklineError(
                f"{launcher} started {count} tasks ({variable}) and set no RANK, so each would train alone. Start one "
                f"task a node, and let it run {_LINE}. For separate runs in separate folders, set RANK=0 WORLD_SIZE=1."
            )
    if engine:
        raise TrunklineError(f"{engine} needs a launcher, and this process has no RANK. Start it with {_LINE}.")
    # Only Accelerate's one-process launcher sets the first, and it adds the second when num_processes is above 1.
    if "ACCELERATE_USE_CPU" in os.environ and "MASTER_ADDR" in os.environ:
        found = f"accelerate launch was asked for several processes and started one. For several, use {_LINE}."
        asked = _count_on_command_line()
        if asked > 1 or (not asked and os.environ["ACCELERATE_USE_CPU"].lower() == "true"):
            raise TrunklineError(f"{found} For one, pass --num_processes 1.")
        if not asked:  # files for one GPU, TRL's among them, often keep a stray num_processes
            warn(found)


def _count_on_command_line() -> int:
    """The --num_processes of the `accelerate launch` that started this process, or 0."""
    import psutil

    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return 0
    match = re.search(r" --num[_-]processes[ =](\d+)", " ".join(words))
    return int(match[1]) if match else 0
