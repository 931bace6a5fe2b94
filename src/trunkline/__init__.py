"""Post-training for Hugging Face language models, on prefix trees.

Names are imported on first use, so that configs and `--help` do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "GRPOConfig": "config.grpo",
    "GRPOTrainer": "trainers.grpo",
    "RewardError": "errors",
    "TrunklineError": "errors",
}
__all__ = ["GRPOConfig", "GRPOTrainer", "RewardError", "TrunklineError"]

if TYPE_CHECKING:
    from trunkline.config.grpo import GRPOConfig
    from trunkline.errors import RewardError, TrunklineError
    from trunkline.trainers.grpo import GRPOTrainer


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trunkline' has no attribute {name!r}")
    return getattr(import_module(f"trunkline.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
