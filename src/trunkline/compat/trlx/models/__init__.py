"""The modules from which trlX programs import the PPO and ILQL configs."""

__all__ = ["modeling_ilql", "modeling_ppo"]
