"""Turns the options for distributed training, and the configs of Accelerate and DeepSpeed, into one `StrategyPlan`."""
