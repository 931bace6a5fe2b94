"""A repository whose code writes a marker when it is imported, through every way in."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from tests import naive, runs, tiny
from trunkline import TrunklineError
from trunkline.cli.main import main
from trunkline.compat import trlx
from trunkline.compat.trlx.data.default_configs import default_sft_config

CODE = """
import pathlib

import transformers

pathlib.Path({marker!r}).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig


class OwnForSequenceClassification(transformers.LlamaForSequenceClassification):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(transformers.LlamaConfig(**config.to_dict()))


class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    pass
"""
MODELS = {f"AutoModelFor{task}": f"own.OwnFor{task}" for task in ("CausalLM", "SequenceClassification")}
DATA = "--dataset pairs.jsonl --use_cpu"
TRAIN = f"{DATA} --max_steps 1 --per_device_train_batch_size 2 --output_dir out"
SAMPLE = "--max_completion_length 2 --num_generations 2"
WAYS = {
    "policy": f"dpo --model own {TRAIN}",
    "adapter's base": f"dpo --model adapter {TRAIN}",
    "ref_model": f"dpo --model plain --ref_model own {TRAIN}",
    "reward model": f"grpo --model plain --reward_funcs scorer {TRAIN} {SAMPLE}",
    "value_model": f"ppo --model plain --value_model own --reward_funcs format {TRAIN} --max_completion_length 2",
    "chat_template_path": f"check sft --model plain --chat_template_path own {TRAIN}",
    "merge": "merge adapter merged",
    "eval": f"eval --model own --reward_funcs format {DATA} {SAMPLE}",
    "eval's baseline": f"eval --model plain --baseline own --reward_funcs format {DATA} {SAMPLE}",
    "sample": f"sample --model own {DATA} {SAMPLE}",
    "check": f"check dpo --model own {TRAIN}",
    "rlhf": f"rlhf --rlhf_type grpo --model own --reward_funcs format {TRAIN} {SAMPLE}",
}


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def with_own_code(folder, marker, *, config=True):
    """Without `config`, the config is of a kind that transformers knows and has no language model for."""
    (folder / "own.py").write_text(CODE.format(marker=str(marker)))
    own = {"model_type": "own", "auto_map": MODELS | {"AutoConfig": "own.OwnConfig"}}
    edit(folder / "config.json", **own if config else {"model_type": "vit", "auto_map": MODELS})
    with_own_tokenizer(folder, marker)


def with_own_tokenizer(folder, marker):
    (folder / "own.py").write_text(CODE.format(marker=str(marker)))
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    edit(folder / "tokenizer_config.json", **own)


@pytest.fixture
def marker(tmp_path, model_folder, monkeypatch):
    """Lays out the folders that WAYS name. A question on the terminal would be answered with yes."""
    monkeypatch.setattr("builtins.input", lambda *_: (marker.touch(), "y")[1])
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    marker = tmp_path / "ran"
    for name in ("plain", "own", "scorer"):
        shutil.copytree(model_folder, name)
    transformers.LlamaForSequenceClassification(tiny.model(num_labels=1).config).save_pretrained("scorer")
    adapter = get_peft_model(tiny.model(), LoraConfig())
    adapter.active_peft_config.base_model_name_or_path = "own"
    adapter.save_pretrained("adapter", save_embedding_layers=False)
    for name in ("own", "scorer"):
        with_own_code(Path(name), marker)
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in runs.PAIRS[:2]))
    yield marker
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
    auto = transformers.models.auto.modeling_auto
    for mapping in (auto.MODEL_FOR_CAUSAL_LM_MAPPING, auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING):
        for config in [config for config in mapping._extra_content if config.__name__ == "OwnConfig"]:
            del mapping._extra_content[config]


@pytest.mark.parametrize("way", WAYS)
def test_a_repositorys_code_runs_only_with_the_option(way, marker, capsys):
    argv = WAYS[way].split()
    assert main(argv) == 2 and not marker.exists()
    assert "needs custom code. Read that code, and if you trust it, set trust_remote_code" in capsys.readouterr().err
    assert main([*argv, "--trust_remote_code"]) == 0, capsys.readouterr().err
    assert marker.exists()


def test_model_code_behind_a_known_config(marker):
    with_own_code(Path("plain"), marker, config=False)
    with pytest.raises(TrunklineError, match="set trust_remote_code"):
        runs.preference("DPO", model="plain", arguments={"processing_class": tiny.tokenizer()})
    assert not marker.exists()


def test_a_tokenizers_code_is_refused_or_where_transformers_does_without_it_announced(marker, said):
    with_own_tokenizer(Path("plain"), marker)
    with pytest.raises(TrunklineError, match="set trust_remote_code"):
        runs.preference("DPO", model="plain")
    tiny.model("qwen3").save_pretrained("plain")
    trainer = runs.preference("DPO", model="plain")
    assert "tokenizer class of its own, which runs only with trust_remote_code" in said() and not marker.exists()
    trainer.save_model("saved")
    assert "auto_map" not in Path("saved/tokenizer_config.json").read_text()


@pytest.mark.parametrize("value", [None, "false", 1])
def test_only_true_is_consent(marker, value):
    with pytest.raises(TrunklineError, match="trust_remote_code"):
        runs.preference("DPO", model="own", model_init_kwargs={"trust_remote_code": value})
    assert not marker.exists()


@pytest.mark.parametrize("section", ["model", "tokenizer"])
def test_trlx(marker, section):
    def train(**extra):
        paths = {"model": {"model_path": "plain"}, "tokenizer": {"tokenizer_path": "plain"}}
        paths[section] = {f"{section}_path": "own", f"{section}_extra_configs": extra}
        short = {"total_steps": 1, "batch_size": 1, "seq_length": 16, "tracker": None}
        config = default_sft_config().evolve(**paths, train=short, method={"gen_kwargs": {"max_new_tokens": 2}})
        trlx.train(samples=["Rain is wet."], config=config)

    with pytest.raises(TrunklineError, match="set trust_remote_code"):
        train()
    assert not marker.exists()
    train(trust_remote_code=True)
    assert marker.exists()


def test_with_the_option_it_trains_saves_and_resumes_and_a_checkpoint_gives_no_consent(marker):
    saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    unbroken = runs.preference("DPO", model="own", trust_remote_code=True, **saving)
    unbroken.train()
    assert (type(unbroken.model).__name__, type(unbroken.processing_class).__name__) == (
        "OwnForCausalLM",
        "OwnTokenizer",
    )
    resumed = runs.preference("DPO", model="own", trust_remote_code=True, output_dir="again", **saving)
    resumed.train("out/checkpoint-1")
    assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))
    resumed.save_model("saved")
    shutil.rmtree("own")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("saved", trust_remote_code=True)
    assert torch.equal(naive.weights(reloaded), naive.weights(unbroken.model))

    with_own_code(Path("out/checkpoint-1"), other := marker.with_name("other"))
    with pytest.raises(TrunklineError, match="set trust_remote_code"):
        runs.preference("DPO", model="out/checkpoint-1", resume_from_checkpoint="out/checkpoint-1", output_dir="third")
    assert not other.exists()


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(
    ("folder", "safe", "pickled"), [("plain", "model", "pytorch_model"), ("adapter", "adapter_model", "adapter_model")]
)
def test_pickled_weights_give_their_tensors_and_run_nothing(marker, folder, safe, pickled):
    edit("adapter/adapter_config.json", base_model_name_or_path="plain")
    tensors = {name: tensor.clone() for name, tensor in load_file(f"{folder}/{safe}.safetensors").items()}
    expected = naive.weights(runs.preference("DPO", model=folder).model)
    Path(f"{folder}/{safe}.safetensors").unlink()
    torch.save(tensors, f"{folder}/{pickled}.bin")
    assert torch.equal(naive.weights(runs.preference("DPO", model=folder).model), expected)
    torch.save(tensors | {"extra": Touches(marker)}, f"{folder}/{pickled}.bin")
    with pytest.raises(TrunklineError, match="a pickle that holds more than tensors"):
        runs.preference("DPO", model=folder)
    with pytest.raises(TrunklineError, match="weights_only=False .* needs trust_remote_code"):
        runs.preference("DPO", model=folder, model_init_kwargs={"weights_only": False})
    assert not marker.exists()
