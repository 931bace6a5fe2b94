import dataclasses

import pytest
import trl

from trunkline import GRPOConfig, TrunklineError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rte": 1}, "no option 'learning_rte'. Did you mean 'learning_rate'"),
        ({"num_generations": 1}, "num_generations=1"),
        ({"temperature": 0, "top_p": 2}, "(?s)temperature=0.*top_p=2"),
        ({"learning_rate": float("nan")}, "learning_rate=nan"),
        ({"loss_type": "dpo"}, "loss_type='dpo'.*'dapo'"),
        ({"bf16": True, "fp16": True}, "bf16 and fp16"),
        ({"steps_per_generation": 2, "generation_batch_size": 16}, "steps_per_generation and generation_batch_size"),
        ({"generation_kwargs": {"num_beams": 4}}, "num_beams"),
        ({"generation_kwargs": {"top_p": 7}}, "generation_kwargs.*top_p=7"),
        ({"torch_compile": True}, "torch_compile=True is not supported"),
        ({"save_steps": 2.5}, "save_steps"),
    ],
)
def test_a_fault_names_its_fields(options, message):
    with pytest.raises(TrunklineError, match=message):
        GRPOConfig(**options)


def test_defaults_are_trls_but_for_the_documented_ones():
    theirs = {field.name: field.default for field in dataclasses.fields(trl.GRPOConfig)}
    differing = {f.name for f in dataclasses.fields(GRPOConfig) if theirs.get(f.name, f.default) != f.default}
    filled_in_later = {"output_dir", "report_to", "scale_rewards"}  # to the same effect
    assert differing == filled_in_later | {"gradient_checkpointing", "disable_dropout"}


@pytest.mark.parametrize(
    ("options", "prompts", "updates", "rounded"),
    [
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 16}, 8, 1, False),
        ({"per_device_train_batch_size": 8, "gradient_accumulation_steps": 8, "steps_per_generation": 16}, 8, 2, False),
        ({"per_device_train_batch_size": 1}, 1, 1, True),
        ({"per_device_train_batch_size": 16, "num_generations": 3}, 6, 1, True),
        ({"prompts_per_step": 3, "generation_batch_size": 72}, 3, 3, False),
    ],
)
def test_any_group_size_goes_with_any_batch_size(options, prompts, updates, rounded):
    shape, notes = GRPOConfig(**options).rollout_shape()
    assert (shape.prompts, shape.updates, bool(notes)) == (prompts, updates, rounded)


def test_a_users_subclass_keeps_the_checks():
    @dataclasses.dataclass
    class Mine(GRPOConfig):
        task: str = "maths"

    assert dataclasses.replace(Mine(task="code", dataloader_pin_memory=False), beta=0.1).task == "code"
    with pytest.raises(TrunklineError, match="beta"):
        Mine(beta=-1)


def test_secrets_are_not_written_out():
    assert "hf_abc" not in GRPOConfig(model_init_kwargs={"token": "hf_abc"}, hub_token="hf_abc").to_json_string()
