"""A job that is killed, and started again with the same command line, ends as if it had never stopped."""

import itertools
import json
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from transformers import TrainerCallback

from tests import tiny
from tests.faults.drills import (
    CALLS,
    METHODS,
    contents,
    forked,
    iterative,
    job,
    kill,
    kill_in_mid_write,
    outcome,
    strike,
)
from tests.runs import ROWS, grpo, lines, sft
from trunkline.engine import folders
from trunkline.train.checkpoints import Checkpoints, fault, step_of

pytestmark = pytest.mark.usefixtures("among_the_inputs")

KILLED = (-signal.SIGKILL, -signal.SIGXFSZ)
SEEDS = range(int(os.environ.get("TRUNKLINE_KILL_SEEDS", "1")))  # more for a longer drill


def latest_step():
    """Every checkpoint that can be seen is whole, and the best that the latest names is still there."""
    found = Checkpoints("out").all()
    assert [fault(path) for path in found] == [None] * len(found)
    best = found and json.loads((found[-1] / "trainer_state.json").read_text())["best_model_checkpoint"]
    assert not best or Path(best).is_dir() or list(Path("out").glob(f".{Path(best).name}.old"))
    return max([*map(step_of, found), *(step_of(path.with_suffix("")) for path in Path("out").glob(".*.old")), -1])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("method", METHODS)
def test_kills_at_random_writes(method, seed, unbroken):
    expected, draws, reached, kills = outcome(unbroken(method)), random.Random(f"{method}{seed}"), -1, 0
    while True:
        ended = forked(partial(job, method), draws.choice([kill, kill, kill_in_mid_write]), draws.randint(10, 90))
        if ended.code == 0:
            break
        assert ended.code in KILLED, ended.said
        assert latest_step() >= reached
        reached, kills = latest_step(), kills + 1
    assert outcome() == expected and (kills or seed)


def test_kills_at_the_first_write_of_each_kind(unbroken):
    expected = outcome(unbroken("sft"))
    for name in ("examples.bin", "entry.json", "run_config.json", ".report.html.", "checkpoint-1", ".saving/config"):
        assert forked(partial(job, "sft"), kill_in_mid_write, name).code in KILLED, name
    assert job("sft") == 0
    assert outcome() == expected and not list(Path("cache").rglob("*.tmp"))


@pytest.mark.parametrize("how", [kill, kill_in_mid_write])
def test_a_kill_between_a_checkpoint_and_the_evaluation_that_ends_its_epoch(how, unbroken):
    def after_checkpoint_2(_):
        strike(how, "metrics.jsonl")

    expected = outcome(unbroken("reward"))
    assert forked(partial(job, "reward"), after_checkpoint_2, "checkpoint-2").code in KILLED
    assert latest_step() == 2 and '"eval_loss":' not in Path("out/metrics.jsonl").read_text()
    assert job("reward") == 0 and outcome() == expected


def test_a_kill_before_the_last_checkpoint_has_pushed_out_the_one_before(unbroken):
    expected = outcome(unbroken("dpo"))
    assert forked(partial(job, "dpo"), lambda _: strike(kill, "out/checkpoint-3"), "checkpoint-4").code in KILLED
    assert [path.name for path in Checkpoints("out").all()] == ["checkpoint-3", "checkpoint-4"]
    assert job("dpo") == 0 and outcome() == expected


def test_an_evaluation_that_sigterm_cut_short_is_made_on_the_resume():
    class Preempt(TrainerCallback):
        def on_log(self, *_, **__):
            os.kill(os.getpid(), signal.SIGTERM)

    build = partial(grpo, eval_strategy="steps", eval_steps=1, arguments={"eval_dataset": ROWS[:1]})
    with pytest.raises(SystemExit):
        build(callbacks=[Preempt()]).train()
    build().train(True)
    assert [(line["step"], "eval_reward" in line) for line in lines("out/metrics.jsonl")] == [(1, True), (2, True)]


def test_true_needs_a_checkpoint_and_names_the_value_that_does_not(capsys):
    assert job("sft", "--resume_from_checkpoint") == 2
    assert "resume_from_checkpoint='auto' starts from the beginning" in capsys.readouterr().err


def test_auto_never_starts_again_over_checkpoints_that_it_cannot_use(unbroken, capsys):
    shutil.copytree(unbroken("dpo"), "out")
    Path("out/checkpoint-4/run_state.json").unlink()
    before = contents()
    assert job("dpo") == 2 and contents() == before
    assert "overwrite_output_dir" in capsys.readouterr().err


def test_an_iterative_call_that_was_cut_short_goes_on_only_with_its_own_rows(unbroken, said):
    shutil.copytree(unbroken("iterative"), "out")
    assert iterative(resume_from_checkpoint="out/checkpoint-3").step(texts=CALLS[1])["step"] == 4
    assert outcome() == outcome(unbroken("iterative"))
    assert iterative(resume_from_checkpoint="out/checkpoint-3").step(texts=CALLS[0])["step"] == 5
    assert said().count("The rest of that call is not trained on") == 1


@pytest.mark.parametrize("overwrite", [True, False])
def test_a_kill_at_any_write_of_save_model_never_mixes_two_models(overwrite):
    def model():
        return {name: content for name, content in contents("saved").items() if not name.startswith(others)}

    others = (".", "README.md") if overwrite else (".", "README.md", "earlier-1/")
    tiny.model("gpt2").save_pretrained("old", max_shard_size="50KB")
    trainer = sft([{"text": "Rain is wet."}], overwrite_output_dir=overwrite)
    forked(partial(trainer.save_model, shutil.copytree("old", "saved")))  # here, it would make the folder the run's own
    old, new, recovered = contents("old"), model(), []
    assert "model.safetensors.index.json" in old.keys() - new.keys()
    for at in itertools.count(1):
        shutil.rmtree("saved")
        shutil.copytree("old", "saved")
        if forked(partial(trainer.save_model, "saved"), kill, at).code == 0:
            break
        assert model() in (old, new) or "config.json" not in model()
        folders.tidy(Path("saved"))
        recovered.append([old, new].index(model()))
        assert not Path("saved", folders.DRAFT).exists()
        assert overwrite or old in (model(), contents("saved/earlier-1"))
    assert recovered == sorted(recovered) and set(recovered) == {0, 1}
