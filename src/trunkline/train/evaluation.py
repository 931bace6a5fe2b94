"""Running a method's loss over held-out data, and telling which evaluation was the best."""

import time
from collections.abc import Callable, Iterable, Mapping

from transformers import TrainerState

from trunkline.config.training import EvaluationOptions
from trunkline.engine.learner import Learner
from trunkline.errors import TrunklineError, suggest
from trunkline.methods.method import Update
from trunkline.train.resume import random_state, restore_random_state

# Metric prefix, such as "eval" -> the set as updates, given the steps made so far
EvalSets = Mapping[str, Callable[[int], Iterable[Update]]]


def evaluate(learner: Learner, sets: EvalSets, step: int) -> dict[str, float]:
    """Training goes on afterwards as if this had not run."""
    metrics, device = dict[str, float](), learner.policy.device
    before = random_state(device)
    try:
        for prefix, updates in sets.items():
            start = time.perf_counter()
            measured = learner.measure(updates(step)) | {"runtime": time.perf_counter() - start}
            metrics |= {f"{prefix}_{name}": value for name, value in measured.items()}
    finally:
        restore_random_state(before, device)
    return metrics


def note_if_best(args: EvaluationOptions, state: TrainerState, metrics: Mapping[str, float]) -> bool:
    if not args.metric_for_best_model:
        return False
    name = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    if name not in metrics:
        raise TrunklineError(
            f"metric_for_best_model={args.metric_for_best_model!r} is not among the evaluation's metrics: "
            f"{', '.join(metrics)}.{suggest(name, metrics)}"
        )
    value, best, sign = metrics[name], state.best_metric, 1 if args.greater_is_better else -1
    if improved := value == value and (best is None or sign * value > sign * best):
        state.best_metric, state.best_global_step = value, state.global_step
    return improved
