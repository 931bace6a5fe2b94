"""trlX's configs, and what is refused before any weights load."""

import importlib
from pathlib import Path

import pytest
import yaml

from tests import tiny
from trunkline.compat import trlx
from trunkline.compat.trlx.generation import sweep
from trunkline.compat.trlx.options import native_options

YAML = """
train: {seq_length: 48, epochs: 2, total_steps: 9, batch_size: 4, checkpoint_interval: 5, eval_interval: 3,
        pipeline: PromptPipeline, trainer: AcceleratePPOTrainer}
model: {model_path: some/model, num_layers_unfrozen: 1}
tokenizer: {tokenizer_path: some/tokenizer}
optimizer: {name: adamw, kwargs: {lr: 1e-4, betas: [0.8, 0.9]}}
scheduler: {name: cosine_annealing, kwargs: {T_max: 100}}
method: {name: ppoconfig, num_rollouts: 10, chunk_size: 6, ppo_epochs: 2, scale_reward: False,
         gen_kwargs: {max_new_tokens: 8}}
"""


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    tiny.model().config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def without_weights(folder, preset=trlx.default_ppo_config, changes=None):
    paths = {"model.model_path": folder, "tokenizer.tokenizer_path": folder, "train.seq_length": 64}
    return trlx.TRLConfig.update(preset(), paths | (changes or {}))


def lengths(samples):
    return [len(sample) for sample in samples]


def test_yaml_is_read_and_survives_a_round_trip(tmp_path):
    (tmp_path / "ppo.yml").write_text(YAML)
    config = trlx.TRLConfig.load_yaml("ppo.yml")
    assert isinstance(config.method, trlx.PPOConfig)
    assert (config.train.seed, config.train.tracker, config.tokenizer.truncation_side) == (1000, "wandb", "right")
    assert trlx.TRLConfig.from_dict(yaml.safe_load(yaml.safe_dump(config.to_dict()))) == config


@pytest.mark.parametrize(("prompts", "rollouts", "steps"), [(100, 18, 24), (5, 12, 16), (1, 12, 16)])
def test_a_rollout_is_whole_chunks_and_whole_batches(prompts, rollouts, steps):
    changes = {"method.chunk_size": 8, "train.batch_size": 3, "train.total_steps": 100}
    options = native_options(trlx.TRLConfig.update(yaml.safe_load(YAML), changes), "PPO", prompts, [])
    assert (options["num_rollouts"], options["max_steps"]) == (rollouts, steps)


def test_what_a_config_leaves_out_has_the_defaults_of_torch_and_trlx():
    options = native_options(trlx.TRLConfig.from_dict(yaml.safe_load(YAML)), "PPO", 100, ["\n"])
    assert (options["weight_decay"], options["max_grad_norm"], options["scale_reward"]) == (0.01, None, None)
    assert options["generation_kwargs"] == {"do_sample": True, "top_k": 50, "max_new_tokens": 8, "stop_strings": ["\n"]}


@pytest.mark.parametrize(("ref_mean", "used"), [(None, None), (0.0, 3.0)])
def test_ref_std_counts_only_beside_a_ref_mean(ref_mean, used):
    config = trlx.default_ppo_config().evolve(method={"scale_reward": "ref", "ref_mean": ref_mean, "ref_std": 3.0})
    assert native_options(config, "PPO", 1, [])["ref_std"] == used


def test_evolve_and_update_merge_and_leave_the_original_alone():
    base = trlx.default_ilql_config()
    evolved = base.evolve(method={"gen_kwargs": {"beta": 4}}, model={"peft_config": {"r": 2}})
    updated = trlx.TRLConfig.update(base.to_dict(), {"method.gen_kwargs.beta": 4, "model": {"peft_config": {"r": 2}}})
    assert evolved == updated
    assert evolved.method.gen_kwargs == {"max_new_tokens": 56, "top_k": 20, "beta": 4, "temperature": 1.0}
    evolved.optimizer.kwargs["lr"] = 1
    assert base == trlx.default_ilql_config()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train.batchsize": 2}, "TrainConfig has no field 'batchsize'. Did you mean 'batch_size'"),
        ({"trian.seed": 2}, "not a section.*Did you mean 'train'"),
        ({"model.delta_kwargs": {}}, "Use peft_config"),
        ({"method.name": "DPOConfig"}, "method.name='DPOConfig'"),
    ],
)
def test_an_unknown_name_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        trlx.TRLConfig.update(trlx.default_ppo_config(), change)


def test_a_misspelt_assignment_is_refused(weightless):
    config = without_weights(weightless)
    config.train.total_step = 3
    with pytest.raises(ValueError, match="Did you mean 'total_steps'"):
        trlx.train(reward_fn=lengths, config=config)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("data.configs", "TRLConfig"),
        ("data.default_configs", "TrainConfig"),
        ("data.default_configs", "default_sft_config"),
        ("models.modeling_ppo", "PPOConfig"),
        ("models.modeling_ilql", "ILQLConfig"),
        ("trainer.accelerate_sft_trainer", "SFTConfig"),
        ("trainer.accelerate_rft_trainer", "RFTConfig"),
    ],
)
def test_names_are_where_trlx_keeps_them(module, name):
    assert getattr(importlib.import_module(f"trunkline.compat.trlx.{module}"), name) is getattr(trlx, name)


