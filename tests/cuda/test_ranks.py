"""Two ranks over NCCL under each strategy, against one process. They share the first card."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.distributed import launch, scenarios, worker

NAMES = ["grpo", "grpo-lora", "grpo-sharded-sampling", "sft", "dpo-ref-model", "ppo-value-model"]
OPTIONS = {"use_cpu": False, "bf16": False}


def on_two_ranks(jobs, folder):
    """NCCL refuses two ranks on one card of one host, so each rank claims a host of its own. They meet on loopback."""
    shared = {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": launch.free_port()}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "DS_ACCELERATOR": "cuda"}
    command, processes = [sys.executable, *launch.worker(*jobs)], []
    for rank in range(2):
        variables = launch.environment(folder, RANK=rank, NCCL_HOSTID=f"host{rank}", **shared)
        with (folder / f"{rank}.log").open("w") as log:
            processes.append(subprocess.Popen(command, env=variables, cwd=folder, stdout=log, stderr=log))
    try:
        codes = [process.wait(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], "".join((folder / f"{rank}.log").read_text()[-5000:] for rank in range(2))


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_two_ranks_give_the_update_of_one(engine, tmp_path):
    if engine.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    scenarios.save_models(models := tmp_path / "models")
    for folder in (one := tmp_path / "one", two := tmp_path / "two", half := tmp_path / "half"):
        folder.mkdir()
    settings = {"models": models, "options": OPTIONS | launch.ENGINES[engine]}
    in_half = {"folder": half, "names": ["grpo"], "options": launch.ENGINES[engine] | {"use_cpu": False}}
    jobs = ("every_scenario", settings | {"folder": two, "names": NAMES}), ("every_scenario", settings | in_half)
    on_two_ranks(jobs, two)
    worker.every_scenario(one, models, OPTIONS, NAMES)
    for name in NAMES:
        launch.assert_same_run(two / name, one / name)
    assert all(weight.isfinite().all() for weight in launch.tensors(half / "grpo" / "model").values())
