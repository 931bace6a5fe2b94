"""A run deletes only what it can show that it wrote, says so, and holds its folder no longer than it must."""

import errno
import gc
import json
import shutil
from pathlib import Path

import pytest
from peft import LoraConfig
from transformers import AutoTokenizer

import trunkline
from tests import tiny
from tests.runs import grpo, lines, preference, sft
from trunkline import TrunklineError
from trunkline.cli.main import main

TEXTS = [{"text": "Rain is wet."}]
LINE = json.dumps(TEXTS[0]) + "\n"
RECORD = ("run_config.json", "metrics.jsonl", "completions.jsonl", "report.html")
SAVING = {"save_strategy": "steps", "save_steps": 1}


def put(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(LINE)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def untouched(*paths):
    return all(Path(path).read_text() == LINE for path in paths)


def lora(model=None, **options):
    return sft(TEXTS, model, arguments={"peft_config": LoraConfig()}, **options)


def command(model, flags):
    return main(["sft", "--model", str(model), "--use_cpu", "--max_steps", "1", *flags.split()])


@pytest.mark.parametrize("resume", [None, "first/checkpoint-1"])
def test_a_users_files_with_the_names_of_the_record_are_moved(resume, said):
    if resume:
        sft(TEXTS, output_dir="first", **SAVING).train()
    others = ["out/.notes.draft", "out/.checkpoint-notes/a", "out/earlier-1/report.html"]
    put(*(f"out/{name}" for name in RECORD), *others)
    sft(TEXTS, max_steps=2, overwrite_output_dir=True).train(resume)
    assert untouched(*(f"out/earlier-2/{name}" for name in RECORD), *others) and "Moved to out/earlier-2" in said()
    assert lines("out/metrics.jsonl")[-1]["step"] == 2


def test_beside_a_runs_record_only_its_own_files_are_deleted(said):
    sft(TEXTS).train()
    put("out/completions.jsonl")
    sft(TEXTS, overwrite_output_dir=True).train()
    assert contents("out/earlier-1") == {"completions.jsonl": LINE.encode()}
    assert "Deleted the logs of an earlier run in out: metrics.jsonl, report.html, run_config.json." in said()


@pytest.mark.parametrize("given", ["out/completions.jsonl", "out/*.jsonl", ["rows.jsonl", "out/completions.jsonl#1"]])
def test_data_with_the_name_of_a_log_is_refused(given):
    put("out/completions.jsonl", "rows.jsonl")
    for trainer in (sft(given), sft(TEXTS, arguments={"eval_dataset": given})):
        with pytest.raises(TrunklineError, match=r"reads out/completions\.jsonl"):
            trainer.train()
    assert untouched("out/completions.jsonl")


def test_checkpoints_of_other_programs_are_never_deleted(said):
    theirs = [f"out/checkpoint-{step}/model.safetensors" for step in (0, 2, 500)]
    put(theirs[0])
    with pytest.raises(TrunklineError, match="checkpoint-0, from an earlier run that trunkline cannot resume"):
        sft(TEXTS).train()
    put(*theirs)
    sft(TEXTS, overwrite_output_dir=True, **SAVING).train()
    assert untouched(*theirs) and "wrote them: checkpoint-0, checkpoint-2, checkpoint-500." in said()
    sft(TEXTS, max_steps=2, save_total_limit=1, **SAVING).train(True)
    assert untouched(theirs[0], "out/earlier-1/checkpoint-2/model.safetensors", theirs[2])
    assert not Path("out/checkpoint-1").exists() and "Deleted out/checkpoint-1, as save_total_limit is 1." in said()
    sft(TEXTS, overwrite_output_dir=True).train()
    assert untouched(theirs[0], theirs[2]) and "checkpoints of an earlier run in out: checkpoint-2." in said()


def test_every_model_that_the_run_reads_survives():
    sft(TEXTS, **SAVING).train()
    lora("out/checkpoint-1", output_dir="adapter").save_model()
    preference("Reward", model="out/checkpoint-1").save_model("judged/checkpoint-1")
    overwrite = {"overwrite_output_dir": True}
    for trainer in (
        sft(TEXTS, "adapter", **overwrite),
        preference("DPO", ref_model="out/checkpoint-1", **overwrite),
        grpo(rewards="judged/checkpoint-1", output_dir="judged", **overwrite),
    ):
        with pytest.raises(TrunklineError, match="checkpoint-1 holds the model being trained, or another"):
            trainer.train()
    trainer = preference("DPO", ref_model="out/checkpoint-1", output_dir="out/checkpoint-1")
    for call in (trainer.train, trainer.save_model):
        with pytest.raises(TrunklineError, match="holds a reference, value or reward model"):
            call()
    sft(TEXTS, "out/checkpoint-1", max_steps=2, save_total_limit=1, **SAVING).train(True)
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]


