"""Turns one `Update` into one optimizer step. No other code touches the optimizer."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from trunkline import ranks
from trunkline.config.training import TrainingConfig
from trunkline.errors import TrunklineError, first_line
from trunkline.maths.stats import Stats, merge, resolve
from trunkline.methods.method import Update
from trunkline.model.modes import training_mode
from trunkline.model.policy import Policy
from trunkline.run.optim import build_optimizer, build_scheduler


class Learner:
    def __init__(self, policy: Policy, args: TrainingConfig, optimizer: Any = None, scheduler: Any = None) -> None:
        self.policy, self.args = policy, args
        self.weights = [weight for weight in policy.parameters() if weight.requires_grad]
        self._own_optimizer, self._own_scheduler = optimizer is None, scheduler is None
        self.optimizer: Any = optimizer or build_optimizer(args, policy)
        self.scheduler: Any = scheduler
        self.scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise TrunklineError("optimizers=: ReduceLROnPlateau is not supported. A schedule must follow the steps.")
        stepped = {id(weight) for group in self.optimizer.param_groups for weight in group["params"]}
        if not stepped & set(map(id, self.weights)):
            raise TrunklineError(
                "The optimizer in optimizers= holds none of the weights being trained. Build it from the model that "
                "you pass, after any adapter is added."
            )
        if heads := [
            weight for weight in policy.heads.parameters() if weight.requires_grad and id(weight) not in stepped
        ]:
            if scheduler is not None:
                raise TrunklineError(
                    "A scheduler in optimizers= cannot know this method's heads. Pass the optimizer alone, and set "
                    "lr_scheduler_type."
                )
            self.optimizer.add_param_group({"params": heads, "lr": self.optimizer.param_groups[0]["lr"]})
            stepped |= set(map(id, heads))
        self._unstepped = [weight for weight in self.weights if id(weight) not in stepped]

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
            self.scheduler = build_scheduler(self.args, self.optimizer, total_steps)
            self.scheduler.last_epoch = step - 1
            self._advance_schedule()

    def step(self, update: Update, dropout: bool, before_step: Callable[[], None]) -> tuple[dict[str, float], bool]:
        """The update's metrics, and whether it was applied. A gradient that is not finite never is."""
        metrics = self.accumulate(update, dropout)
        self.scaler.unscale_(self.optimizer)
        total = torch.nn.utils.get_total_norm([w.grad for w in self.weights if w.grad is not None])
        metrics |= {"grad_norm": float(total), "learning_rate": float(self.optimizer.param_groups[0]["lr"])}
        if applied := math.isfinite(metrics["grad_norm"]):
            if self.args.max_grad_norm and metrics["grad_norm"] > self.args.max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(self.weights, self.args.max_grad_norm, total)
            before_step()
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self._advance_schedule()
        return metrics, applied

    def accumulate(self, update: Update, dropout: bool) -> dict[str, float]:
        """Leaves the gradient of the update's loss on the weights."""
        count = sum(ranks.gather(update.count)) or 1.0
        total, stats, batches = 0.0, [update.stats], self.policy.batches(update.samples, update.together)
        with torch.enable_grad(), training_mode(self.policy, True, dropout=dropout):
            for batch in batches:
                with self.policy.running(batch):
                    loss = update.loss(self.policy(batch, update.temperature, update.reference))
                    self.scaler.scale(loss.total / count).backward()
                total += float(loss.total.detach()) / count
                stats.append(loss.stats)
        if not batches:  # the optimizer still steps, as it would on a computed gradient of zero
            self.scaler.scale(torch.zeros((), device=self.policy.device))
            for weight in self.weights:
                weight.grad = torch.zeros_like(weight)
        return {"loss": total, **resolve(merge(stats))}

    @torch.no_grad()
    def measure(self, updates: Iterable[Update]) -> dict[str, float]:
        """The loss and statistics of all of `updates` taken as one, without dropout or gradients."""
        total, count, stats, metrics = 0.0, 0.0, Stats(), dict[str, float]()
        with training_mode(self.policy, False):
            for update in updates:
                count, stats, metrics = count + update.count, merge([stats, update.stats]), metrics | update.metrics
                for batch in self.policy.batches(update.samples, update.together):
                    with self.policy.running(batch):
                        loss = update.loss(self.policy(batch, update.temperature, update.reference))
                    total, stats = total + float(loss.total), merge([stats, loss.stats])
        return {"loss": total / (count or 1.0), **resolve(stats), **metrics}

    @property
    def finding_scale(self) -> bool:
        """Under fp16, overflows are how the loss scale finds its level."""
        return self.scaler.is_enabled() and self.scaler.get_scale() > 1

    def discard_gradient(self) -> None:
        self.optimizer.zero_grad()
        for weight in self._unstepped:
            weight.grad = None

    def state(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": None if self._own_scheduler else self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        stored = state["optimizer"]
        if self._own_optimizer:  # its settings come from the options
            stored = stored | {"param_groups": self.optimizer.state_dict()["param_groups"]}
        try:
            self.optimizer.load_state_dict(stored)
        except (ValueError, KeyError) as error:
            raise TrunklineError(f"The checkpoint was written by another optimizer ({first_line(error)}).") from error
        if not self._own_scheduler and state["scheduler"] is not None:
            self.scheduler.load_state_dict(state["scheduler"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _advance_schedule(self) -> None:
        with warnings.catch_warnings():  # a skipped step or a resume advances it with no optimizer step before
            warnings.filterwarnings("ignore", message=".*`lr_scheduler.step..`")
            self.scheduler.step()
