"""The commands, trlX and `TrainingArguments` under torchrun and `accelerate launch`, against one process.

Starting ranks is slow, so each launch runs this module as a script, and does several jobs.
"""

import contextlib
import io
import json
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from transformers import TrainingArguments

import trunkline
from tests import runs
from tests.distributed import launch, scenarios
from tests.distributed.launch import assert_same_run, reported, tensors
from tests.distributed.worker import describe, report, warm_up
from trunkline import distributed
from trunkline.cli import demo
from trunkline.cli.main import ONE_PROCESS, main
from trunkline.compat import trlx
from trunkline.data.cache import TokenCache

pytestmark = pytest.mark.xdist_group("launchers")

SGD = "--optim sgd --learning_rate 0.03 --max_steps 2 --use_cpu --save_strategy no"
ONLINE = f"--dataset rows.jsonl --reward_funcs {runs.__file__}:spread_reward --max_completion_length 5"
COMMANDS = {
    "sft": "--dataset texts.jsonl",
    "dpo": "--dataset pairs.jsonl",
    "kto": "--dataset labelled.jsonl",
    "reward": "--dataset pairs.jsonl",
    "ilql": "--dataset rewarded.jsonl",
    "grpo": f"{ONLINE} --num_generations 2",
    "rloo": f"{ONLINE} --num_generations 2",
    "ppo": f"{ONLINE} --num_rollouts 4",
    "rft": f"{ONLINE} --n_generations_per_prompt 2 --lr_scheduler_type constant",
}
PLUGIN = """
import os

def count(completions, **_):
    return [len(text) for text in completions]

def fails_on_the_last(completions, **_):
    return [1 / (os.environ["RANK"] == "0")] * len(completions)
"""
ACCELERATE = {
    "fsdp": {
        "distributed_type": "FSDP",
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_reshard_after_forward": True,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        },
    },
    "zero3": {
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {
            "zero_stage": 3,
            "zero3_init_flag": True,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 1.0,
            "offload_optimizer_device": "none",
            "offload_param_device": "none",
        },
    },
}
WRAPPED = {
    "ddp": ("DistributedDataParallel", None, "Parameter"),
    "fsdp": ("FSDPModule", None, "DTensor"),
    "zero2": ("DeepSpeedEngine", 2, "Parameter"),
    "zero3": ("DeepSpeedEngine", 3, "partitioned"),
}


def share(size):
    return size // distributed.world_size()


def command(name, line):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(line.split())
    report(Path(), name, {"code": code, "out": out.getvalue(), "err": err.getvalue()})


def commands(models):
    common = f"--model {models}/llama {SGD} --per_device_train_batch_size {share(4)}"
    for name, flags in COMMANDS.items():
        command(name, f"{name} {common} {flags} --output_dir {name}")


def more_commands(models):
    common = f"--model {models}/llama {SGD} --per_device_train_batch_size 2 --num_generations 2"
    common += " --max_completion_length 5"
    demo.HELD_OUT_ROWS = 2
    command("demo", f"demo {common} --output_dir demo")
    time.sleep(1.1 * distributed.rank())  # so that the clocks differ
    swift = "--rlhf_type grpo --dataset rows.jsonl --reward_funcs plugin.py:count --add_version --deepspeed zero3"
    command("rlhf", f"rlhf {common} {swift} --output_dir rlhf")
    command("typo", "sft --max_stpes 2")
    command("raising", f"grpo {common} --dataset rows.jsonl --reward_funcs plugin.py:fails_on_the_last")


def counted_cache(models):
    written, write = [], TokenCache._write

    def slowly(cache, home, fill):
        written.append(home.name)
        time.sleep(1)  # the other rank comes to the entry meanwhile
        write(cache, home, fill)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TokenCache, "_write", slowly)
        scenarios.Builder(models, "counted", token_cache_dir="counted-cache")("SFT", scenarios.TEXTS)
    report(Path(), "cache", written)


def script(models):
    trainer = scenarios.play("grpo-top-block", scenarios.Builder(models, "script"))
    accelerator = trainer.accelerator
    if accelerator.is_main_process:
        time.sleep(0.3)
        Path("late").touch()
    accelerator.wait_for_everyone()
    accelerator.print("said once")
    seen = {"processes": accelerator.num_processes, "main": accelerator.is_main_process}
    seen |= {
        "waited": Path("late").exists(),
        "gathered": accelerator.gather(torch.tensor([distributed.rank()])).tolist(),
    }
    report(Path(), "script", describe(trainer) | seen)


def training_arguments(models, engines=("fsdp", "zero3")):
    for engine in engines:
        options = {"fsdp": True} if engine == "fsdp" else launch.ENGINES[engine]
        options = options | {"optim": "sgd", "learning_rate": 0.03, "max_steps": 2, "save_strategy": "no"}
        args = TrainingArguments(f"plain-{engine}", per_device_train_batch_size=share(4), use_cpu=True, **options)
        trainer = trunkline.SFTTrainer(f"{models}/llama", args, train_dataset=scenarios.TEXTS)
        trainer.train()
        trainer.save_model(f"plain-{engine}/model")
        report(Path(), f"plain-{engine}", describe(trainer))


