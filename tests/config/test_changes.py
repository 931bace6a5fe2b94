"""Options that are repeated, copied, redeclared or assigned late."""

import copy
import dataclasses
import json
import logging
import os
import pickle
from pathlib import Path

import pytest
import transformers
import trl
import yaml

from docs.options import CONFIGS
from tests import runs, tiny
from trunkline import DPOConfig, GRPOConfig, RLOOConfig, SFTConfig, SFTTrainer, TrlParser, TrunklineError
from trunkline.config.options import NonNegative, option
from trunkline.config.script import DatasetMixtureConfig

ROWS = [{"text": "Rain is wet."}]


def from_yaml(text, parser=TrlParser, cls=GRPOConfig):
    Path("given.yaml").write_text(f"use_cpu: true\n{text}")
    return parser(cls).parse_args_and_config(["--config", "given.yaml"])[0]


def test_the_last_of_a_repeated_list_counts(caplog):
    caplog.set_level(logging.INFO, "trunkline")
    words = ["--use_cpu", "--loss_type", "sigmoid", "--loss_type", "ipo", "hinge"]
    [ours], [theirs] = (p.parse_args_and_config(words) for p in (TrlParser(DPOConfig), trl.TrlParser(trl.DPOConfig)))
    assert ours.loss_type == theirs.loss_type == ["ipo", "hinge"] and "--loss_type is given more" in caplog.text


def test_no_is_false_inside_a_mapping_and_a_word_outside():
    text = "chat_template_kwargs: {enable_thinking: no, more: [on, 'off']}"
    theirs = from_yaml(text, trl.TrlParser, trl.GRPOConfig)
    ours = from_yaml(f"{text}\nsave_strategy: no\nbf16: no\ncolumns: {{no: prompt}}")
    assert ours.chat_template_kwargs == theirs.chat_template_kwargs == {"enable_thinking": False, "more": [True, "off"]}
    assert (ours.save_strategy, ours.bf16, ours.columns) == ("no", False, {"no": "prompt"})


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("run_name: 2024", "run_name", "2024"),
        ("output_dir: 2025-01-30", "output_dir", "2025-01-30"),
        ("run_name: 1.10", "run_name", "1.10"),
        ("run_name: 1:30", "run_name", "1:30"),
        ("run_name: true", "run_name", "true"),
        ("hub_revision: 007", "hub_revision", "007"),
        ("resume_from_checkpoint: 1_000", "resume_from_checkpoint", "1_000"),
        ("resume_from_checkpoint: yes", "resume_from_checkpoint", True),
        ("stop_sequences: [no, 0x10, 2.50, =]", "stop_strings", ["no", "0x10", "2.50", "="]),
        ("columns: {2020.10: prompt, x: off}", "columns", {"2020.10": "prompt", "x": "off"}),
        ("model_init_kwargs: {revision: 1.10, x: 1.10}", "model_init_kwargs", {"revision": "1.10", "x": 1.1}),
        ("max_steps: 1.0e+3", "max_steps", 1000),
        ("beta: &same 0.10\nrun_name: *same", "run_name", "0.10"),
        ("<<: {run_name: 1.10}", "run_name", "1.10"),
        ("top_p: null", "top_p", 1),
        ("save_total_limit: -1", "save_total_limit", None),
        ("eval_steps: 0\neval_strategy: steps", "eval_steps", 10),
        ("logging_steps: 0\nlogging_strategy: no", "logging_steps", 0),
    ],
)
def test_values_that_trl_takes(text, name, value):
    assert getattr(from_yaml(text), name) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_completion_length: null", "^max_completion_length=None is not supported: .* give one"),
        ("max_steps: yes", "^max_steps='yes'"),
        ("logging_steps: 0", "logging_strategy='no'"),
        ("logging_steps: 0\nlogging_strategy: no\neval_strategy: steps", "needs eval_steps"),
    ],
)
def test_values_that_are_refused_with_advice(text, message):
    with pytest.raises(TrunklineError, match=message):
        from_yaml(text)


