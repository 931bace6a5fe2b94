"""The memory plan as `trunkline check` prints it."""

from collections.abc import Iterator

import torch
from torch import nn

from trunkline.cli.forecast import Forecast, Scenario
from trunkline.model.activations import expert_weights
from trunkline.model.memory_plan import MemoryPlan
from trunkline.model.precision import name_of
from trunkline.model.skeletons import stored_bits
from trunkline.model.wrappers import base_of

DEVICES = {"cpu": "the CPU", "cuda": "a GPU", "mps": "Apple's GPU"}
LABEL, COLUMN = 20, 11  # widths


def memory_report(forecast: Forecast, scenario: Scenario) -> Iterator[str]:
    plan = forecast.plan(scenario)
    ranks = f", on each of {plan.ranks} ranks under {plan.engine.name}" if plan.ranks > 1 else ""
    precision = name_of(plan.models[0].run.dtype)
    yield f"Memory in GB, on {DEVICES[plan.hardware.kind]} in {precision}{ranks}:"
    yield from _table(plan)
    choices = f"micro-batches of up to {plan.budget:,} tokens"
    if plan.budget < plan.workload.smallest_batch:
        choices += " (or one longer row)"
    if plan.workload.rollout and plan.samples_itself:
        choices += f", a KV cache of up to {plan.cache_tokens:,} tokens"
    yield f"The run would take {choices}, with gradient checkpointing {'on' if plan.checkpointing else 'off'}."
    if guesses := list(_guesses(forecast, scenario, plan)):
        yield "Where the plan can only guess:"
        yield from (f"  {guess}" for guess in guesses)
    yield f"It needs {_gb(plan.peak)} GB of {_gb(plan.hardware.capacity)}, and {_verdict(plan)}."
    if plan.fits:
        return
    advice = forecast.advice(scenario)
    if advice:
        yield "With other options:"
    width = max((len(flags) for flags, _ in advice), default=0)
    yield from (f"  {flags:<{width}}  {_gb(one.peak):>6} GB, {_verdict(one)}" for flags, one in advice)
    if not any(one.fits for _, one in advice):
        yield "No such change is enough. It needs much shorter rows, a smaller model or a larger device."


def _table(plan: MemoryPlan) -> Iterator[str]:
    columns = [plan.resident | {name: size for name, size in parts.items() if size} for parts in plan.phases.values()]
    yield _line("", list(plan.phases))
    names = dict.fromkeys(name for column in columns for name, size in column.items() if size)
    for name in sorted(names, key=lambda name: name.endswith("slack")):
        yield _line(name, [_gb(column[name]) if column.get(name) else "" for column in columns])
    yield _line("all together", [_gb(plan.totals[phase]) for phase in plan.phases])
    for phase in (phase for phase, total in plan.totals.items() if phase not in plan.phases and total == plan.peak):
        yield f"  The peak comes in {phase}, which makes a copy of weights."


def _line(label: str, cells: list[str]) -> str:
    return f"  {label:<{LABEL}}{''.join(f'{cell:>{COLUMN}}' for cell in cells)}".rstrip()


def _gb(size: int) -> str:
    return f"{size / 1e9:,.2f}"


def _verdict(plan: MemoryPlan) -> str:
    if plan.vllm_bytes < plan.vllm_needs:
        return f"does not fit: vLLM needs {_gb(plan.vllm_needs)} GB, and its share is {_gb(plan.vllm_bytes)}"
    return "fits" if plan.fits else "does not fit"


def _guesses(forecast: Forecast, scenario: Scenario, plan: MemoryPlan) -> Iterator[str]:
    policy, setup, task = forecast.policy(scenario), forecast.setup, forecast.task
    if plan.hardware.kind != "cpu":
        yield "The plan has been measured on a CPU alone. The process's own share and the slack are assumed."
    if policy.dtype == torch.float16 and setup.source.stored_dtype != torch.float16:
        yield "If the model overflows float16, as Gemma 3 does, it runs in float32 and needs up to twice as much."
    if policy.fallback:
        yield f"The activations are rough: the model trains in padded batches, because {policy.fallback}."
    elif not base_of(policy.model)._supports_attention_backend:
        yield "Only loading shows whether this model can take the prefix tree. In padded batches it needs more."
    if any(isinstance(module, nn.Conv1d) for module in policy.model.modules()) and policy.fallback:
        yield "Recurrent layers are counted as plain torch runs them. Their fused kernels need less."
    if expert_weights(policy.model):
        yield "The experts' activations depend on the kernel that transformers picks for them."
    if scenario.bits or stored_bits(setup.source):
        yield "The linear layers are counted as quantised, without the buffers of their kernels."
        if expert_weights(policy.model):
            yield "The experts are counted as unquantised, as bitsandbytes leaves them."
    if scenario.adapter and (scenario.adapter.peft_type != "LORA" or scenario.adapter.use_dora):
        yield "The adapter's activations are counted as plain LoRA's, and may be more."
    if plan.ranks > 1 or plan.engine.kind != "single":
        yield "The buffers for communication, and whatever is offloaded to the host, are left out."
    if setup.training_rows and setup.training_rows.survey.data.streaming:
        yield f"The stream's rows are taken to have up to {plan.workload.length:,} tokens."
    if task and task.environments.multi_turn:
        yield "Each episode is taken to end within max_completion_length."
    elif task:
        yield "Each completion is taken to reach max_completion_length."
    if plan.reward_models:
        yield "The reward models' activations are left out."
