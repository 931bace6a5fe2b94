"""The modules from which trlX programs import the SFT and RFT configs."""

__all__ = ["accelerate_rft_trainer", "accelerate_sft_trainer"]
