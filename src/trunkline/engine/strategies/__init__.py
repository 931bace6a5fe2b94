"""What carries a gradient from the micro-batches to the weights: one process, DDP, FSDP2 or DeepSpeed's ZeRO."""
