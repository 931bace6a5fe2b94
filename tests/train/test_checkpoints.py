import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from tests import naive
from tests.runs import grpo, sft
from trunkline import TrunklineError
from trunkline.train import saving

SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}


def names():
    return sorted(path.name for path in Path("out").glob("*checkpoint*"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file", ["model.safetensors", "run_state.safetensors", "trainer_state.json", "manifest.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:99]), flip_a_bit])
def test_a_torn_checkpoint_is_passed_over(file, damage, said):
    unbroken, resumed = grpo(**SAVING), grpo(**SAVING)
    unbroken.train()
    damage(Path("out/checkpoint-3", file))
    with pytest.raises(TrunklineError, match="torn"):
        resumed.train("out/checkpoint-3")
    resumed.train(True)
    assert "Skipping out/checkpoint-3" in said() and "Resuming from out/checkpoint-2" in said()
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


def test_a_checkpoint_opens_in_transformers_and_holds_no_pickle():
    trainer = grpo(**SAVING)
    trainer.train()
    assert torch.equal(
        naive.weights(AutoModelForCausalLM.from_pretrained("out/checkpoint-3")), naive.weights(trainer.model)
    )
    assert {path.suffix for path in Path("out/checkpoint-3").iterdir()} == {".json", ".safetensors", ".jinja"}


def test_a_fresh_run_never_overwrites_unasked():
    grpo(**SAVING).train()
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    with pytest.raises(TrunklineError, match="resume_from_checkpoint.*overwrite_output_dir"):
        grpo().train()
    grpo(**SAVING, output_dir="other").train()
    with pytest.raises(TrunklineError, match="an earlier run"):
        grpo(**SAVING).train("other/checkpoint-1")
    assert {path: path.read_bytes() for path in Path("out").rglob("*.*")} == before
    grpo(**SAVING | {"max_steps": 1}, overwrite_output_dir=True).train()
    assert names() == ["checkpoint-1"]


def test_two_runs_cannot_share_a_folder():
    class Second(TrainerCallback):
        def on_step_end(self, *_, **__):
            grpo().train()

    with pytest.raises(TrunklineError, match="Another run is training"):
        grpo(callbacks=[Second()]).train()


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"save_strategy": "steps", "save_steps": 1, "max_steps": 11, "save_total_limit": 2}, [10, 11]),
        ({"save_strategy": "steps", "save_steps": 2, "max_steps": 5}, [2, 4, 5]),
        ({"save_strategy": "steps", "save_steps": 0.5, "max_steps": 4}, [2, 4]),
        ({"save_strategy": "epoch", "max_steps": -1, "num_train_epochs": 2}, [3, 6]),
        ({"save_strategy": "no"}, []),
    ],
)
def test_when_checkpoints_are_written(options, steps):
    grpo(**options).train()
    assert names() == [f"checkpoint-{step}" for step in steps]


def test_a_full_disk_loses_no_finished_checkpoint(monkeypatch):
    def save_state(state, stem, real=saving.save_state):
        if "checkpoint-1" not in str(stem):
            raise OSError(28, "No space left on device")
        real(state, stem)

    monkeypatch.setattr(saving, "save_state", save_state)
    with pytest.raises(TrunklineError, match="checkpoint-2.*No space left"):
        grpo(**SAVING, save_total_limit=1).train()
    assert names() == ["checkpoint-1"]


def test_what_cannot_be_resumed_says_why(said):
    with pytest.raises(TrunklineError, match="no checkpoint"):
        grpo().train(True)
    grpo(**SAVING, save_only_model=True).train()
    with pytest.raises(TrunklineError, match="save_only_model"):
        grpo().train("out/checkpoint-3")
    manifest = Path("out/checkpoint-3/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(TrunklineError, match="later trunkline"):
        grpo().train(True)


def test_after_a_step_back_the_latest_is_the_last_written():
    grpo(**SAVING | {"max_steps": 6}).train()
    grpo(**SAVING, save_total_limit=3, learning_rate=1e-3).train("out/checkpoint-1")
    assert names() == ["checkpoint-2", "checkpoint-3", "checkpoint-6"]
    assert grpo(max_steps=4).train(True).global_step == 4


@pytest.mark.parametrize(("factor", "left"), [(torch.nan, ["checkpoint-2"]), (1.0, ["checkpoint-2", "checkpoint-3"])])
def test_a_failing_run_keeps_its_last_good_checkpoint(factor, left):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 3:
                model.lm_head.weight.data *= factor
                raise RuntimeError("spoilt")

    with pytest.raises(RuntimeError, match="spoilt"):
        grpo(callbacks=[Spoil()], save_strategy="steps", save_steps=2, save_total_limit=1, max_steps=9).train()
    assert names() == left


def test_a_run_does_not_delete_the_model_that_it_starts_from():
    grpo(**SAVING).train()
    with pytest.raises(TrunklineError, match="the model being trained"):
        grpo("out/checkpoint-2", overwrite_output_dir=True).train()


def test_a_save_that_fails_leaves_the_model_that_was_in_the_folder():
    resource = pytest.importorskip("resource")
    trainer, limits = sft([{"text": "Rain is wet."}]), resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer.save_model("model")
    before = {path.name: path.read_bytes() for path in Path("model").iterdir()}
    trainer.train()
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(TrunklineError, match="Cannot write the model to model"):
            trainer.save_model("model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name: path.read_bytes() for path in Path("model").iterdir()} == before
