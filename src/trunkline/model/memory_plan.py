"""The memory plan: what a run holds in each phase, and the budgets that follow from the room that is left.

A trainer takes its choices from here once the weights are loaded, and `trunkline check` from skeletons before that.
Sizes are in bytes and for one rank.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trunkline.config.strategies.plan import StrategyPlan
from trunkline.model.footprint import CPU_WORKING_BYTES, Footprint
from trunkline.model.memory import Hardware
from trunkline.tree.batch import pack
from trunkline.types import Sample

Step = Sequence[Sequence[Sample]]  # the examples of an update


@dataclass(frozen=True)
class RolloutSize:
    """What is sampled at once."""

    prompts: int
    group: int  # completions of each
    prompt_length: int  # the longest
    completion_length: int  # the limit


@dataclass(frozen=True)
class Workload:
    length: int  # of the longest row
    rows: int  # sequences in an update
    together: int = 1  # sequences that must share a micro-batch
    dropout: bool = False
    reference: bool = False  # whether a copy of the trained weights is kept
    rollout: RolloutSize | None = None
    mixed: bool = False  # whether an update takes completions one by one, and not in whole groups
    steps: Callable[[], Iterable[Step]] | None = None  # some updates as they will be, the largest among them

    @property
    def smallest_batch(self) -> int:
        """No budget makes a micro-batch smaller than this, at the longest row."""
        return self.length * self.together

    def largest_batch(self, budget: int, padded: bool) -> tuple[int, int, int]:
        """Returns the most tokens and the most targets in a micro-batch, and the most micro-batches in an update."""
        step, targets = self.rows * self.length, self.rows * self.length
        if self.rollout:
            targets = self.rows * self.rollout.completion_length
            prompts = self.rows if padded or self.mixed else -(-self.rows // self.rollout.group)
            step = prompts * self.rollout.prompt_length + targets
        tokens = min(step, max(budget, self.smallest_batch))
        if self.steps is None:
            return tokens, min(tokens, targets), -(-step // tokens)
        cuts = []
        for examples in self.steps():
            samples = [sample for example in examples for sample in example]
            together = [len(example) for example in examples] if self.together > 1 else 1
            cuts.append(pack(samples, budget, tree=not padded, together=together, whole=True))
        batches = [batch for cut in cuts for batch in cut]
        tokens = min(tokens, max(batch.size for batch in batches))
        return tokens, min(tokens, max(len(batch.target) for batch in batches)), max(map(len, cuts))


MIN_BUDGET, MAX_BUDGET = 256, 32768
MAX_ROWS = {"cpu": 128, "mps": 128, "cuda": 512}  # that decode at once
PREFILL_BUDGETS = 4  # without a backward pass to feed, this many micro-batches' worth of tokens fit at once
CPU_ACTIVATIONS = CPU_WORKING_BYTES * 5 // 4  # at most, for models that keep more than `fastest_on_cpu` supposes
VLLM_PREFILL, VLLM_ROWS = 4096, 256  # the tokens and the most rows that a colocated engine sets memory aside for
CPU_PREFILL = 1024  # more would be no faster there, and would leave its caches
KEPT_SHARE = 4  # between rollouts the sampler keeps at most a quarter of the room, of which activations get half
# What the allocator loses between the tensors that come and go, as a share of them. Only the CPU's is measured.
# There it loses nothing under gradient checkpointing, when `engine.process` has it give large tensors back.
SLACK = {"cpu": 0.25, "mps": 0.1, "cuda": 0.1}

Parts = dict[str, int]  # sizes, under the names that the user sees


@dataclass(frozen=True)
class OptimizerSize:
    """In multiples of the fp32 weights that it trains."""

    state: float
    scratch: float = 0.0  # during a step, where it updates all tensors at once
    scratch_of_one: float = 0.0  # the same where it takes them in turn, in multiples of the largest
    more_for_embeddings: float = 0.0  # state, where theirs stays in 32 bits


@dataclass(frozen=True)
class MemoryPlan:
    hardware: Hardware
    models: Sequence[Footprint]  # those that are trained: the policy, and any value model
    workload: Workload
    optimizer: OptimizerSize
    engine: StrategyPlan
    ranks: int = 1
    reference_model: int = 0  # the weights of a ref_model
    reward_models: int = 0
    converted: int = 0  # the files of weights that change their precision as they load
    merged: int = 0  # a copy of the model with its adapter folded in, to be saved
    vllm_share: float = 0.0  # of the device, for a colocated engine
    vllm_sleeps: bool = False
    samples_itself: bool = True  # and not through vLLM
    gathers: bool = True  # sharded weights, for the length of a rollout
    # What the options set. The plan chooses those that are None.
    given_budget: int | None = None
    given_checkpointing: bool | None = None
    given_cache_tokens: int | None = None

    @cached_property
    def checkpointing(self) -> bool:
        """By default it is on if the longest row would not fit the budget without it."""
        if self.given_checkpointing is not None:
            return self.given_checkpointing
        work = self.workload
        needed = max(work.smallest_batch, min(self.given_budget or MIN_BUDGET, work.rows * work.length))
        return self.models[0].can_checkpoint and self._tokens_that_fit(False) < needed

    @cached_property
    def budget(self) -> int:
        """The tokens in a micro-batch.

        The cut decides rounding and dropout. A CPU's free memory changes by the second, so there it counts only when
        it is short, and then in halvings.
        """
        if self.given_budget:
            return self.given_budget
        budget = fitting = self._tokens_that_fit(self.checkpointing)
        if self.hardware.kind == "cpu":
            fastest = self.models[0].fastest_on_cpu(self.checkpointing) // len(self.models)
            budget = min(fastest, CPU_ACTIVATIONS // sum(self._per_token(self.checkpointing)), MAX_BUDGET)
            while budget > fitting:
                budget //= 2
        return min(max(budget // 128 * 128, MIN_BUDGET), MAX_BUDGET)

    @cached_property
    def cache_tokens(self) -> int:
        taken = sum((self.resident | self._for_sampling()).values())
        return self.given_cache_tokens or cache_tokens(self.models[0], self.hardware.capacity - taken)

    @cached_property
    def resident(self) -> Parts:
        """What is held from the first update to the last."""
        engine, ranks, trained = self.engine, self.ranks, self._trained
        shards, on_device = ranks if engine.shards_weights else 1, not self._offloads("offload_param")
        embeddings = sum(model.trained_embeddings for model in self.models)
        state = self.optimizer.state * trained + self.optimizer.more_for_embeddings * embeddings
        if engine.kind == "deepspeed":
            state += trained  # its own copy of the weights
        if engine.shards_weights or engine.stage:
            state = 0 if self._offloads("offload_optimizer") else state / ranks
        return {
            "the process itself": self.hardware.overhead,
            "weights": self.models[0].weights // shards * on_device,
            "value model": sum(model.weights for model in self.models[1:]) // shards * on_device,
            "optimizer state": int(state),
            "DDP's buckets": trained if engine.kind == "ddp" else 0,
            "reference": (self.reference_model + self.models[0].trained * self.workload.reference) // shards,
            "reward models": self.reward_models,
            "vLLM": 0 if self.vllm_sleeps else self.vllm_bytes,
        }

    @cached_property
    def phases(self) -> dict[str, Parts]:
        """What each phase holds beside `resident`. One ends before the next begins."""
        policy, checkpointing = self.models[0], self.checkpointing
        tokens, targets, passes = self.workload.largest_batch(self.budget, policy.run.padded)
        kept, backward = (tokens * size for size in self._per_token(checkpointing))
        # In an update of one micro-batch, the gradients come only as the activations go.
        held = self._for_training(checkpointing) | ({"gradients": 0} if passes == 1 else {})
        phases = {
            "forward": held | {"activations": kept, "logits": policy.logits(targets)},
            "backward": (self._for_training(True) if checkpointing else held) | {"activations": kept + backward},
            "optimizer": {"gradients": self._gradients, "scratch": max(self._scratch, policy.head_copies())},
        }
        if self.workload.rollout:
            phases["sampling"] = self._for_sampling() | (self._decoding() if self.samples_itself else {})
        slack = 0.0 if checkpointing and self.hardware.kind == "cpu" else SLACK[self.hardware.kind]
        for parts in phases.values():
            parts["allocator's slack"] = int(slack * sum(size for name, size in parts.items() if name != "vLLM"))
        for name in phases.keys() - {"sampling"} if self.workload.rollout else ():
            phases[name]["kept for sampling"] = self._kept(phases["sampling"], phases[name])
        return phases

    @property
    def totals(self) -> dict[str, int]:
        """The peak of each phase."""
        resident = sum(self.resident.values())
        totals = {name: resident + sum(parts.values()) for name, parts in self.phases.items()}
        loaded = self.hardware.overhead + self.resident["weights"]
        loading = loaded + max(self.converted, self.models[0].probe_copies())
        return totals | {"loading": loading, "saving": resident + self.merged}

    @property
    def peak(self) -> int:
        return max(self.totals.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.hardware.capacity and self.vllm_bytes >= self.vllm_needs

    @property
    def vllm_bytes(self) -> int:
        return int(self.vllm_share * self.hardware.total)

    @property
    def vllm_needs(self) -> int:
        """A colocated engine does not start without room for the weights, a forward and a cache for the longest row."""
        policy, rollout = self.models[0], self.workload.rollout
        if not (self.vllm_share and rollout):
            return 0
        least = policy.parameters * policy.run.dtype.itemsize + self.workload.length * policy.cache_per_token
        logits = policy.sampled_logits(min(rollout.prompts * rollout.group, VLLM_ROWS))
        return int((least + VLLM_PREFILL * policy.block_per_token + logits) * (1 + SLACK[self.hardware.kind]))

    @property
    def _trained(self) -> int:
        return sum(model.trained for model in self.models)

    @property
    def _gradients(self) -> int:
        if self.engine.shards_weights or self.engine.stage == 2:
            return 0 if self._offloads("offload_optimizer") else self._trained // self.ranks
        return self._trained

    @property
    def _scratch(self) -> int:
        if self.hardware.kind == "cuda" and self.optimizer.scratch:
            sharded = self.engine.shards_weights or self.engine.stage
            return int(self.optimizer.scratch * self._trained / (self.ranks if sharded else 1))
        return int(self.optimizer.scratch_of_one * max(model.largest_trained for model in self.models))

    def _offloads(self, section: str) -> bool:
        """Tells whether the engine keeps that on the host. `section` is DeepSpeed's name for it."""
        zero: dict[str, Any] = (self.engine.deepspeed or {}).get("zero_optimization", {})
        asked = self.engine.offload or (zero.get(section) or {}).get("device") == "cpu"
        return asked and self.hardware.kind != "cpu"

    def _per_token(self, checkpointing: bool) -> tuple[int, int]:
        """Returns what the forward pass keeps, and what the backward pass needs beside that."""
        modes = [(model, checkpointing and model.can_checkpoint) for model in self.models]
        kept = sum(model.kept_per_token(on) for model, on in modes)
        return kept, max(model.backward_per_token(on) for model, on in modes)

    def _tokens_that_fit(self, checkpointing: bool) -> int:
        """Activations get half of the room. The rest is for what the plan cannot know."""
        taken = sum((self.resident | self._for_training(checkpointing)).values()) + self.models[0].logits(MAX_BUDGET)
        return max(0, self.hardware.capacity - taken) // 2 // sum(self._per_token(checkpointing))

    def _for_training(self, checkpointing: bool) -> Parts:
        """Returns what a pass holds whatever its size. FSDP gathers blocks in half precision, so none is cast."""
        policy, engine, gathered = self.models[0], self.engine, 0
        casts = sum(model.copies(checkpointing or engine.kind == "fsdp") for model in self.models)
        if engine.shards_weights:
            blocks = 2 * policy.largest_block if engine.reshard_after_forward else self._gathered_whole()
            gathered = policy.outside_blocks + blocks
            gathered += (policy.outside_blocks + policy.largest_block) * policy.trained // policy.weights  # gradients
        return {
            "gradients": self._gradients,
            "gathered weights": gathered,
            "copies of weights": casts + policy.head_copies(),
        }

    def _kept(self, sampling: Parts, phase: Parts) -> int:
        """CUDA graphs hold on to the cache and the weights' copies if those are small, and until memory runs out."""
        if self.hardware.kind != "cuda" or not self.samples_itself or self.models[0].run.padded:
            return 0
        size, room = sampling["KV cache"] + sampling["copies of weights"], self.hardware.capacity
        room -= sum(self.resident.values())
        return size if size <= min((room - self._gradients) // KEPT_SHARE, room - sum(phase.values())) else 0

    def _gathered_whole(self) -> int:
        policy = self.models[0]
        if self.engine.kind == "fsdp" and policy.run.half:
            return 2 * policy.parameters + policy.outside_blocks // 2
        return policy.weights

    def _for_sampling(self) -> Parts:
        """Returns what a rollout holds whatever its size."""
        policy, engine = self.models[0], self.engine
        whole = self.gathers or not engine.shards_weights
        gathered = self._gathered_whole() if whole else policy.outside_blocks + policy.largest_block
        casts = self.samples_itself and whole and not (engine.kind == "fsdp" and policy.run.half)
        return {
            "gathered weights": gathered if engine.shards_weights else 0,
            "copies of weights": policy.sampling_copies() if casts else 0,
            "vLLM": self.vllm_bytes if self.vllm_sleeps else 0,
        }

    def _decoding(self) -> Parts:
        """The sampler lets in as many rows as its cache has room for, and always one."""
        policy, rollout = self.models[0], self.workload.rollout
        assert rollout is not None
        sharing = 1 if policy.run.padded else rollout.group  # rows that have one copy of their prompt
        per_row = rollout.prompt_length / sharing + rollout.completion_length
        rows = max(1, min(rollout.prompts * rollout.group, MAX_ROWS[policy.run.device], self.cache_tokens // per_row))
        prompts = -(-rows // sharing) * rollout.prompt_length
        prefill = CPU_PREFILL if policy.run.device == "cpu" else PREFILL_BUDGETS * self.budget
        fed = prompts if policy.run.padded else min(prompts, max(prefill, rollout.prompt_length))
        return {
            "KV cache": int(prompts + rows * rollout.completion_length) * policy.cache_per_token,
            "activations": int(fed) * policy.block_per_token,
            "logits": policy.sampled_logits(int(rows)),
        }


def cache_tokens(model: Footprint, room: int) -> int:
    """The sampler's KV cache gets half of the `room` that weights and their copies leave."""
    share = max(0, room) // 2
    return max(1, (min(share, CPU_WORKING_BYTES) if model.run.device == "cpu" else share) // model.cache_per_token)
