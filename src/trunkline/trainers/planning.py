"""Turns a run's options and data into a memory plan. A trainer and `trunkline check` both come through here."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trunkline.config.online import OnlineConfig
from trunkline.config.preference import PreferenceConfig, ReferencedConfig
from trunkline.config.sft import SupervisedConfig
from trunkline.config.strategies.plan import StrategyPlan
from trunkline.data.corpus import Corpus
from trunkline.data.store import Examples
from trunkline.engine.optim import parse_optim_args
from trunkline.engine.setup import Setup
from trunkline.model.footprint import Footprint, value_models
from trunkline.model.loading import ModelSource
from trunkline.model.memory import Hardware
from trunkline.model.memory_plan import MemoryPlan, OptimizerSize, RolloutSize, Step, Workload
from trunkline.model.policy import Policy
from trunkline.model.precision import HALF
from trunkline.model.reward_model import RewardModel
from trunkline.model.sharding.shards import size_of
from trunkline.model.skeletons import skeleton_of, weights_dtype
from trunkline.rollout.task import Task

PLANNED_LENGTH = 1024  # of rows that are not known beforehand, unless max_length says otherwise
SAMPLED_STEPS = 32  # that are laid out to find the largest micro-batch

# Each moment takes one byte, and a scale for 256 of them. Those of embeddings stay in 32 bits.
_ADAMW_8BIT = OptimizerSize(0.51, more_for_embeddings=2 - 0.51)
# Only "adamw_torch", "adagrad" and "rmsprop" use torch's operations on lists of tensors, and only on CUDA.
OPTIMIZERS = {
    "adamw_torch_fused": OptimizerSize(2),
    "adamw_torch": OptimizerSize(2, 1, 2),
    "adamw_8bit": _ADAMW_8BIT,
    "adamw_bnb_8bit": _ADAMW_8BIT,
    "paged_adamw_8bit": _ADAMW_8BIT,
    "paged_adamw_32bit": OptimizerSize(2),
    "adafactor": OptimizerSize(0, 0, 3),
    "sgd": OptimizerSize(0),
    "adagrad": OptimizerSize(1, 2, 1),
    "rmsprop": OptimizerSize(1, 1, 1),
}


def plan_memory(
    policy: Policy, setup: Setup, task: Task | None, args: Any, hardware: Hardware, engine: StrategyPlan, ranks: int
) -> MemoryPlan:
    """`policy` is loaded or a skeleton. `args` are those of `setup`, or a copy with changes that are to be tried."""
    workload = workload_of(setup, task, args, ranks)
    trained = [policy, *value_models(policy)]
    rewards = _reward_sources(task)
    # With precompute_ref_log_probs a ref_model is gone before the first update.
    references = [] if getattr(args, "precompute_ref_log_probs", False) else _reference_sources(setup)
    uses_vllm, half = getattr(args, "use_vllm", False), policy.dtype in HALF
    return MemoryPlan(
        hardware,
        [Footprint(one, hardware.kind, workload.length, workload.dropout) for one in trained],
        workload,
        _optimizer_size(args),
        engine,
        ranks,
        reference_model=sum(_frozen_size(source, half and not args.sync_ref_model) for source in references),
        reward_models=sum(_frozen_size(source, half, classifier=True) for source in rewards),
        vllm_share=args.vllm_gpu_memory_utilization if uses_vllm and args.vllm_mode == "colocate" else 0.0,
        vllm_sleeps=uses_vllm and args.vllm_enable_sleep_mode and hardware.kind == "cuda",
        samples_itself=not uses_vllm,
        gathers=args.ds3_gather_for_generation,
        given_budget=args.max_tokens_per_microbatch,
        given_checkpointing=args.gradient_checkpointing,
        given_cache_tokens=getattr(args, "max_cache_tokens", None),
    )


def frozen_sources(setup: Setup, task: Task | None) -> list[ModelSource]:
    return _reference_sources(setup) + _reward_sources(task)


def workload_of(setup: Setup, task: Task | None, args: Any, ranks: int) -> Workload:
    corpus, rows = setup.training_rows, args.rows_per_update // args.world_size
    if task is not None:
        assert corpus is not None
        return _sampled_workload(args, corpus, task.encoder.room[0], ranks)
    packs, limit = getattr(args, "packing", False), args.max_length
    if corpus is None or corpus.survey.data.streaming:
        length = limit or (corpus.longest if corpus else PLANNED_LENGTH)
    else:
        length = min(corpus.longest, limit or corpus.longest)
    if packs:
        rows = -(-rows * limit // length)
    # A pair has two sequences, and so has an encoder-decoder's row.
    together = (2 if isinstance(args, PreferenceConfig) else 1) * (1 if setup.source.decoder_start is None else 2)
    copied = isinstance(args, ReferencedConfig) and args.needs_reference and not args.precompute_ref_log_probs
    known = corpus is not None and not (packs or corpus.survey.data.streaming)
    return Workload(
        length,
        rows * together,
        together,
        dropout=isinstance(args, SupervisedConfig),
        reference=copied and not setup.companions,
        steps=partial(_steps, corpus, rows, args.shuffles) if corpus is not None and known else None,
    )


def _sampled_workload(args: OnlineConfig, prompts: Corpus[Any], room: int | None, ranks: int) -> Workload:
    """A user's own method may have no options but those of `OnlineConfig`."""
    prompt = min(filter(None, (prompts.longest, room, args.prompt_limit[0])))
    completion = args.sampling_spec().max_new_tokens
    if not hasattr(args, "rollout_shape"):  # RFT samples every prompt, and an update mixes the completions of many
        group = getattr(args, "n_generations_per_prompt", 1)
        rollout = RolloutSize(-(-len(prompts.items) // ranks), group, prompt, completion)
        return Workload(prompt + completion, args.rows_per_update // args.world_size, rollout=rollout, mixed=True)
    shape = args.rollout_shape()[0]
    own = -(-shape.prompts // (ranks if getattr(args, "prompts_per_step", None) else args.world_size))
    return Workload(
        prompt + completion,
        own * shape.group,
        reference=bool(getattr(args, "init_kl_coef", None) or getattr(args, "beta", None)),
        rollout=RolloutSize(own * shape.updates, shape.group, prompt, completion),
    )


def _steps(corpus: Corpus[Any], rows: int, shuffled: bool) -> Iterator[Step]:
    """Yields the update with the most tokens that the order of the rows allows, and some others at random."""
    items, random = corpus.items, np.random.default_rng(0)
    lengths = items.sizes if isinstance(items, Examples) else np.asarray(corpus.tally.lengths)[corpus.tally.used]
    order = random.permutation(len(items)) if shuffled else np.arange(len(items))
    starts = np.arange(0, len(items), rows)
    first = starts[np.add.reduceat(lengths[order], starts).argmax()]
    largest = np.argsort(lengths)[-rows:] if shuffled else order[first : first + rows]
    for chosen in [largest, *(order[at : at + rows] for at in random.permutation(starts)[:SAMPLED_STEPS])]:
        yield [getattr(item, "samples", item) for item in map(items.__getitem__, chosen.tolist())]  # ILQL's have more


def _optimizer_size(args: Any) -> OptimizerSize:
    size, extra = OPTIMIZERS[args.optim], parse_optim_args(args.optim_args)
    more = sum(bool(extra.get(name)) for name in ("momentum", "centered", "amsgrad", "beta1"))
    return replace(size, state=size.state + more)


def _reference_sources(setup: Setup) -> list[ModelSource]:
    return list(setup.companions) if isinstance(setup.args, ReferencedConfig) else []


def _reward_sources(task: Task | None) -> list[ModelSource]:
    functions = task.rewards.functions.values() if task else ()
    return [function.source for function in functions if isinstance(function, RewardModel)]


def _frozen_size(source: ModelSource, half: bool, classifier: bool = False) -> int:
    if source.given is not None:
        return size_of(source.given.parameters())
    return size_of(skeleton_of(source, weights_dtype(source, half=half), classifier=classifier).parameters())
