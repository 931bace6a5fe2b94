"""The strategies that turn micro-batch gradients into a weight update: one process, DDP, FSDP2 or DeepSpeed ZeRO."""