@pytest.mark.parametrize(
    ("cls", "first", "change"),
    [
        (GRPOConfig, {}, {"advantage_estimator": "rloo"}),
        (GRPOConfig, {}, {"advantage_estimator": "rloo", "scale_rewards": "group", "kl_in_reward": False}),
        (SFTConfig, {"group_by_length": True}, {"group_by_length": False}),
        (RLOOConfig, {}, {"advantage_estimator": "grpo"}),
        (SFTConfig, {"eval_fraction": 0.1}, {"eval_fraction": 0.0}),
        (SFTConfig, {"eval_fraction": 0.1}, {"eval_steps": 4}),
        (SFTConfig, {"eval_strategy": "steps"}, {"logging_steps": 3}),
        (GRPOConfig, {"eval_strategy": "steps", "save_strategy": "best"}, {"metric_for_best_model": "loss"}),
        (SFTConfig, {"eval_strategy": "steps", "save_strategy": "best"}, {"save_strategy": "no"}),
    ],
)
def test_a_changed_config_equals_a_new_one(cls, first, change):
    config, expected = cls(**first), cls(**first | change).to_json_string()
    assert dataclasses.replace(config, **change).to_json_string() == expected
    for one in (copy.deepcopy(config), pickle.loads(pickle.dumps(config)), config):
        for name, value in change.items():
            setattr(one, name, value)
        one.validate()
        assert one.to_json_string() == expected


def test_derived_values_are_read_and_stored_as_plain_ones():
    config = GRPOConfig(eval_strategy="steps", save_strategy="best")
    expected = {"scale_rewards": "group", "kl_in_reward": False, "eval_steps": 10.0, "greater_is_better": True}
    expected |= {"metric_for_best_model": "reward", "dataset_text_field": "text"}
    for values in (json.loads(config.to_json_string()), yaml.safe_load(yaml.safe_dump(dataclasses.asdict(config)))):
        assert repr({name: values[name] for name in expected}) == repr(expected)
    assert {name: getattr(config, name) for name in expected} == expected
    assert SFTConfig(save_steps=config.eval_steps).save_steps == 10
    assert not dataclasses.replace(config).names_text_field


@pytest.mark.parametrize("cls", CONFIGS)
def test_every_value_has_a_plain_type(cls):
    config = cls("o", eval_strategy="steps", save_strategy="best")
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    assert {type(value) for value in values.values()} <= {type(None), bool, int, float, str, list}
    for dumped in (values, config.to_dict(), dataclasses.asdict(config)):
        assert cls(**yaml.safe_load(yaml.safe_dump(dumped))) == config
    assert config.greater_is_better is ("reward" in config.metric_for_best_model)


def test_a_copy_of_a_copy_still_derives_and_keeps_options_without_effect():
    first = RLOOConfig("o", per_device_eval_batch_size=3)
    second = dataclasses.replace(dataclasses.replace(first, seed=1), advantage_estimator="grpo")
    assert first.kl_in_reward is True and second.kl_in_reward is False and second.eval_batch_size == 3


def test_text_stays_text_in_mixtures_variables_and_flags(monkeypatch):
    monkeypatch.setenv("MINE", "")
    Path("given.yaml").write_text("env: {MINE: 1.10}\ndatasets: [{path: x, name: 2020.10, split: no, fraction: 0.50}]")
    parser = TrlParser((DatasetMixtureConfig, SFTConfig))
    mixture, config = parser.parse_args_and_config(["--config", "given.yaml", "--run_name", "true"])
    [entry] = mixture.datasets
    assert (entry.name, entry.split, entry.fraction) == ("2020.10", "no", 0.5)
    assert (os.environ["MINE"], config.run_name) == ("1.10", "true")


@dataclasses.dataclass(kw_only=True)
class Focal(SFTConfig):
    gamma: NonNegative = option(2.0, "Declared as ours are.")
    rounds: int = 1
    task: str = None
    kind: str = dataclasses.field(default="a", metadata={"choices": ["a", "b"]})
    recipe: dict | None = None

    def __post_init__(self):
        self.recipe = Path(self.recipe["path"]) if isinstance(self.recipe, dict) else self.recipe


@pytest.mark.parametrize("fault", [{"gamma": -1}, {"gamma": float("nan")}, {"rounds": "many"}, {"kind": "c"}])
def test_the_fields_of_a_users_subclass_are_checked(fault):
    [(name, value)] = fault.items()
    setattr(late := Focal(), name, value)
    for check in (lambda: Focal(**fault), lambda: dataclasses.replace(Focal(), **fault), late.validate):
        with pytest.raises(TrunklineError, match=f"^{name}="):
            check()


