import json
from pathlib import Path

from tests import runs
from tests.distributed import launch
from tests.sampling.vllm.ranks_run import RUNS
from tests.sampling.vllm.servers import EXACT, NEEDS_VLLM, metrics, through
from trunkline.types import GAP

pytestmark = NEEDS_VLLM


def test_two_ranks_share_a_server_and_stop_together_when_it_fails(server, proxy, served, tmp_path):
    def fail_second_sync(path, body):
        return (503, {}) if path == "/reset_prefix_cache" and proxy.bodies("/update_weight_version") else None

    proxy.upset = fail_second_sync
    launch.succeeded(launch.torchrun(["-m", "tests.sampling.vllm.ranks_run", served, server.url, proxy.url], tmp_path))
    for seen in (json.loads(Path(f"seen.{rank}.json").read_text()) for rank in range(2)):
        assert {seen[name]["world"] for name in RUNS} == {2} and "DistributedDataParallel" in seen["ddp"]["wrapper"]
        assert seen["fsdp"]["weight"] == "DTensor" and "last try" in seen["failing"]
    assert Path("failing/checkpoint-1").is_dir()
    assert all(max(metrics(f"{GAP}/max", name)) < EXACT for name in RUNS)
    assert metrics("sampling/versions_behind", "fsdp-async") == [0, 1, 1]
    runs.grpo(served, **through(server), max_steps=3, prompts_per_step=3).train()
    assert metrics("reward") == metrics("reward", "ddp") == metrics("reward", "fsdp")
