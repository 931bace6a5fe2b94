"""The options for several ranks, and the files of Accelerate and DeepSpeed, as one `StrategyPlan`."""
