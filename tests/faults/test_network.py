"""Commands against a Hub that is up, closed, silent or failing. A wait shows as connections, so nothing is timed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from tests import runs, tiny
from tests.faults.download_hub import TOKEN, Hub
from tests.saved import trips
from trunkline import TrunklineError
from trunkline.model.loading import ModelSource

pytestmark = pytest.mark.xdist_group("network")  # its fixtures are slow
SMALL = ["--max_steps", "1", "--use_cpu", "--per_device_train_batch_size", "2", "--output_dir", "out"]
SAMPLED = ["--max_completion_length", "2", "--num_generations", "2"]


class Outcome(NamedTuple):
    code: int
    shown: str
    connections: int


def save_adapter(folder, base, seed=0):
    adapter = get_peft_model(tiny.model(seed=seed), LoraConfig(init_lora_weights=False))
    adapter.active_peft_config.base_model_name_or_path = base
    adapter.save_pretrained(str(folder), save_embedding_layers=False)


def publish(root):
    for seed, place in enumerate(["open/model/main", "open/model/v2", "gated/model/main", "private/model/main"]):
        tiny.model(seed=seed).save_pretrained(root / place)
    tiny.model().save_pretrained(root / "open/unread/main")
    AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1).config).save_pretrained(
        root / "open/judge/main"
    )
    for place in list(root.glob("*/*/*")):
        tiny.tokenizer().save_pretrained(place)
    for seed, place in enumerate(["open/adapter/main", "private/adapter/main", "private/adapter/v3"]):
        save_adapter(root / place, "open/model", seed)
    tiny.tokenizer(template=tiny.CHATML + "{# its own #}").save_pretrained(root / "private/adapter/v3")
    for owner in ("open", "gated", "private"):
        (folder := root / owner / "pairs/main").mkdir(parents=True)
        (folder / "train.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in runs.PAIRS))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command while the Hub is in a given state. The state `offline` is HF_HUB_OFFLINE with a closed port."""
    folder = tmp_path_factory.mktemp("hub")
    publish(folder / "served")
    hub = Hub(folder / "served")
    inherited = {name: v for name, v in os.environ.items() if "proxy" not in name.lower() and name[:3] != "HF_"}
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "home"), "TRUNKLINE_CACHE": str(folder / "cache")}
    own |= {"HF_HUB_ETAG_TIMEOUT": "2", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    own |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "tests.faults.download_hub"], env=inherited | own, **pipes) as process:

        def command(state, *argv):
            with hub.being(state):
                print(json.dumps([os.getcwd(), argv, state == "offline"]), file=process.stdin, flush=True)
                return Outcome(*json.loads(process.stdout.readline()))

        command.served = folder / "served"
        try:
            yield command
        finally:
            process.kill()
            hub.close()


@pytest.fixture
def local(model_folder):
    """For each place that takes a name, a command line with that name there and local files elsewhere."""
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in runs.PAIRS))

    def line(place, name):
        usual = ["--model", str(model_folder), "--dataset", "pairs.jsonl", *SMALL]
        if place == "adapter's base":
            save_adapter("adapter", name)
        return {
            "model": ["dpo", *usual, "--model", name],
            "adapter's base": ["dpo", *usual, "--model", "adapter"],
            "ref_model": ["dpo", *usual, "--ref_model", name],
            "reward model": ["grpo", *usual, *SAMPLED, "--reward_funcs", name],
            "chat_template_path": ["sft", *usual, "--chat_template_path", name],
            "data set": ["dpo", *usual[:2], *SMALL, "--dataset", name.replace("model", "pairs")],
        }[place]

    return line


# Between them, every place that takes a name. The adapter is saved, which is when PEFT would ask the Hub again.
EVERYTHING = [
    ["dpo", "--model", "open/adapter", "--ref_model", "open/model", "--dataset", "open/pairs", *SMALL],
    ["grpo", "--model", "open/model", "--reward_funcs", "open/judge", "--dataset", "open/pairs", *SMALL, *SAMPLED],
]


