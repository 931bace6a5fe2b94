"""Fits a loaded policy to its run: the tokens that it learns, its heads, and the memory that it may use."""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn

from trunkline import distributed
from trunkline._util.notices import notice, warn
from trunkline.config.strategies.plan import StrategyPlan
from trunkline.cpu.check import failure_reason as kernels_failure_reason
from trunkline.data.rows import Kind
from trunkline.engine.setup import Setup
from trunkline.model.architecture import base_of, unwrapped
from trunkline.model.export import use_published_names
from trunkline.model.footprint import value_models
from trunkline.model.heads import heads_fit, load_heads
from trunkline.model.loading import ModelSource
from trunkline.model.lora_targets import twinned
from trunkline.model.memory import Hardware
from trunkline.model.modes import is_checkpointing, set_checkpointing, shares_keys
from trunkline.model.policy import Policy
from trunkline.model.sharding.shards import STORED, size_of
from trunkline.rollout.task import Task
from trunkline.train.checkpoints import manifest
from trunkline.trainers.planning import frozen_sources, plan_memory


def load_model(setup: Setup, kind: Kind | None, *, to_shard: bool) -> Any:
    """Loads the model to train, with an adapter that can learn the special tokens which the run teaches."""
    source, tokens = setup.source, _special_targets(setup, kind) if setup.adapter_config else ()
    # vLLM cannot apply single rows, and nothing can be folded into quantised weights.
    lora_alone = getattr(setup.args, "use_vllm", False) and source.is_quantized
    taught = () if lora_alone else tokens
    model = source.load(setup.device, setup.peft_config, to_shard=to_shard, tokens=taught, half=setup.loads_half)
    if lora_alone and (twins := twinned(unwrapped(model.get_output_embeddings()).weight, tokens)):
        warn(
            f"The base model cannot tell the tokens {twins} from others, so it can hardly learn to end a reply with "
            "them. With use_vllm, their rows can be trained only if the model is not quantised."
        )
    if source.given is None and manifest(Path(source.name)):
        use_published_names(model)
    return model


def _special_targets(setup: Setup, kind: Kind | None) -> Collection[int]:
    """The added tokens and stop ids that the model is taught to write. Of sampled replies, only the end is known."""
    stop_ids = setup.renderer.stop_ids
    if setup.training_rows is None or kind == "prompt":
        return stop_ids
    examples = (getattr(item, "samples", item) for item in setup.training_rows.items)  # ILQL's come with a reward
    targets = set(chain.from_iterable(sample.target_ids for example in examples for sample in example))
    return targets & {*setup.tokenizer.added_tokens_decoder, *stop_ids}


def add_heads(policy: Policy, heads: dict[str, nn.Module], source: ModelSource) -> None:
    """They start from those saved beside the model, if it has the same ones."""
    name = source.name
    if not heads:
        return
    policy.heads.update({key: head.to(policy.device) for key, head in heads.items()})
    if source.heads_folder and heads_fit(policy.heads, source.heads_folder):
        load_heads(policy.heads, source.heads_folder)
        notice(f"The heads go on from those in {name}.")
    elif source.heads_folder:
        warn(f"The heads in {name} are not the ones that these options ask for, so new ones start from scratch.")


def fit_memory(policy: Policy, setup: Setup, engine: StrategyPlan, task: Task | None, longest: int) -> int:
    """Sets the token budget and gradient checkpointing as the memory plan says, and returns the sampler's cache."""
    args, on = setup.args, is_checkpointing(policy.model)
    given = (source.given for source in frozen_sources(setup, task) if source.given is not None)
    weights = {weight for model in (policy, *given) for weight in model.parameters()}
    # Weights that will be sharded are still on disk.
    loaded = size_of(weight for weight in weights if weight.device == policy.device and not hasattr(weight, STORED))
    plan = plan_memory(policy, setup, task, args, Hardware.of(policy.device, loaded), engine, distributed.world_size())
    if longest > plan.workload.length:
        plan = replace(plan, workload=replace(plan.workload, length=longest, steps=None))
    wish = plan.checkpointing or (on and args.gradient_checkpointing is None)
    plan = replace(plan, given_checkpointing=any(distributed.gather(wish)))
    policy.budget = min(distributed.gather(plan.budget))
    if plan.checkpointing != on or args.gradient_checkpointing_kwargs or shares_keys(policy.model):
        set_checkpointing(policy.model, plan.checkpointing, args.gradient_checkpointing_kwargs)
    for critic in value_models(policy):
        if plan.checkpointing and base_of(critic.model).supports_gradient_checkpointing:
            set_checkpointing(critic.model, True, args.gradient_checkpointing_kwargs)
    return plan.cache_tokens


def note_limits(policy: Policy) -> None:
    name = type(base_of(policy.model)).__name__
    if policy.fallback:
        notice(f"{name} trains in padded batches and not on the prefix tree, because {policy.fallback}.")
    if policy.device.type == "cpu" and (why := kernels_failure_reason()):
        notice(f"The faster CPU kernels are not in use: {why}.")
    if getattr(policy.text_config, "router_aux_loss_coef", None):
        notice(f"{name}'s router balancing loss is off, because it would depend on how batches are split.")
