"""trlX's presets. Programs import the config classes from here too."""

from typing import Any

from trunkline.compat.trlx.data.configs import (
    ModelConfig,
    OptimizerConfig,
    SchedulerConfig,
    TokenizerConfig,
    TrainConfig,
    TRLConfig,
)
from trunkline.compat.trlx.data.method_configs import METHODS, ILQLConfig, PPOConfig, RFTConfig, SFTConfig

__all__ = [
    "ILQLConfig",
    "ModelConfig",
    "OptimizerConfig",
    "PPOConfig",
    "RFTConfig",
    "SFTConfig",
    "SchedulerConfig",
    "TRLConfig",
    "TokenizerConfig",
    "TrainConfig",
    "default_ilql_config",
    "default_ppo_config",
    "default_rft_config",
    "default_sft_config",
]


def default_ppo_config() -> TRLConfig:
    config = _preset("PPO", 3e-5, batch_size=32, total_steps=10000)
    config.model = ModelConfig("lvwerra/gpt2-imdb", num_layers_unfrozen=2)
    return config


def default_ilql_config() -> TRLConfig:
    return _preset("ILQL", 5e-5, batch_size=128, seq_length=64, checkpoint_interval=1000)


def default_sft_config() -> TRLConfig:
    return _preset("SFT", 1e-4, batch_size=8)


def default_rft_config() -> TRLConfig:
    """Returns the SFT preset, changed to RFT with `RFTConfig`'s defaults. trlX itself has no preset for RFT."""
    return _preset("RFT", 1e-4, batch_size=8)


def _preset(method: str, rate: float, **train: Any) -> TRLConfig:
    shared: dict[str, Any] = {"total_steps": 1000, "seq_length": 1024, "epochs": 100, "checkpoint_interval": 10000}
    return TRLConfig(
        method=METHODS[method].from_dict({}),
        model=ModelConfig("gpt2"),
        optimizer=OptimizerConfig("adamw", {"lr": rate, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 1e-6}),
        scheduler=SchedulerConfig("cosine_annealing", {"T_max": 1e12, "eta_min": rate}),
        tokenizer=TokenizerConfig("gpt2"),
        train=TrainConfig(
            **shared | train, eval_interval=100, pipeline="PromptPipeline", trainer=f"Accelerate{method}Trainer"
        ),
    )