def trlx_run(models, name, method, **own):
    def reward_fn(outputs):
        return [sum(map(ord, text)) % 17 / 17 for text in outputs]

    sizes = {"num_rollouts": share(8), "chunk_size": 2, "ppo_epochs": 1} if method == "ppo" else {}
    config = getattr(trlx, f"default_{method}_config")().evolve(
        train={"total_steps": 3, "batch_size": share(4), "seq_length": 32, "eval_interval": 2, "tracker": None}
        | {"checkpoint_dir": name, "checkpoint_interval": 2, "trainer_kwargs": {"use_cpu": True, **own}},
        model={"model_path": f"{models}/llama"},
        tokenizer={"tokenizer_path": f"{models}/llama"},
        method=sizes | {"gen_kwargs": {"max_new_tokens": 5}},
    )
    config.optimizer = trlx.OptimizerConfig("sgd", {"lr": 0.03})
    config.scheduler = trlx.SchedulerConfig("cosine_annealing", {"T_max": 4})
    data = {"samples": [[prompt, " yes"] for prompt in runs.PROMPTS], "rewards": [0, 1, 2, 0, 1, 2]}
    trainer = trlx.train(
        # As in trlX's own examples, the first rank alone has a reward model.
        reward_fn=True if distributed.rank() else reward_fn,
        eval_prompts=runs.PROMPTS[:3],
        config=config,
        **({"prompts": runs.PROMPTS} if method == "ppo" else data),
    )
    trainer.save_pretrained(f"{name}/model")
    found = {
        "reward": trainer.evaluate()["reward/mean"],
        "replies": trainer.generate(runs.PROMPTS[: 2 - distributed.rank()]),
    }
    try:
        trainer.model(torch.tensor([[5, 6]]))
    except trunkline.TrunklineError as error:
        found["refusal"] = str(error)
    report(Path(), name, describe(trainer.native) | found)


def trlx_runs(models, prefix="trlx", **own):
    for method in ("ppo", "ilql"):
        trlx_run(models, f"{prefix}-{method}", method, **own)


def under_torchrun(models):
    counted_cache(models)
    commands(models)
    more_commands(models)
    script(models)
    trlx_runs(models, max_grad_norm=1.0)
    trlx_runs(models, "trlx-zero2", deepspeed={"zero_optimization": {"stage": 2}, "gradient_clipping": 1.0})
    training_arguments(models)


def under_fsdp(models):
    script(models)
    trlx_runs(models, max_grad_norm=1.0)


def under_zero3(models):
    script(models)
    trlx_runs(models)  # clipped as the Accelerate config says


def with_data(folder):
    sets = {"texts": scenarios.TEXTS, "pairs": runs.PAIRS, "rows": runs.ROWS}
    for name, rows in (sets | {"labelled": scenarios.LABELLED, "rewarded": scenarios.REWARDED}).items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "plugin.py").write_text(PLUGIN)
    return folder


def accelerate(arguments, folder):
    port = ["--main_process_port", str(launch.free_port())]
    return launch.run(["-m", "accelerate.commands.launch", *port, *arguments], folder)


