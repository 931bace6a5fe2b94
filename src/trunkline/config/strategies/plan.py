"""Which engine trains, and with what settings, once the options and the launcher have been read."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from trunkline.errors import TrunklineError

AUTO = "auto"
# Keys of zero_optimization whose "auto" waits for the model's hidden size.
BUCKETS = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")


@dataclass(frozen=True)
class EnginePlan:
    kind: Literal["single", "ddp", "fsdp", "deepspeed"]
    reshard_after_forward: bool = True
    offload: bool = False  # FSDP's; DeepSpeed's is in its config
    blocks: tuple[str, ...] = ()  # classes that FSDP shards one by one; if empty, the model's own blocks
    deepspeed: dict[str, Any] | None = None  # without precision, optimizer and schedule, which stay ours
    schedule: dict[str, Any] | None = None  # DeepSpeed's "scheduler" section

    @property
    def stage(self) -> int:
        return int(self.deepspeed["zero_optimization"]["stage"]) if self.deepspeed else 0

    @property
    def shards_weights(self) -> bool:
        return self.kind == "fsdp" or self.stage == 3

    @property
    def name(self) -> str:
        return {"single": "one process", "ddp": "DDP", "fsdp": "FSDP2", "deepspeed": f"ZeRO-{self.stage}"}[self.kind]

    def deepspeed_config(self, hidden_size: int) -> dict[str, Any]:
        """A copy for `deepspeed.initialize`, with the bucket sizes that transformers gives for "auto"."""
        assert self.deepspeed is not None
        config = copy.deepcopy(self.deepspeed)
        zero, sizes = config["zero_optimization"], (hidden_size**2, int(0.9 * hidden_size**2), 10 * hidden_size)
        zero |= {key: size for key, size in zip(BUCKETS, sizes, strict=True) if zero.get(key) == AUTO}
        return config

    def schedule_for(self, total_steps: int | None, warmup_steps: int) -> tuple[str, dict[str, Any]]:
        """The name of a class in `deepspeed.runtime.lr_schedules`, and its keywords."""
        assert self.schedule is not None
        name, params = self.schedule["type"], dict(self.schedule["params"])
        if params.get("total_num_steps") == AUTO and total_steps is None:
            raise TrunklineError(f"deepspeed: {name} needs the length of the run. Set max_steps.")
        faults = []
        for key, steps, told in (
            ("total_num_steps", total_steps, f"the run has {total_steps} steps"),
            ("warmup_num_steps", max(1, warmup_steps), f"warmup_steps comes to {warmup_steps}"),
        ):
            if params.get(key) == AUTO:
                params[key] = steps
            elif key in params and steps is not None and max(1, params[key]) != steps:
                faults.append(f'deepspeed: scheduler.params.{key} is {params[key]}, but {told}. Make it "auto".')
        if faults:
            raise TrunklineError("\n".join(faults))
        return name, params