@pytest.fixture(scope="module")
def online(run, tmp_path_factory):
    """Fills the cache, and gives the weights that each command trained."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("online"))
        return [trained(run("up", *argv, "--overwrite_output_dir")) for argv in EVERYTHING]


def trained(outcome):
    assert outcome.code == 0, outcome
    [file] = Path("out").glob("*model.safetensors")
    return load_file(file)


@pytest.mark.parametrize(("state", "which"), [("closed", 0), ("silent", 0), ("offline", 0), ("failing", 1)])
def test_what_is_cached_trains_the_same_after_one_try_at_most(run, online, state, which):
    outcome = run(state, *EVERYTHING[which])
    torch.testing.assert_close(trained(outcome), online[which], atol=0, rtol=0)
    assert outcome.connections == (state != "offline")
    assert outcome.shown.count("Using the cached copy of open/model.") == (state != "offline")
    assert "Warning" not in outcome.shown


PLACES = {
    "model": "Cannot load model '",
    "adapter's base": "Cannot load the base model of the adapter 'adapter', which is '",
    "ref_model": "Cannot load ref_model '",
    "reward model": "Cannot load the reward model '",
    "chat_template_path": "Cannot load chat_template_path '",
    "data set": "Cannot load the data set '",
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("state", "name", "words"),
    [
        ("up", "open/modle", ["nothing of that name, or it is private", "Check the spelling"]),
        ("up", "private/model", ["nothing of that name, or it is private", "hf auth login"]),
        ("up", "gated/model", ["It is gated", "Ask for access at http://127.0.0.1:", "HF_TOKEN"]),
        ("closed", "open/unread", ["cannot be reached (ConnectError", "The cache lacks it too"]),
        ("offline", "open/unread", ["HF_HUB_OFFLINE is set, and the cache lacks it"]),
    ],
)
def test_what_cannot_be_had_is_named_with_its_cause(run, local, place, state, name, words):
    outcome = run(state, *local(place, name))
    assert outcome.code == 2 and all(part in outcome.shown for part in [PLACES[place], *words]), outcome
    assert "cached copy" not in outcome.shown and outcome.connections <= 2


@pytest.mark.parametrize(("state", "why"), [("silent", "ReadTimeout"), ("failing", "HTTP 503")])
def test_a_hub_that_does_not_answer_is_tried_once(run, local, state, why):
    outcome = run(state, *local("model", "open/unread"))
    assert (outcome.code, outcome.connections) == (2, 1) and f"cannot be reached ({why}" in outcome.shown


def test_a_mixture_asks_the_hub_as_a_single_data_set_does(run, online, model_folder):
    def mixed(path):
        Path("mix.yaml").write_text(f"datasets: [{{path: {path}}}]")
        return run("closed", "dpo", "--model", str(model_folder), "--config", "mix.yaml", *SMALL)

    missing, cached = mixed("open/unread"), mixed("open/pairs")
    assert (missing.code, missing.connections) == (2, 1) and "The cache lacks it too" in missing.shown
    assert (cached.code, cached.connections) == (0, 1) and "Using the cached copy of open/pairs." in cached.shown


def test_a_wrong_revision(run, local):
    outcome = run("up", *local("model", "open/model"), "--model_revision", "v9")
    assert outcome.code == 2 and "It has no revision 'v9'. Use one of its branches" in outcome.shown


def test_a_model_whose_weights_were_never_fetched(run, local):
    """`check` reads the config and the tokenizer alone."""
    (run.served / "open/half").symlink_to(run.served / "open/unread")
    assert run("up", "check", *local("model", "open/half")).code == 0
    outcome = run("closed", *local("model", "open/half"))
    assert outcome.code == 2 and "The cache lacks it too" in outcome.shown


def test_a_hub_adapter_takes_the_token_and_revision_and_brings_its_tokenizer(run, local):
    options = ["--model_init_kwargs", json.dumps({"token": TOKEN}), "--model_revision", "v3", "--learning_rate", "0"]
    outcome = run("up", *local("model", "private/adapter"), *options)
    stored = load_file(run.served / "private/adapter/v3/adapter_model.safetensors")
    torch.testing.assert_close(trained(outcome), stored, atol=0, rtol=0)
    assert "its own" in Path("out/chat_template.jinja").read_text() and TOKEN not in outcome.shown


def test_a_new_adapter_remembers_the_revision_of_its_base(run, local):
    trained(run("up", *local("model", "open/model"), "--use_peft", "--model_revision", "v2"))
    assert run("closed", "merge", "out", "plain").code == 0
    merged, base = (load_file(place / "model.safetensors") for place in (Path("plain"), run.served / "open/model/v2"))
    assert torch.equal(merged["lm_head.weight"], base["lm_head.weight"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./runs/frist", "no such folder, and that is not a valid Hub name. Did you mean './runs/first'"),
        ("runs/frist", "Did you mean 'runs/first'"),
        ("runs/first/checkpoint-6", "Did you mean 'runs/first/checkpoint-5'"),
        ("runs/first", "holds no config.json. Did you mean 'runs/first/checkpoint-5'"),
        ("runs/first/checkpoint-5/config.json", "That is a file. Give the folder"),
        ("runs/first/checkpoint-5", "holds no tokenizer"),
    ],
)
def test_a_mistyped_path(name, message):
    tiny.model().config.save_pretrained("runs/first/checkpoint-5")
    with pytest.raises(TrunklineError, match=message):
        ModelSource(name).tokenizer()


def test_heads_come_with_a_hub_name(run):
    Path("rows.jsonl").write_text('{"prompt": "Rain is"}\n{"prompt": "Why?"}\n')
    for method in ("ILQL", "PPO"):
        trips.trained(method, trips.publish("llama"), output_dir=method).save_model(run.served / f"open/{method}/main")
    sample = ["sample", "--dataset", "rows.jsonl", "--max_completion_length", "12", "--output"]
    by_name, by_folder = run("up", *sample, "a", "--model", "open/ILQL"), run("up", *sample, "b", "--model", "ILQL")
    assert "guided by the ILQL heads in open/ILQL" in by_name.shown and by_folder.code == 0
    assert Path("a").read_text() == Path("b").read_text()
    ppo = [
        "ppo",
        "--model",
        "open/PPO",
        "--dataset",
        "rows.jsonl",
        "--reward_funcs",
        "open/judge",
        *SMALL,
        *SAMPLED[:2],
    ]
    assert "from those saved in open/PPO" in run("up", *ppo).shown