@pytest.fixture(scope="module")
def one(models, tmp_path_factory):
    folder = with_data(tmp_path_factory.mktemp("single"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("TRUNKLINE_CACHE", str(folder / "cache"))
        commands(models)
        scenarios.play("grpo-top-block", scenarios.Builder(models, "script"))
        trlx_runs(models, max_grad_norm=1.0)
        training_arguments(models, ["one"])
    return folder


@pytest.fixture(scope="module")
def two(models, tmp_path_factory):
    """The folder and the output of a launch: torchrun for "ddp", and otherwise Accelerate with a config file."""
    done = {}

    def launched(engine):
        if engine not in done:
            folder = with_data(tmp_path_factory.mktemp(engine))
            if engine == "ddp":
                process = launch.torchrun(["-m", __name__, "under_torchrun", str(models)], folder)
            else:
                usual = {"compute_environment": "LOCAL_MACHINE", "num_machines": 1, "num_processes": 2}
                usual |= {"mixed_precision": "no", "rdzv_backend": "static", "use_cpu": False}
                (folder / "config.yaml").write_text(yaml.safe_dump(usual | ACCELERATE[engine]))
                job = ["-m", __name__, f"under_{engine}", str(models)]
                process = accelerate(["--config_file", "config.yaml", *job], folder)
            done[engine] = folder, process
        folder, process = done[engine]
        return folder, launch.succeeded(process).stdout

    return launched


def both(folder, name):
    return [reported(folder, name, rank) for rank in (0, 1)]


def assert_engine(folder, name, engine):
    wrapper, stage, weight = WRAPPED[engine]
    for found in both(folder, name):
        assert (found["world"], found["stage"], found["weight"]) == (2, stage, weight) and wrapper in found["wrapper"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_on_two_ranks_trains_as_on_one_and_the_first_alone_speaks(name, one, two):
    folder, _ = two("ddp")
    first, last = both(folder, name)
    assert first["code"] == 0 and "DDP on 2 ranks" in first["err"], first["err"]
    assert last == {"code": 0, "out": "", "err": ""}
    assert tensors(one / name)
    torch.testing.assert_close(tensors(folder / name), tensors(one / name), atol=2e-6, rtol=1e-5)


def test_the_demo_reports_once(two):
    folder, _ = two("ddp")
    first, last = both(folder, "demo")
    assert "Exact match on 2 held-out prompts" in first["out"], first["err"]
    assert last == {"code": 0, "out": "", "err": ""}
    assert json.loads((folder / "demo" / "summary.json").read_text())["held_out"] == 2


def test_the_ranks_agree_on_the_folder_that_add_version_makes(two):
    folder, _ = two("ddp")
    first, last = both(folder, "rlhf")
    assert (first["code"], last["code"]) == (0, 0), first["err"]
    [version] = (folder / "rlhf").iterdir()
    run = json.loads((version / "run_config.json").read_text())
    assert version.name.startswith("v0-") and (run["engine"], run["ranks"]) == ("ZeRO-3", 2) and tensors(version)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("typo", "error: trunkline sft has no option --max_stpes"),
        ("raising", "error: Rank 1 failed: Reward function 'fails_on_the_last' raised ZeroDivisionError"),
    ],
)
def test_the_first_rank_prints_the_error_of_any(name, cause, two):
    first, last = both(two("ddp")[0], name)
    assert first["code"] == 2 and cause in first["err"]
    assert last == {"code": 2, "out": "", "err": ""}


def test_two_ranks_build_the_token_cache_once(two):
    folder, _ = two("ddp")
    first, last = both(folder, "cache")
    assert first + last == [entry.key for entry in TokenCache(folder / "counted-cache").entries()] != []


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_training_arguments_carry_their_engine(engine, one, two):
    folder, _ = two("ddp")
    assert_engine(folder, f"plain-{engine}", engine)
    assert_same_run(folder / f"plain-{engine}", one / "plain-one")


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_a_script_gets_the_launchers_engine_and_a_truthful_accelerator(engine, one, two):
    folder, printed = two(engine)
    assert_engine(folder, "script", engine)
    assert_same_run(folder / "script", one / "script")
    assert printed.count("said once") == 1
    for rank, found in enumerate(both(folder, "script")):
        assert (found["processes"], found["main"], found["waited"], found["gathered"]) == (2, rank == 0, True, [0, 1])


@pytest.mark.parametrize("method", ["ppo", "ilql"])
@pytest.mark.parametrize("engine", WRAPPED)
def test_trlx_on_two_ranks_equals_one_process_with_twice_the_batch(engine, method, one, two):
    folder, _ = two("ddp" if engine == "zero2" else engine)
    name, alone = f"trlx-zero2-{method}" if engine == "zero2" else f"trlx-{method}", f"trlx-{method}"
    assert_engine(folder, name, engine)
    assert_same_run(folder / name, one / alone, after=-1)
    expected = reported(one, alone, 0)
    for rank, found in enumerate(both(folder, name)):
        assert (found["reward"], found["replies"]) == (expected["reward"], expected["replies"][: 2 - rank])
        assert ("needs whole weights" in found.get("refusal", "")) == (engine in ("fsdp", "zero3"))
    links = [
        {path.parent.name: path.resolve().name for path in run.glob("*/hf_model")}
        for run in (folder / name, one / alone)
    ]
    assert links[0] == links[1] and links[0].keys() == {"best_checkpoint", "checkpoint_2", "checkpoint_3"}


@pytest.mark.parametrize("name", ONE_PROCESS)
def test_a_command_that_does_not_train_refuses_several_ranks(name, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main([name]) == 2
    assert f"trunkline {name} runs in one process, but WORLD_SIZE is 2" in capsys.readouterr().err


def test_an_error_from_before_the_ranks_meet_is_printed_once(tmp_path):
    process = launch.torchrun(["-m", "trunkline", "eval"], tmp_path)
    assert process.returncode and process.stderr.count("trunkline eval runs in one process") == 1


def test_accelerate_starting_one_process_for_two_is_an_error(models, tmp_path):
    flags = f"sft --model {models}/llama --dataset texts.jsonl {SGD} --output_dir out".split()
    process = accelerate(["--cpu", "--num_processes", "2", "-m", "trunkline", *flags], with_data(tmp_path))
    assert process.returncode and "was asked for several processes and started one" in process.stderr
    assert not tensors(tmp_path / "out")


if __name__ == "__main__":
    warm_up()
    globals()[sys.argv[1]](sys.argv[2])