def test_a_users_subclass_is_converted_and_may_be_loose_about_types():
    config = dataclasses.replace(Focal(gamma="0.5", rounds="3", task=Path("t"), recipe={"path": "p"}), seed=1)
    assert (config.gamma, config.rounds, config.task, config.recipe) == (0.5, 3, Path("t"), Path("p"))
    config = from_yaml("gamma: 1e-3\ntask: 1.10", cls=Focal)
    assert (config.gamma, config.task, Focal(task=None).task) == (0.001, "1.10", None)


def test_replace_takes_another_name():
    assert dataclasses.replace(SFTConfig(max_length=9), max_seq_length=5).max_length == 5
    with pytest.raises(TrunklineError, match="they differ"):
        SFTConfig(max_length=9, max_seq_length=5)


def test_a_subclass_keeps_a_field_with_an_older_name(caplog):
    @dataclasses.dataclass
    class Mine(SFTConfig):
        max_seq_length: int | None = None

    assert Mine(max_length=100).max_length == 100
    args = SFTTrainer(tiny.model(), Mine("out", max_seq_length=5), None, ROWS, None, tiny.tokenizer()).args
    assert (args.max_length, args.max_seq_length) == (1024, 5) and "Training uses max_length=1024" in caplog.text


def test_training_arguments_are_followed_until_training_starts():
    @dataclasses.dataclass
    class Mine(transformers.TrainingArguments):
        max_seq_length: int = 5

    given = Mine("out", use_cpu=True, max_steps=1, save_strategy="no")
    trainer = SFTTrainer(tiny.model(), given, train_dataset=ROWS, processing_class=tiny.tokenizer())
    given.max_steps = 2
    assert trainer.args.max_length == 5 and trainer.train().global_step == 2
    given.seed = 1
    with pytest.raises(TrunklineError, match=r"args\.seed changed"):
        trainer.train()


def test_attributes_that_trl_would_read_cannot_be_assigned():
    trainer = runs.grpo()
    late = {"data_collator": print, "compute_metrics": print, "compute_loss": print, "ref_model": trainer.model}
    for name, value in (late | {"reward_weights": [0.0], "beta": 0.5, "epsilon_low": 0.1}).items():
        with pytest.raises(TrunklineError, match=f"trainer.{name} is not supported"):
            setattr(trainer, name, value)
    trainer.beta, trainer.notes = trainer.args.beta, "a subclass's own"
    trainer.reward_weights[0] = 0.0
    with pytest.raises(TrunklineError, match="reward_weights changed"):
        trainer.train()


def test_what_scripts_ask_of_a_config_and_a_trainer():
    options = {"output_dir": "out", "use_cpu": True, "per_device_eval_batch_size": 3, "log_level": "debug"}
    trainer, theirs = runs.sft(ROWS, **options), transformers.TrainingArguments(**options)
    assert trainer.args.eval_batch_size == theirs.eval_batch_size
    assert trainer.args.get_process_log_level() == theirs.get_process_log_level()
    assert SFTConfig().get_process_log_level() == transformers.logging.get_verbosity()
    with trainer.args.main_process_first(desc="saving"):
        trainer.save_model("saved", True)
    assert Path("saved/config.json").exists() and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


@pytest.mark.parametrize("parser", [TrlParser, transformers.HfArgumentParser])
@pytest.mark.parametrize(("words", "expected"), [([], "epoch"), (["--eval_strategy", "no"], "no")])
def test_a_no_that_is_given_differs_from_the_default_no(parser, words, expected):
    assert SFTConfig("o").eval_strategy == SFTConfig.eval_strategy == "no"
    [config] = parser(SFTConfig).parse_args_into_dataclasses(["--eval_fraction", "0.1", *words])
    copies = (dataclasses.replace(config), pickle.loads(pickle.dumps(config)), SFTConfig(**dataclasses.asdict(config)))
    assert {one.eval_strategy for one in (config, *copies)} == {expected}


def test_a_users_own_field_may_be_none_or_an_iterator():
    assert Focal(rounds=None).rounds is None and from_yaml("rounds: null", cls=Focal).rounds is None

    @dataclasses.dataclass
    class Mine(SFTConfig):
        layers: list[int] = None

    assert list(Mine(layers=map(int, "12")).layers) == [1, 2]
