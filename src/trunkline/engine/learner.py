"""Turns one `Update` into one optimizer step. No other code touches the optimizer."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor

from trunkline import distributed
from trunkline.config.training import TrainingConfig
from trunkline.engine.optim import build_optimizer, build_scheduler, fit_optimizer, unstepped
from trunkline.engine.strategies.single import Strategy
from trunkline.errors import TrunklineError, first_line
from trunkline.maths.stats import Stat, Stats, merge, on_host, resolve
from trunkline.methods.method import Update
from trunkline.model.memory import is_out_of_memory, within_memory
from trunkline.model.modes import repeating_dropout, training_mode
from trunkline.model.policy import Policy
from trunkline.model.probe import probe_samples
from trunkline.train.resume import random_state, restore_random_state
from trunkline.tree.batch import Batch

Results = list[tuple[Tensor, Stats]]  # each micro-batch's loss and statistics, which are read only after the last
_TOTAL = "summed loss"  # its name among the statistics


class Learner:
    """Every rank is given the same update, and takes its share of the tokens."""

    def __init__(
        self, policy: Policy, engine: Strategy, args: TrainingConfig, optimizer: Any = None, scheduler: Any = None
    ) -> None:
        self.policy, self.engine, self.args, self.scaler = policy, engine, args, engine.scaler
        if engine.plan.schedule and scheduler is not None:
            raise TrunklineError("A scheduler is given both in optimizers= and in deepspeed=. Give one.")
        if optimizer is not None:
            engine.adopt(optimizer)
        self.weights = [weight for weight in policy.parameters() if weight.requires_grad]
        self._own_optimizer, self._own_scheduler = optimizer is None, scheduler is None
        self.optimizer: Any = optimizer or build_optimizer(args, policy)
        self.scheduler: Any = scheduler
        fit_optimizer(self.optimizer, scheduler, self.weights, policy.heads)
        self._unstepped = unstepped(self.optimizer, self.weights)
        self.trained: Sequence[Batch] = ()  # this rank's micro-batches of the latest update
        engine.attach(self.optimizer)

    def begin(self, total_steps: int | None, step: int = 0, state: dict[str, Any] | None = None) -> None:
        """Puts the optimizer and the schedule where they stood after `step` updates."""
        self.discard_gradient()
        if self._own_optimizer and self._own_scheduler:
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"] = self.args.learning_rate
        if state is not None:
            self._restore(state)
        if self._own_scheduler:
            # Built anew, so that a resume with more steps or another rate follows the options as they now stand.
            self.scheduler = build_scheduler(self.args, self.optimizer, total_steps, self.engine.plan)
            self.scheduler.last_epoch = self.scheduler.last_batch_iteration = step - 1  # the second is DeepSpeed's
            self._advance_schedule()

    def step(self, update: Update, dropout: bool, before_step: Callable[[], None]) -> tuple[dict[str, float], bool]:
        """The update's metrics, and whether it was applied. A gradient that is not finite never is."""
        random, scaler = random_state(self.policy.device), self.scaler

        def attempt() -> tuple[dict[str, float], bool]:
            metrics = self.accumulate(update, dropout, random)
            metrics["learning_rate"] = float(self.optimizer.param_groups[0]["lr"])
            metrics["grad_norm"], applied = self._apply(before_step)
            return metrics, applied

        metrics, applied = attempt()
        if not applied and math.isfinite(metrics["loss"]):  # under fp16, the loss scale may have been too high
            for _ in scaler.backing_off():
                self._rewind(random)
                metrics, applied = attempt()
                if applied:
                    break
        if scaler.enabled:
            metrics["loss_scale"] = scaler.value
            scaler.count_update()
        self._advance_schedule()
        return metrics, applied

    def accumulate(self, update: Update, dropout: bool, random: dict[str, Any]) -> dict[str, float]:
        """Leaves the gradient of the update's loss on the weights. `random` is the generators' present state."""
        policy = self.policy
        plan = partial(policy.batches, update.samples, update.together, mine=True)

        def undo() -> None:
            if type(self.engine) is not Strategy:  # its hooks, and the other ranks, are in the middle of a pass
                raise TrunklineError(
                    f"Out of memory in an update, which cannot be made again under DDP, FSDP or DeepSpeed. Resume "
                    f"with max_tokens_per_microbatch={max(policy.budget // 2, 1)}, or gradient_checkpointing=True."
                )
            self._rewind(random)

        results = within_memory(policy, plan, partial(self._passes, update, dropout), undo)
        return _summary(results, update.count or 1.0, update.stats)

    def _apply(self, before_step: Callable[[], None]) -> tuple[float, bool]:
        try:
            return self.engine.step(self.weights, before_step)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise TrunklineError(
                "Out of memory in the optimizer's step, which smaller micro-batches would not help. Try a LoRA "
                "adapter, optim='paged_adamw_8bit' or 'adafactor', or sharding with fsdp or deepspeed."
            ) from error

    def _rewind(self, random: dict[str, Any]) -> None:
        """Prepares to compute an update again, with the same dropout."""
        self.discard_gradient()
        restore_random_state(random, self.policy.device)

    def _passes(self, update: Update, dropout: bool, batches: list[Batch]) -> Results:
        policy, count, results = self.policy, update.count or 1.0, Results()
        self.trained = batches
        references = self._reference_ahead(update, batches)
        most = _agree(update, len(batches))
        passes = max(most if self.engine.needs_lockstep else len(batches), 1)

        def loss(batch: Batch, reference: Tensor | None) -> Tensor:
            scores = policy(batch, update.temperature, update.reference if reference is None else None)
            part = update.loss(scores if reference is None else replace(scores, reference=reference))
            results.append((part.total.detach(), part.stats))
            return part.total * (distributed.world_size() / count)  # the engines average over the ranks

        with torch.enable_grad(), training_mode(policy, True, dropout=dropout), policy.use_fast_layers():
            for number, (batch, reference) in enumerate(zip(batches, references, strict=True), 1):
                with policy.running(batch), repeating_dropout(policy.device):
                    self.engine.backward(partial(loss, batch, reference), number == passes)
        for number in range(len(batches) + 1, passes + 1):
            self._idle_pass(number == passes)
        return results

    def measure(self, updates: Iterable[Update]) -> dict[str, float]:
        """The loss and statistics of all of `updates` taken as one, without dropout or gradients."""
        count, stats, metrics, results = 0.0, Stats(), dict[str, float](), Results()
        for update in updates:
            count, stats, metrics = count + update.count, merge([stats, update.stats]), metrics | update.metrics
            plan = partial(self.policy.batches, update.samples, update.together, mine=True)
            read = partial(
                self.policy.read, use=update.loss, temperature=update.temperature, reference=update.reference
            )
            results += [(loss.total, loss.stats) for loss in within_memory(self.policy, plan, read)]
            _agree(update, 0)
        return _summary(results, count or 1.0, stats) | metrics

    def _reference_ahead(self, update: Update, batches: list[Batch]) -> Sequence[Tensor | None]:
        """Each batch's [N] reference log-probs, since sharded weights cannot be swapped inside an engine's forward."""
        if not (update.reference and self.policy.gathered_model):
            return [None] * len(batches)
        with update.reference():
            return self.policy.read(batches, lambda scores: scores.logprobs, update.temperature)

    def _idle_pass(self, last: bool = True) -> None:
        """Adds zero to every gradient. A rank with no work then keeps step, and an update with none is still made."""
        policy = self.policy
        [batch] = policy.batches(probe_samples(policy.inference_policy)[-1:])

        def nothing() -> Tensor:
            scores = policy(batch)
            return 0 * sum((values.sum() for values in scores.heads.values()), scores.logprobs.sum())

        with torch.enable_grad(), training_mode(policy, True, dropout=False), policy.running(batch):
            self.engine.backward(nothing, last)

    def discard_gradient(self) -> None:
        self.engine.discard_gradient()
        for weight in self._unstepped:
            weight.grad = None

    def state(self) -> dict[str, Any]:
        return {
            "optimizer": self.engine.optimizer_state(),
            "scheduler": None if self._own_scheduler else self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def check_state(self, state: dict[str, Any]) -> None:
        """Refuses the state of an optimizer over other weights, since its entries are matched by their position."""
        stored, own = (
            sum(len(group["params"]) for group in one["param_groups"])
            for one in (state["optimizer"], self.engine.optimizer_state())
        )
        if stored != own:
            raise TrunklineError(
                f"The checkpoint was written for another model or adapter: its optimizer has {stored:,} tensors, and "
                f"this run's has {own:,}. Resume with the target_modules, num_layers_unfrozen and optimizer that the "
                "run began with."
            )

    def _restore(self, state: dict[str, Any]) -> None:
        stored = state["optimizer"]
        if self._own_optimizer:  # its settings come from the options
            stored = stored | {"param_groups": self.engine.optimizer_state()["param_groups"]}
        try:
            self.engine.load_optimizer_state(stored, self._idle_pass)
        except (ValueError, KeyError) as error:
            raise TrunklineError(f"The checkpoint was written by another optimizer ({first_line(error)}).") from error
        if not self._own_scheduler and state["scheduler"] is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        self.scaler.load_state_dict(state["scaler"])

    def _advance_schedule(self) -> None:
        with warnings.catch_warnings():  # a skipped step or a resume advances it with no optimizer step before
            warnings.filterwarnings("ignore", message=".*`lr_scheduler.step..`")
            self.scheduler.step()


def _agree(update: Update, passes: int) -> int:
    """Checks that the ranks hold the same update, and gives the most passes that any has to make."""
    digest = xxhash.xxh3_64()
    for sample in update.samples if distributed.world_size() > 1 else ():
        digest.update(sample.ids.tobytes())
    everyone = distributed.gather((digest.intdigest(), passes))
    if len({rows for rows, _ in everyone}) > 1:
        raise TrunklineError(
            "The ranks hold different rows for one update. Give each the same whole data set, in the same order: "
            "trunkline deals the rows out itself."
        )
    return max(passes for _, passes in everyone)


def _summary(results: Results, count: float, known: Stats) -> dict[str, float]:
    mine = on_host([{_TOTAL: Stat("sum", total), **stats} for total, stats in results])
    everyone = [stats for share in distributed.gather(mine) for stats in share]
    metrics = resolve(merge([known, *everyone]))
    return {"loss": metrics.pop(_TOTAL, 0.0) / count, **metrics}
