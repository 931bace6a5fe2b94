"""Under fp16, all ranks repeat an update that overflows, and at the same scale."""

import torch

from tests import naive
from tests.distributed import launch, scenarios
from tests.distributed.launch import tensors
from tests.runs import lines

STEEP = {"beta": 100.0, "max_steps": 1}  # whose gradient overflows at the first scale
ENGINES = {"ddp": {}, "fsdp": {"fsdp": True}}


def test_the_repeated_update_is_that_of_one_process_in_fp32(models, tmp_path):
    jobs = []
    for name, engine in ENGINES.items():
        (tmp_path / name).mkdir()
        options = STEEP | engine | {"fp16": True}
        jobs.append(
            (
                "every_scenario",
                {"folder": tmp_path / name, "models": models, "options": options, "names": ["dpo-twelve"]},
            )
        )
    launch.succeeded(launch.forked(jobs, tmp_path, count=2))
    scenarios.play("dpo-twelve", scenarios.Builder(models, tmp_path / "one" / "dpo-twelve", **STEEP))
    start = tensors(models / "llama")

    def change(name):
        trained = tensors(tmp_path / name / "dpo-twelve" / "model")
        return torch.cat([(trained[key] - start[key]).flatten() for key in sorted(trained)])

    for name in ENGINES:
        [step] = lines(tmp_path / name / "dpo-twelve" / "metrics.jsonl")
        assert step["loss_scale"] < 2**16 and step["skipped_steps"] == 0
        assert naive.relative_error(change(name), change("one")) < 0.05
