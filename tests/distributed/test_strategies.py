"""Two real ranks under each engine, against one process."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.distributed import scenarios, worker
from tests.distributed.launch import assert_same_run, reported, tensors
from tests.saved.trips import assert_same, stored

WRAPPED = {
    "ddp": ("DistributedDataParallel", None, "Parameter"),
    "fsdp": ("FSDPModule", None, "DTensor"),
    "zero2": ("DeepSpeedEngine", 2, "Parameter"),
    "zero3": ("DeepSpeedEngine", 3, "partitioned"),
}
pytestmark = [pytest.mark.xdist_group("engines"), pytest.mark.parametrize("engine", WRAPPED)]


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_two_ranks_give_the_update_of_one(engine, name, launched, alone):
    folder, (wrapper, stage, weight) = launched(engine), WRAPPED[engine]
    for rank in (0, 1):
        found = reported(folder, name, rank)
        assert (found["world"], found["stage"], found["weight"]) == (2, stage, weight) and wrapper in found["wrapper"]
        asked = 2 - rank * (1 + (name == "kto"))
        assert found.get("replies", []) == reported(alone, name, 0).get("replies", [])[:asked]
    assert_same_run(folder / name, alone / name)


def test_the_saved_model_is_a_plain_folder_and_has_moved(engine, launched, alone, models):
    ids = torch.tensor([[5, 9, 30, 7]])
    for name, start in (("sft", "tied"), ("rloo-moe", "moe")):
        folders = launched(engine) / name / "model", alone / name / "model", models / start
        ours, theirs, before = (
            AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32)(ids).logits for f in folders
        )
        assert (ours - theirs).abs().max() < 1e-4 < 1e-2 < (ours - before).abs().max()


def test_the_saved_model_lacks_nothing_of_its_base(engine, launched, alone, models):
    folder = launched(engine)
    ours, base = stored(folder / "sft-multimodal" / "model"), stored(models / "multimodal")
    idle = [name for name in base if "language_model" not in name]
    assert len(ours) == len(base) and idle and all(torch.equal(ours[name], base[name]) for name in idle)
    adapters = [AutoPeftModelForCausalLM.from_pretrained(f / "grpo-changed-base" / "model") for f in (folder, alone)]
    assert adapters[0].active_peft_config.trainable_token_indices == {"embed_tokens": [tiny.EOS]}
    assert_same(*adapters)


def test_each_rank_writes_a_part_of_a_sharded_checkpoint(engine, launched, alone):
    folder = launched(engine) / "grpo" / "checkpoint-2"
    files = json.loads((folder / "manifest.json").read_text())["files"]

    def writers(stem):
        return {name.split("-")[1] for name in files if name.startswith(f"{stem}-")}

    assert writers("model") == ({"00000", "00001"} if engine in ("fsdp", "zero3") else set())
    assert writers("run_state") == (set() if engine == "ddp" else {"00000", "00001"})
    ours, theirs = (AutoModelForCausalLM.from_pretrained(f) for f in (folder, alone / "grpo" / "checkpoint-2"))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("name", scenarios.RESUMABLE)
def test_a_run_resumes_at_another_rank_count(engine, name, launched, alone, models, tmp_path):
    assert_same_run(launched(engine) / f"{name}-from-one", alone / name, after=1)
    checkpoint = str(launched(engine) / name / "checkpoint-1")
    scenarios.play(name, scenarios.Builder(models, tmp_path / "out", resume_from_checkpoint=checkpoint))
    assert_same_run(tmp_path / "out", alone / name, after=1)


@pytest.mark.parametrize(
    ("mishap", "first", "last", "saved"),
    [
        ("raising", "Rank 1 failed: Reward function 'failing' raised ZeroDivisionError", "RewardError: Reward", 1),
        ("callback", "Rank 1 failed: KeyError: 'nothing'", "KeyError: 'nothing'", 1),
        ("sigterm", "SystemExit: 143", "SystemExit: 143", 1),
        ("nan", "not finite on 3 steps in a row", "not finite on 3 steps in a row", 4),
        ("rows", "hold different rows", "hold different rows", 0),
        ("lone", "out of step: they came to evaluate and to train", "out of step", None),
    ],
)
def test_a_failure_on_one_rank_stops_both_with_its_cause_and_a_checkpoint(engine, mishap, first, last, saved, launched):
    folder = launched(engine)
    assert first in reported(folder, f"mishap-{mishap}", 0) and last in reported(folder, f"mishap-{mishap}", 1)
    checkpoints = list((folder / mishap).glob("checkpoint-*"))
    assert [path.name for path in checkpoints] == ([] if saved is None else [f"checkpoint-{saved}"])
    assert all(tensor.isfinite().all() for path in checkpoints for tensor in tensors(path).values())


def test_a_gradient_that_was_given_up_never_reaches_the_weights(engine, launched, alone):
    folder = launched(engine)
    for rank in (0, 1):
        assert "went on" in reported(folder, "mishap-twice", rank)
    assert_same_run(folder / "twice", alone / "sft")


def test_a_script_on_the_public_engine_makes_the_update_of_one_process(engine, launched, alone, models, tmp_path):
    folder, expected = launched(engine), reported(alone, "own-loop-False", 0)
    for rank in (0, 1):
        found = reported(folder, "own-loop-False", rank)
        assert "NoneType" in found.pop("error") and len(found) == 3
        for step, values in found.items():
            assert values == pytest.approx(expected[step], abs=2e-5, rel=2e-4)
    worker.own_loop(tmp_path, models, {}, folder / "own-loop-False" / "state")
    weights = tensors(alone / "own-loop-False" / "model")
    for run in (folder / "own-loop-False", folder / "own-loop-True", tmp_path / "own-loop-True"):
        torch.testing.assert_close(tensors(run / "model"), weights, atol=2e-6, rtol=1e-5)


def test_a_killed_rank_stops_the_other_and_the_run_resumes(engine, launched, alone):
    folder = launched(engine)
    assert reported(folder, "killed-codes", 0) == [1, -9]
    assert "TrunklineError: Rank 0 lost contact with another" in (folder / "killed.0.log").read_text()
    assert_same_run(folder / "killed", alone / "grpo")
    written = [(folder / "killed" / f"checkpoint-{step}").stat().st_mtime for step in (2, 3)]
    assert written[0] < (folder / "killed-codes.0.json").stat().st_mtime < written[1]  # it did not start again