def test_only_the_first_list_is_swept():
    assert sweep({"suppress_tokens": [4, 5], "beta": [1, 2], "top_k": [3, 4]}) == {
        "@beta=1": {"suppress_tokens": [4, 5], "beta": 1, "top_k": 3},
        "@beta=2": {"suppress_tokens": [4, 5], "beta": 2, "top_k": 3},
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.seq_length": 40}, "seq_length=40 with max_new_tokens=40"),
        ({"method.gen_kwargs.max_new_tokens": None}, "needs a max_new_tokens"),
        ({"method.gen_kwargs.do_sample": False}, "method.gen_kwargs ask for greedy"),
        ({"method.gen_kwargs.penalty_alpha": 0.5}, r"method.gen_kwargs\['penalty_alpha'\]"),
        ({"method.gen_experience_kwargs": {"num_beams": 4}}, r"gen_experience_kwargs\['num_beams'\]"),
        ({"method.num_value_layers_unfrozen": 1}, "num_value_layers_unfrozen"),
        ({"method.chunk_size": 0}, "method.chunk_size"),
        ({"method.lam": 2}, "lam=2"),
        ({"train.trainer": "NeMoPPOTrainer"}, "NeMoPPOTrainer"),
        ({"train.trainer": "AccelerateILQLTrainer"}, "needs ILQLConfig"),
        ({"train.pipeline": "Mine"}, "train.pipeline"),
        ({"train.eval_interval": 0}, "train.eval_interval"),
        ({"train.rollout_logging_dir": "rollouts"}, "rollout_logging_dir"),
        ({"train.tracker": "comet"}, "train.tracker"),
        ({"train.resume_from_checkpoint": "nowhere"}, "no folder nowhere"),
        ({"train.trainer_kwargs.logit_mask": [[True]]}, "logit_mask"),
        ({"train.trainer_kwargs.megatron_cfg": "x"}, "megatron_cfg"),
        ({"train.trainer_kwargs.seed": 3}, "trainer_kwargs cannot set seed"),
        ({"model.model_arch_type": "seq2seq"}, "model_arch_type"),
        ({"model.peft_config": {"peft_type": "LORA", "rank": 2}}, "LoraConfig has no rank"),
        ({"model.peft_config": {"peft_type": "PROMPT_TUNING"}}, "prompt and prefix tuning"),
        ({"tokenizer.truncation_side": "middle"}, "truncation_side"),
        ({"tokenizer.tokenizer_path": "./nowhere"}, "tokenizer_path"),
        ({"optimizer.name": "lion"}, "optimizer.name"),
        ({"optimizer.name": "adam"}, "weight_decay"),
        ({"optimizer.kwargs.momentum": 0.9}, "momentum"),
        ({"scheduler.kwargs.warmup_steps": 3}, "warmup_steps"),
        ({}, "Cannot load model"),  # a sound config gets as far as the weights
    ],
)
def test_a_field_that_is_not_supported_is_named_before_weights_load(weightless, changes, message):
    with pytest.raises(ValueError, match=message):
        trlx.train(reward_fn=lengths, prompts=["a"], config=without_weights(weightless, changes=changes))


@pytest.mark.parametrize(
    ("preset", "arguments", "message"),
    [
        ("ppo", {}, "needs reward_fn"),
        ("ppo", {"reward_fn": lengths, "samples": ["a"]}, "does not use samples"),
        ("ppo", {"reward_fn": lengths, "prompts": ["a", {"text": "b"}]}, r"prompts\[1\]"),
        ("ppo", {"reward_fn": lengths, "prompts": "a"}, "prompts must be a list"),
        ("ppo", {"reward_fn": lengths, "stop_sequences": "\n"}, "stop_sequences must be a list"),
        (
            "ppo",
            {"reward_fn": lambda gold: gold, "prompts": [{"prompt": "a", "gold": 1}], "eval_prompts": ["b"]},
            "gold",
        ),
        ("sft", {"samples": ["a"], "rewards": [1]}, "does not use rewards"),
        ("sft", {"samples": ["a", ["b", "c", "d"]]}, r"samples\[1\].*even number"),
        ("sft", {"samples": ["a"], "metric_fn": lambda tokenizer: {}}, "metric_fn cannot be called"),
        ("ilql", {"samples": ["a", "b"], "rewards": [1]}, "2 samples and 1 reward\\."),
        ("ilql", {"dataset": (["a", "b"], [1, float("nan")])}, r"rewards\[1\]"),
    ],
)
def test_arguments_that_do_not_fit_are_named_before_weights_load(weightless, preset, arguments, message):
    with pytest.raises(ValueError, match=message):
        trlx.train(config=without_weights(weightless, getattr(trlx, f"default_{preset}_config")), **arguments)


def test_yaml_keeps_text_as_written():
    text = YAML.replace("train: {", "train: {run_name: 1.10, checkpoint_dir: 2025-01-30, tags: [007, no], ")
    Path("ppo.yml").write_text(text)
    train = trlx.TRLConfig.load_yaml("ppo.yml").train
    assert (train.run_name, train.checkpoint_dir, train.tags) == ("1.10", "2025-01-30", ["007", "no"])
