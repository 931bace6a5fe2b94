"""Accelerate's own launcher code turns each YAML file into the variables that are read."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from accelerate.commands import launch as command
from accelerate.utils import launch

from trunkline import SFTConfig
from trunkline.config.strategies.plan import StrategyPlan
from trunkline.errors import TrunklineError


@pytest.fixture
def launched(monkeypatch):
    """Gives this process the environment that the first process of `accelerate launch` gets."""
    monkeypatch.setattr(launch, "is_port_in_use", lambda port: False)
    monkeypatch.setattr(command, "default_config_file", "none.yaml")
    rank = {"RANK": "0", "WORLD_SIZE": "2"}  # from torchrun, which the first two hand over to
    for name, environment in {
        "multi_gpu_launcher": lambda args: launch.prepare_multi_gpu_env(args) | rank,
        "deepspeed_launcher": lambda args: launch.prepare_deepspeed_cmd_env(args)[1] | rank,
        "simple_launcher": lambda args: launch.prepare_simple_launcher_cmd_env(args)[1],
    }.items():
        monkeypatch.setattr(command, name, lambda args, environment=environment: os.environ.update(environment(args)))

    def run(*flags, **config):
        if config:
            base = {"compute_environment": "LOCAL_MACHINE", "num_processes": 2, "num_machines": 1}
            Path("accelerate.yaml").write_text(yaml.safe_dump(base | config))
            flags = ("--config_file", "accelerate.yaml", *flags)
        command.launch_command(command.launch_command_parser().parse_args([*flags, "script.py"]))

    with patch.dict(os.environ):
        yield run


def fsdp(**keys):
    return {"distributed_type": "FSDP", "fsdp_config": {f"fsdp_{key}": value for key, value in keys.items()}}


def deepspeed(**keys):
    return {"distributed_type": "DEEPSPEED", "deepspeed_config": keys}


@pytest.mark.parametrize(
    ("file", "name"),
    [
        *(("single_gpu", "one process"), ("multi_gpu", "DDP"), ("fsdp1", "FSDP2"), ("fsdp2", "FSDP2")),
        *(("zero1", "ZeRO-1"), ("zero2", "ZeRO-2"), ("zero3", "ZeRO-3")),
    ],
)
def test_the_files_that_trl_publishes(launched, file, name):
    if (trl := find_spec("trl")) is None:
        pytest.skip("trl is not installed")
    launched("--config_file", str(Path(trl.origin).parent / "accelerate_configs" / f"{file}.yaml"))
    config = SFTConfig(gradient_accumulation_steps=4)
    assert config.bf16 and config.gradient_accumulation_steps == 4
    assert config.strategy_plan().name == name


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"version": 2, "reshard_after_forward": False, "offload_params": True}, StrategyPlan("fsdp", False, True)),
        ({"sharding_strategy": "SHARD_GRAD_OP"}, StrategyPlan("fsdp", False)),
        ({"sharding_strategy": 1, "transformer_layer_cls_to_wrap": "A,B"}, StrategyPlan("fsdp", blocks=("A", "B"))),
        ({"reshard_after_forward": "NO_SHARD"}, StrategyPlan("ddp")),
    ],
)
def test_fsdp(launched, keys, expected):
    launched(**fsdp(activation_checkpointing=True, **keys))
    config = SFTConfig()
    assert config.strategy_plan() == expected == SFTConfig(fsdp=True).strategy_plan()
    assert config.gradient_checkpointing and config.bf16 is None


def test_deepspeed_keys(launched):
    launched(
        **deepspeed(zero_stage=3, offload_param_device="cpu", gradient_accumulation_steps=4, gradient_clipping=0.5)
    )
    config = SFTConfig()
    assert config.strategy_plan().deepspeed["zero_optimization"] == {"stage": 3, "offload_param": {"device": "cpu"}}
    assert (config.gradient_accumulation_steps, config.max_grad_norm) == (4, 0.5)


def test_deepspeed_file(launched):
    own = {"zero_optimization": {"stage": "auto", "overlap_comm": False}, "bf16": {"enabled": True}}
    Path("DS.json").write_text(json.dumps(own))
    launched("--zero_stage", "1", **deepspeed(deepspeed_config_file="DS.json"))
    config = SFTConfig()
    assert config.bf16 and config.strategy_plan().deepspeed["zero_optimization"] == {"stage": 1, "overlap_comm": False}
    assert SFTConfig(deepspeed=own).strategy_plan() == config.strategy_plan()
    with pytest.raises(TrunklineError, match=r"differs from DS\.json"):
        SFTConfig(deepspeed={"zero_optimization": {"stage": 1}})


def test_options_add_to_a_plain_launch(launched):
    launched(distributed_type="MULTI_GPU", mixed_precision="no")
    assert SFTConfig(fsdp="full_shard", bf16=True).strategy_plan().kind == "fsdp"
    assert SFTConfig(deepspeed={"zero_optimization": {"stage": 2}}).strategy_plan().stage == 2


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        (fsdp(sharding_strategy="HYBRID_SHARD"), {}, "sharded over all ranks"),
        (fsdp(version=2, ignored_modules="head"), {}, "every weight is sharded"),
        (fsdp(version=2), {"fsdp": "shard_grad_op"}, "contradicts"),
        (fsdp(version=2), {"deepspeed": {"zero_optimization": {"stage": 2}}}, "counting the Accelerate config"),
        (fsdp(version=2) | {"parallelism_config": {"parallelism_config_cp_size": 2}}, {}, "cp_size"),
        (fsdp(version=2) | {"mixed_precision": "bf16"}, {"bf16": False}, "bf16 is False"),
        (fsdp(version=2) | {"mixed_precision": "bf16"}, {"fp16": True}, "bf16"),
        (deepspeed(zero_stage=0), {}, "leave deepspeed out"),
        (deepspeed(zero_stage=3), {"deepspeed": {"zero_optimization": {"stage": 2}}}, "zero_stage is 3"),
        (deepspeed(zero_stage=3, offload_param_device="nvme"), {}, "NVMe"),
        (deepspeed(zero_stage=2, gradient_accumulation_steps=4), {"gradient_accumulation_steps": 2}, "makes it 4"),
        (deepspeed(zero_stage=2) | {"mixed_precision": "fp16"}, {}, "Use bf16"),
        ({"distributed_type": "MULTI_GPU", "dynamo_config": {"dynamo_backend": "INDUCTOR"}}, {}, "dynamo_backend"),
        ({"distributed_type": "MEGATRON_LM", "megatron_lm_config": {"megatron_lm_tp_degree": 2}}, {}, "MEGATRON_LM"),
        ({"distributed_type": "MULTI_CPU", "use_cpu": True}, {}, "started one"),
    ],
)
def test_refusals(launched, file, options, message):
    launched(**file)
    with pytest.raises(TrunklineError, match=message):
        SFTConfig(**options).strategy_plan()


def test_several_processes_on_a_cpu(launched):
    launched("--cpu", "--num_processes", "1")
    config = SFTConfig()
    assert config.use_cpu and config.strategy_plan().kind == "single"
    launched("--cpu", "--num_processes", "2")
    with pytest.raises(TrunklineError, match=r"started one.*torchrun"):
        config.strategy_plan()


def test_a_real_launch_that_finds_one_device():
    Path("script.py").write_text("from trunkline.config.sft import SFTConfig; SFTConfig().strategy_plan()")
    line = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2", "script.py"]
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(Path.cwd())}
    result = subprocess.run(line, env=os.environ | hidden, capture_output=True, text=True, timeout=120)
    assert result.returncode and "asked for several processes and started one" in result.stderr
