"""Plans a run's memory before any weights exist, and finds the changes that would make it fit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from trunkline.config.ilql import ILQLConfig
from trunkline.config.model import AdapterOptions
from trunkline.config.ppo import PPOConfig
from trunkline.config.preference import RewardConfig
from trunkline.config.strategies.plan import EnginePlan
from trunkline.engine.setup import Setup
from trunkline.errors import TrunklineError
from trunkline.model.hardware import Hardware
from trunkline.model.heads import ValueHead, ValueModel, mlp
from trunkline.model.memory_plan import MemoryPlan
from trunkline.model.policy import Policy
from trunkline.model.precision import HALF, name_of
from trunkline.model.q_heads import ilql_heads
from trunkline.model.skeletons import policy_of, skeleton_of, weights_dtype
from trunkline.model.wrappers import unwrapped
from trunkline.rollout.task import Task
from trunkline.trainers.planning import plan_memory

RANKS_TRIED = (2, 4, 8, 16, 32, 64)
WORTH_SAYING = 0.98  # of the peak, for a change that is not enough alone


@dataclass(frozen=True)
class Scenario:
    """The parts of a run that advice may change."""

    args: Any
    adapter: Any = None  # a PEFT config
    bits: int | None = None  # of the frozen weights, if they are to be quantised
    ranks: int = 1
    dtype: torch.dtype | None = None  # that the weights load in, in place of what the options say


Change = Callable[[Scenario], Scenario]


class Forecast:
    """For the device of `setup`, or for a CUDA card with `gpu_memory` GB."""

    def __init__(self, setup: Setup, task: Task | None, gpu_memory: float | None = None, gpu_bf16: bool = True) -> None:
        self.setup, self.task, args = setup, task, setup.args
        if gpu_memory and args.use_cpu:
            raise TrunklineError("gpu_memory and use_cpu are both set. Give one.")
        if gpu_memory and args.bf16 and not gpu_bf16:
            raise TrunklineError(
                "bf16 is set, and gpu_bf16 says that the card has none. Use fp16, or leave both unset."
            )
        self.hardware = Hardware.gpu(int(gpu_memory * 1e9)) if gpu_memory else Hardware.of(setup.device)
        device, card_has_bf16 = (torch.device("cuda"), gpu_bf16) if gpu_memory else (setup.device, None)
        self._compute_dtype = partial(setup.dtype_on, device, card_has_bf16=card_has_bf16)
        self._skeletons: dict[tuple[Any, ...], Policy] = {}

    def policy(self, scenario: Scenario) -> Policy:
        """Returns the skeleton of what the trainer would load."""
        if (key := (scenario.adapter is None, scenario.bits, scenario.dtype)) not in self._skeletons:
            source, unfrozen = self.setup.source, scenario.args.num_layers_unfrozen
            freezes = scenario.adapter is not None or unfrozen >= 0
            weights = scenario.dtype or weights_dtype(source, half=freezes and self._compute_dtype() in HALF)
            chosen = freezes and weights in HALF and (source.has_chosen_dtype or scenario.dtype)
            model = skeleton_of(source, weights, scenario.adapter, scenario.bits)
            policy = self._skeletons[key] = policy_of(model, self._compute_dtype(weights if chosen else None), unfrozen)
            with torch.device("meta"):
                policy.heads.update(self._heads(policy))
        return self._skeletons[key]

    def plan(self, scenario: Scenario) -> MemoryPlan:
        args, source, policy = scenario.args, self.setup.source, self.policy(scenario)
        engine = args.requested_engine() or EnginePlan("ddp" if scenario.ranks > 1 else "single")
        policy.sharded = engine.shards_weights
        if policy.sharded and (scenario.bits or source.is_quantized):
            raise TrunklineError("A quantised model cannot be sharded. Use DDP or ZeRO-2, or load it unquantised.")
        plan = plan_memory(policy, self.setup, self.task, args, self.hardware, engine, scenario.ranks)
        if self.hardware.kind != "cpu" or policy.sharded:
            return plan
        # On a CPU, the copies that a GPU's run leaves to the host count too.
        footprint, stored = plan.models[0], source.stored_dtype or torch.float32
        converts = scenario.bits or unwrapped(policy.model.get_input_embeddings()).weight.dtype != stored
        merges = isinstance(args, RewardConfig) and scenario.adapter and not scenario.bits
        return replace(
            plan,
            converted=footprint.parameters * stored.itemsize if converts else 0,
            merged=footprint.parameters * 4 if merges else 0,
        )

    def advice(self, scenario: Scenario) -> list[tuple[str, MemoryPlan]]:
        """Returns the flags of each change that helps, with its plan. If none is enough, it also adds them up."""
        plan = self.plan(scenario)
        changes = dict(self._changes(scenario, plan))
        tried = {flags: self._tried(change, scenario) for flags, change in changes.items()}
        helpful = {
            flags: one for flags, one in tried.items() if one and (one.fits or one.peak < WORTH_SAYING * plan.peak)
        }
        if not any(one.fits for one in helpful.values()):
            helpful |= self._together(changes, scenario, plan)
        for ranks in (count for count in RANKS_TRIED if count >= scenario.ranks):
            options: dict[str, Any] = {} if plan.engine.shards_weights else {"fsdp": "full_shard"}
            sharded = self._tried(partial(_with, **options), replace(scenario, ranks=ranks))
            if sharded and sharded.fits:
                helpful[f"{_flags(options)} on {ranks} such devices".lstrip()] = sharded
                break
        return list(helpful.items())

    def _together(self, changes: dict[str, Change], scenario: Scenario, plan: MemoryPlan) -> dict[str, MemoryPlan]:
        taken: list[str] = []
        for flags, change in changes.items():
            if (after := self._tried(change, scenario)) and (after.fits or after.peak < WORTH_SAYING * plan.peak):
                taken = [*(earlier for earlier in taken if earlier not in flags), flags]
                scenario, plan = change(scenario), after
            if plan.fits:
                break
        return {" ".join(taken): plan} if taken else {}

    def _tried(self, change: Change, scenario: Scenario) -> MemoryPlan | None:
        """Returns None if the run would refuse that change."""
        with suppress(TrunklineError):
            return self.plan(change(scenario))
        return None

    def _changes(self, scenario: Scenario, plan: MemoryPlan) -> Iterator[tuple[str, Change]]:
        """Those that leave the result as it is come first."""
        args, rollout = scenario.args, plan.workload.rollout
        lossless: list[dict[str, Any]] = [{"gradient_checkpointing": True}] if plan.models[0].can_checkpoint else []
        if args.max_tokens_per_microbatch:
            lossless.append({"max_tokens_per_microbatch": replace(plan, given_budget=None).budget})
        if plan.given_cache_tokens:
            lossless.append({"max_cache_tokens": replace(plan, given_cache_tokens=None).cache_tokens})
        if hasattr(args, "precompute_ref_log_probs"):
            lossless.append({"precompute_ref_log_probs": True})
        if plan.vllm_share:
            share = min(1.0, max(plan.vllm_share, plan.vllm_needs * 100 // plan.hardware.total / 100 + 0.05))
            enough = {"vllm_gpu_memory_utilization": round(share, 2)} if plan.vllm_bytes < plan.vllm_needs else {}
            lossless += [enough, enough | {"vllm_enable_sleep_mode": True}, {"use_vllm": False}]
        yield from ((_flags(options), partial(_with, **options)) for options in lossless if options)
        if args.num_layers_unfrozen < 0:
            lora, flag = scenario.adapter, "" if scenario.adapter else "--use_peft "
            if lora is None:
                lora = AdapterOptions(use_peft=True).peft_config()
                yield "--use_peft", partial(replace, adapter=lora)
            if plan.models[0].run.half and weights_dtype(self.setup.source, half=True) not in HALF:
                dtype = plan.models[0].run.dtype
                yield f"{flag}--dtype {name_of(dtype)}", partial(replace, adapter=lora, dtype=dtype)
            if not (self.setup.source.is_quantized or plan.vllm_share):
                instead = "--load_in_8bit false " if scenario.bits == 8 else ""
                yield f"{flag}{instead}--load_in_4bit", partial(replace, adapter=lora, bits=4)
        lossy: list[dict[str, Any]] = [{"optim": "adamw_8bit"}]
        if rollout is None:
            lossy.append({"max_length": plan.workload.length // 2})
        else:
            lossy += [{"max_completion_length": rollout.completion_length // 2}]
            lossy += [{"max_prompt_length": rollout.prompt_length // 2}]
        yield from ((_flags(options), partial(_with, **options)) for options in lossy)

    def _heads(self, policy: Policy) -> dict[str, nn.Module]:
        args = self.setup.args
        if isinstance(args, ILQLConfig):
            return ilql_heads(policy, args.two_qs)
        if not isinstance(args, PPOConfig):
            return {}
        if not self.setup.companions:
            return {"value": ValueHead(policy.width)}
        [source] = self.setup.companions
        model = skeleton_of(
            source, weights_dtype(source, half=False), source.adapter_config, classifier=source.is_classifier
        )
        critic = policy_of(model, policy.dtype)
        policy.fallback = critic.fallback = policy.fallback or critic.fallback
        return {"value": ValueModel(critic, nn.Identity() if source.is_classifier else mlp(critic.width, 1))}


def _with(scenario: Scenario, **options: Any) -> Scenario:
    return replace(scenario, args=replace(scenario.args, **options))


def _flags(options: dict[str, Any]) -> str:
    return " ".join(
        f"--{name}" if value is True else f"--{name} {str(value).lower()}" for name, value in options.items()
    )