def test_an_adapter_leaves_its_base_whole(model_folder, capsys):
    before = contents(shutil.copytree(model_folder, "base"))
    lora("base").save_model("adapter")
    put("rows.jsonl")
    assert command("adapter", "--dataset rows.jsonl --output_dir base") == 2
    assert "base already holds a model" in capsys.readouterr().err and contents("base") == before
    sft(TEXTS, "adapter").save_model("base")
    assert all(contents("base")[name] == before[name] for name in ("config.json", "model.safetensors"))


@pytest.mark.parametrize("build", [lora, lambda: sft(TEXTS)])
def test_saving_keeps_a_users_files(build):
    alike = [f"out/{name}" for name in ("model_best.safetensors", "model.safetensors.bak", "heads_probe.safetensors")]
    put("out/config.json", "out/vocab.txt", *alike)
    build().save_model()
    assert untouched("out/vocab.txt", *alike)
    assert LINE in [path.read_text() for path in Path("out").rglob("config.json")]


def test_a_model_of_the_other_kind_is_moved(model_folder, said):
    before = contents(shutil.copytree(model_folder, "out"))
    lora().save_model()
    assert all(contents("out/earlier-1")[name] == before[name] for name in ("config.json", "model.safetensors"))
    assert not Path("out/config.json").exists() and "Moved to out/earlier-1" in said()
    sft(TEXTS).save_model()
    assert {"adapter_config.json", "adapter_model.safetensors"} <= contents("out/earlier-2").keys() - contents("out")


def test_a_new_model_inherits_nothing_from_the_old(model_folder, said):
    old = ["additional_chat_templates/tool_use.jinja", "base_config_changes.json", "special_tokens_map.json"]
    shutil.copytree(model_folder, "out")
    put(*(f"out/{name}" for name in old))
    sft(TEXTS, tokenizer=tiny.tokenizer(template=None)).save_model()
    assert AutoTokenizer.from_pretrained("out").chat_template is None
    assert all(name in said() and not Path("out", name).exists() for name in [*old, "chat_template.jinja"])


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_locks_gives_a_warning(code, monkeypatch, said):
    def flock(*_):
        raise OSError(code, "no locks")

    trainer = sft(TEXTS)
    put("out/.lock")  # as another host may have left it
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    trainer.train()
    trainer.save_model()
    assert Path("out/model.safetensors").exists() and "has no locks" in said()


def test_a_command_creates_no_folder_that_hides_a_hub_name(model_folder):
    assert command(model_folder, "--dataset_name imdb --output_dir imdb") == 2
    assert command("gpt2", "--dataset_name imdb --output_dir gpt2/sft") == 2
    assert not Path("imdb").exists() and not Path("gpt2").exists()
    assert command(model_folder, "--dataset absent.jsonl --output_dir .") == 2 and not Path(".lock").exists()


@pytest.fixture
def is_locked():
    """With the garbage collector off, so that it releases nothing."""
    fcntl = pytest.importorskip("fcntl")

    def locked():
        with open("out/.lock") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    gc.disable()
    yield locked
    gc.enable()


def saved(folder):
    sft(TEXTS).save_model(folder)
    return folder


def built(method, rows, *rewards, **options):
    config = getattr(trunkline, f"{method}Config")("out", use_cpu=True, max_steps=1, save_strategy="no", **options)
    data = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tiny.tokenizer()}
    return getattr(trunkline, f"{method}Trainer")(tiny.model(), *rewards, args=config, **data)


@pytest.mark.parametrize(
    "build",
    [
        lambda: built("SFT", TEXTS),
        lambda: built("ILQL", [TEXTS[0] | {"reward": 1}]),
        lambda: grpo(max_steps=1, eval_fraction=0.3),
        lambda: preference("DPO", max_steps=1, precompute_ref_log_probs=True),
        lambda: preference("KTO", max_steps=1),
        lambda: preference("Reward", model=saved("plain"), max_steps=1),
        *(
            lambda method=method: built(
                method, [{"prompt": "Why?"}], lambda completions, **_: [1.0] * len(completions), max_completion_length=2
            )
            for method in ("PPO", "RFT")
        ),
    ],
)
def test_the_lock_goes_with_the_trainer(build, is_locked):
    trainer = build()
    trainer.train()
    assert is_locked()
    del trainer
    assert not is_locked()


def test_a_command_that_fails_holds_nothing(model_folder, is_locked, monkeypatch):
    def fail(*_):
        raise RuntimeError("in the save")

    put("rows.jsonl")
    monkeypatch.setattr(trunkline.SFTTrainer, "save_model", fail)
    with pytest.raises(RuntimeError, match="in the save") as failure:  # whose traceback keeps the trainer
        command(model_folder, "--dataset rows.jsonl --output_dir out")
    assert failure.traceback and not is_locked()
