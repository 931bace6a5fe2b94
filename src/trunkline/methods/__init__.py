"""The training methods, one to a file. Subclass `SFT` or `GRPO` to change a loss and keep the trainer around it."""

from trunkline.methods.grpo import GRPO
from trunkline.methods.method import Update
from trunkline.methods.sft import SFT

__all__ = ["GRPO", "SFT", "Update"]
