"""The strategies that turn micro-batch gradients into a weight update: one process, DDP, FSDP2 or DeepSpeed ZeRO."""

import os

from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from trunkline import distributed
from trunkline.config.training import TrainingConfig
from trunkline.engine.strategies.ddp import DDP
from trunkline.engine.strategies.fsdp import FSDP
from trunkline.engine.strategies.single import Strategy
from trunkline.engine.strategies.zero import ZeRO


def start_strategy(args: TrainingConfig) -> Strategy:
    plan = args.strategy_plan()
    strategy = {"single": Strategy, "ddp": DDP, "fsdp": FSDP, "deepspeed": ZeRO}[plan.kind](plan, args)
    if plan.kind != "single":
        distributed.start(args.device, args.ddp_backend, args.ddp_timeout)
        # With these on, `from_pretrained` leaves the weights empty on every rank but rank 0, or shards them itself.
        os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
        unset_hf_deepspeed_config()
    distributed.barrier("a trainer's constructor")  # rank 0 may still be writing the model that this rank will read
    return strategy
