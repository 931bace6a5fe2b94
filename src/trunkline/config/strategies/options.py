"""Options for training on several ranks, and how they and the launcher's settings become one `StrategyPlan`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from trunkline import distributed
from trunkline._util.notices import notice
from trunkline.config.idle import if_run
from trunkline.config.options import Count, Options, option
from trunkline.config.strategies import accelerate_settings, deepspeed_settings, fsdp_settings
from trunkline.config.strategies.plan import StrategyPlan, check_launch, read_object
from trunkline.errors import TrunklineError

ObjectOrFile = Annotated[
    dict[str, Any] | str | None,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value or None),
]
# These optimizers update each weight from its own gradient alone, so they work on a shard of a tensor.
_ELEMENTWISE = ("adamw_torch_fused", "adamw_torch", "sgd", "adagrad", "rmsprop")
_DISTRIBUTED = if_run(lambda run: run.distributed, "the run has only one process")


@dataclass(kw_only=True)
class StrategyOptions(Options):
    """Training on several devices"""

    fsdp: bool | str | list[str] | None = option(
        None,
        "Shard the model over the processes with FSDP2. Give true, or one of full_shard, shard_grad_op (weights stay "
        "gathered between forward and backward) and no_shard (plain DDP). Add the word offload to keep the shards on "
        "the CPU.",
    )
    fsdp_config: ObjectOrFile = option(
        None,
        "Extra settings for FSDP2, such as transformer_layer_cls_to_wrap, as JSON or the path of a JSON file. It "
        "needs fsdp.",
    )
    deepspeed: ObjectOrFile = option(
        None,
        "Shard training over the processes with DeepSpeed ZeRO. Give a DeepSpeed config, as JSON or the path of a "
        "JSON file.",
    )
    ds3_gather_for_generation: bool = option(
        True,
        "Under FSDP2 or ZeRO-3, gather the whole model on each device once for each rollout. False keeps the weights "
        "sharded during sampling, which is slower but works for a model that does not fit on one device.",
        when=if_run(lambda run: run.shards_weights, "the weights are not sharded"),
    )
    ddp_timeout: Count = option(
        1800, "Number of seconds that a process waits for the other processes before the run fails.", when=_DISTRIBUTED
    )
    ddp_backend: Literal["nccl", "gloo"] | None = option(
        None,
        "Backend that the processes communicate through. By default it is nccl on CUDA, and gloo on other devices.",
        when=_DISTRIBUTED,
    )

    def validate(self) -> None:
        super().validate()
        if self._take_settings():
            super().validate()
        self.requested_strategy()

    def strategy_plan(self) -> StrategyPlan:
        """Returns the strategy to train with. Raises an error if the run was not launched in a way that allows it."""
        self.validate()
        if problems := [*accelerate_settings.refusals(), *self._launch_conflicts()]:
            raise TrunklineError("\n".join(problems))
        asked = self.requested_strategy()
        check_launch(asked.name if asked else None)
        return asked or StrategyPlan("ddp" if distributed.world_size() > 1 else "single")

    @property
    def uses_deepspeed(self) -> bool:
        return self._deepspeed() is not None

    def _fsdp(self) -> dict[str, Any] | None:
        words = fsdp_settings.words_of(self.fsdp)
        if not words and not accelerate_settings.uses("fsdp"):
            if self.fsdp_config:
                raise TrunklineError(
                    "fsdp_config is set, but fsdp is off. Add fsdp='full_shard', or remove fsdp_config."
                )
            return None
        config = fsdp_settings.from_config(read_object("fsdp_config", self.fsdp_config), "fsdp_config")
        return fsdp_settings.merge([*fsdp_settings.from_words(words), *config, *accelerate_settings.fsdp_requests()])

    def _deepspeed(self) -> dict[str, Any] | None:
        return accelerate_settings.deepspeed_config(
            read_object("deepspeed", self.deepspeed) if self.deepspeed else None
        )

    def _take_settings(self) -> bool:
        """Fills options that are at their default from the Accelerate, DeepSpeed and FSDP configs.

        Returns whether any option changed.
        """
        values = accelerate_settings.settings()
        if self.bf16 or self.fp16:
            values = {name: value for name, value in values.items() if name not in ("bf16", "fp16")}
        if (bf16 := deepspeed_settings.wants_bf16(self._deepspeed() or {})) is not None and not self.fp16:
            values["bf16"] = bf16
        at_default = {name for name in values if getattr(self, name) == getattr(type(self), name)}
        taken = {name: value for name, value in values.items() if name in at_default and value != getattr(self, name)}
        # Scripts for transformers turn the model's checkpointing off in order to use FSDP's. Here the two are the same.
        if (self._fsdp() or {}).get("checkpointing") and not self.gradient_checkpointing:
            taken["gradient_checkpointing"] = True
        for name, value in taken.items():
            if name in ("gradient_accumulation_steps", "max_grad_norm"):
                notice(f"{name} is {value}, as {accelerate_settings.SOURCE} says.")
            setattr(self, name, value)
        return bool(taken)

    def _launch_conflicts(self) -> Iterator[str]:
        for name, value in accelerate_settings.settings().items():
            if (ours := getattr(self, name)) != value and (ours or value):
                yield f"{name} is {ours}, but {accelerate_settings.SOURCE} makes it {value}. Change one."
        if self.ddp_backend == "nccl" and self.use_cpu:
            yield "ddp_backend='nccl' needs GPUs, and use_cpu is set. Use 'gloo', or leave it unset."

    def requested_strategy(self) -> StrategyPlan | None:
        """Returns the strategy that the options or Accelerate ask for, or None if they name neither FSDP nor ZeRO."""
        fsdp, deepspeed = self._fsdp(), self._deepspeed()
        if fsdp is not None and deepspeed is not None:
            outside = accelerate_settings.uses("fsdp") or not self.deepspeed
            where = f", counting {accelerate_settings.SOURCE}" if outside else ""
            raise TrunklineError(f"fsdp and deepspeed are both set{where}. Set only one of them.")
        if deepspeed is not None:
            plan = deepspeed_settings.plan(deepspeed, self)
        elif fsdp is None:
            return None
        elif fsdp.get("sharding") == "no_shard":
            return StrategyPlan("ddp")
        else:
            reshard = fsdp.get("sharding") != "shard_grad_op"
            plan = StrategyPlan("fsdp", reshard, fsdp.get("offload", False), fsdp.get("blocks", ()))
        if self.optim not in _ELEMENTWISE:
            raise TrunklineError(
                f"optim={self.optim!r} is not supported under {plan.name}: it needs whole tensors, and a rank holds "
                f"a shard. Use one of {', '.join(_ELEMENTWISE)}."
            )
        return plan
