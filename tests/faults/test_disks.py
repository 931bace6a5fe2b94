"""A disk that fills up and a folder that turns read-only, at each place where a run writes."""

import resource
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import naive
from tests.faults.drills import contents, drop_root, fill_disk, forked, job, outcome, strike
from tests.runs import grpo, lines
from trunkline import TrunklineError
from trunkline.train.checkpoints import Checkpoints, fault
from trunkline.train.journal import Journal

pytestmark = pytest.mark.usefixtures("among_the_inputs")


def read_only(_=None):
    for path in [*Path("out").rglob("*"), Path("out")]:
        path.chmod(0o555 if path.is_dir() else 0o444)


def writable():
    for path in [Path("out"), *Path("out").rglob("*")]:
        path.chmod(0o755)


def struck_job(trouble, places):
    """`trouble` strikes at the write to the last of `places`, once the others have been written in turn."""

    def wait_for(left):
        strike(trouble if len(left) == 1 else lambda _: wait_for(left[1:]), left[0])

    drop_root()
    wait_for(places)
    return job("grpo")


@pytest.mark.parametrize(
    ("trouble", "places", "named", "kept"),
    [
        (fill_disk, ["run_config.json"], "out/run_config.json", []),
        (fill_disk, ["checkpoint-2", "completions.jsonl"], "out/completions.jsonl", [2]),
        (fill_disk, ["checkpoint-1", "checkpoint-2.tmp"], "out/checkpoint-2", [1]),
        (read_only, ["checkpoint-2", "metrics.jsonl"], "out/metrics.jsonl", [2]),
        (read_only, ["checkpoint-2.tmp"], "out/checkpoint-2", [1]),
        (read_only, ["checkpoint-2", "out/checkpoint-1"], "to out, to delete checkpoint-1", [1, 2]),
    ],
)
def test_the_command_says_what_it_cannot_write_and_later_goes_on(trouble, places, named, kept, unbroken):
    expected = outcome(unbroken("grpo"))
    ended = forked(partial(struck_job, trouble, places))
    assert ended.code == 2 and f"error: Cannot write {named} (" in ended.said, ended.said
    assert [(path.name, fault(path)) for path in Checkpoints("out").all()] == [(f"checkpoint-{n}", None) for n in kept]
    assert all(lines(path) for path in Path("out").glob("*.jsonl"))  # no line is torn
    writable()
    assert job("grpo") == 0 and outcome() == expected


@pytest.mark.parametrize("trouble", [fill_disk, read_only])
def test_a_final_save_that_fails_leaves_the_earlier_model_and_is_made_later(trouble, unbroken):
    def run():
        drop_root()
        return job("grpo")

    shutil.copytree(unbroken("grpo"), "out")
    Path("out/model.safetensors").write_bytes(b"the earlier weights")
    before, ended = outcome(), forked(run, trouble, ".saving")
    assert ended.code == 2 and "error: Cannot write the model to out (" in ended.said, ended.said
    assert outcome() == before
    writable()
    assert job("grpo") == 0 and outcome() == outcome(unbroken("grpo"))


@pytest.mark.parametrize("output_dir", ["out", "out/new"])
def test_a_read_only_folder_is_refused_before_the_weights_load(output_dir, unbroken):
    def start():
        drop_root()
        read_only()
        Path("out/.lock").chmod(0o644)
        return job("sft", f"--output_dir {output_dir} --resume_from_checkpoint auto")

    shutil.copytree(unbroken("sft"), "out")
    Path("base/model.safetensors").unlink()
    ended = forked(start)
    assert ended.code == 2 and f"Cannot write to output_dir {output_dir} (PermissionError" in ended.said, ended.said


def test_a_report_or_token_cache_that_cannot_be_written_stops_nothing(unbroken):
    def full_for_a_moment(path):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        fill_disk(path)
        strike(lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limits), "metrics.jsonl")

    def run():
        drop_root()
        Path("cache").mkdir(0o555)
        return job("sft")

    expected = outcome(unbroken("sft"))
    ended = forked(run, full_for_a_moment, ".report.html.")
    assert ended.code == 0 and outcome() == expected, ended.said
    assert "The token cache in" in ended.said and ended.said.count("Cannot write out/report.html") == 1


def test_a_full_disk_while_tokenising_is_a_message(unbroken):
    expected = outcome(unbroken("sft"))
    ended = forked(partial(job, "sft"), fill_disk, "examples.bin")
    assert ended.code == 2 and "Set token_cache_dir" in ended.said, ended.said
    assert job("sft") == 0 and outcome() == expected


def test_a_disk_that_fills_up_under_the_tokenizer_leaves_the_old_model():
    """Rust writes that file, and raises no OSError."""

    def save():
        with pytest.raises(TrunklineError, match=r"Cannot write the model to saved.*os error"):
            trainer.save_model("saved")

    def leave_room_for_the_config_alone(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    trainer, before = grpo(), contents(shutil.copytree("base", "saved"))
    ended = forked(save, leave_room_for_the_config_alone, "tokenizer_config.json")
    assert ended.code == 0 and contents("saved") == before, ended.said


def test_after_a_failed_checkpoint_the_weights_can_be_saved_elsewhere():
    def train():
        drop_root()
        trainer = grpo(save_strategy="steps", save_steps=2)
        for failing in (trainer.train, trainer.save_model):
            with pytest.raises(TrunklineError, match="Cannot write"):
                failing()
        trainer.save_model("elsewhere")

    alone = grpo(output_dir="alone")
    alone.train()
    alone.save_model()
    ended = forked(train, read_only, "checkpoint-2")
    assert ended.code == 0, ended.said
    assert torch.equal(naive.weights(AutoModelForCausalLM.from_pretrained("elsewhere")), naive.weights(alone.model))


def test_an_evaluation_that_does_not_fit_leaves_its_steps_line():
    def amend():
        with pytest.raises(TrunklineError, match=r"metrics\.jsonl"):
            journal.amend(1, {"eval_a_long_name": 2.0})

    journal = Journal(Path())
    journal.record(1, {"loss": 1.0}, [])
    assert forked(amend, fill_disk, "metrics.jsonl").code == 0
    assert lines("metrics.jsonl") == [{"step": 1, "loss": 1.0}]
