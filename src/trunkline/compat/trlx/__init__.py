"""trlX's interface on trunkline's trainers: `from trunkline.compat import trlx`. It only translates."""

from trunkline.compat.trlx.data.configs import (
    ModelConfig,
    OptimizerConfig,
    SchedulerConfig,
    TokenizerConfig,
    TrainConfig,
    TRLConfig,
)
from trunkline.compat.trlx.data.default_configs import (
    default_ilql_config,
    default_ppo_config,
    default_rft_config,
    default_sft_config,
)
from trunkline.compat.trlx.data.method_configs import ILQLConfig, PPOConfig, RFTConfig, SFTConfig
from trunkline.compat.trlx.entry import train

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
    "train",
]
