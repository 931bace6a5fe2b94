"""Whether the processes that were asked for were in fact started as ranks."""

import os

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
    # Only Accelerate's one-process launcher sets the first, and it adds the second when more were asked for.
    if "ACCELERATE_USE_CPU" in os.environ and "MASTER_ADDR" in os.environ:
        raise TrunklineError(
            "accelerate launch was asked for several processes and started one, as it does on a CPU. "
            f"Use {_LINE}. If one is meant, pass --num_processes 1 and leave MASTER_ADDR unset."
        )
    if engine:
        raise TrunklineError(f"{engine} needs a launcher, and this process has no RANK. Start it with {_LINE}.")
