"""Finds problems in how the model changes: in its gradient, KL and entropy, and in the trends of reward and loss."""

from collections.abc import Iterator

import numpy as np

from trunkline.report.completions import Selection
from trunkline.report.records import Run, Series
from trunkline.report.trouble import (
    MIN_TREND,
    MIN_WINDOW,
    Trouble,
    Window,
    best,
    early,
    has_risen,
    looks_solved,
    noise,
    recent,
    rise,
    width,
    window,
    with_value,
)


def learning_troubles(run: Run, selection: Selection) -> list[Trouble]:
    own = [*_kl(run), *_entropy(run, selection), *_reward_fell(run)] if run.samples else _loss_rose(run)
    return [*_skipped(run), *own, *_overfit(run)]


def _skipped(run: Run) -> Iterator[Trouble]:
    series = run["skipped_steps"]
    at = series.steps[np.diff(series.values, prepend=0) > 0]
    if len(at):
        precision = ", set bf16=False in place of float16" if run.config.get("dtype") == "float16" else ""
        yield Trouble(
            "Steps were skipped",
            f"The gradient was not finite on {len(at):,} of {run.step:,} steps, most recently on step {at[-1]:,}. "
            "Those updates were not applied.",
            f"Lower {with_value(run, 'learning_rate')}{precision}, and look for "
            f"very large {'rewards' if run.samples else 'losses'} around that step.",
        )


def _kl(run: Run) -> Iterator[Trouble]:
    """Reports a KL that has blown up. It uses medians, since the estimator has isolated spikes in any run."""
    series = run["kl"]  # per token, in every method
    per_completion = run["policy/kl"]
    target = run.options.get("target_kl")
    if len(series) < 2 * MIN_WINDOW:
        return
    now, size = recent(series), width(series)
    before = window(series, max(len(series) - 3 * size, 0), size)
    # A model that has learned a short answer is also far from the reference. But its KL rises together with the reward,
    # and then stays level.
    sudden = before.first > series.steps[0] and now.median > 10 * before.median
    if now.median > 10 or (now.median > 1 and (sudden or not has_risen(run["reward"]))):
        evidence = f"is {now.median:.3g} nats per token over {now}"
        if before.median < now.median / 1.5:
            evidence += f", up from {before.median:.3g} over {before}"
    elif (
        isinstance(target, int | float)
        and len(per_completion) >= MIN_TREND
        and recent(per_completion).median > 10 * target > 0
    ):
        kl = recent(per_completion).median
        evidence = f"is {kl:.3g} nats per completion over {now}, and target_kl is {target:g}"
    else:
        return
    yield Trouble(
        "The KL has blown up",
        f"The KL from the reference {evidence}. "
        "A model that has moved this far often writes nonsense or exploits the reward.",
        f"Read the latest completions. Resume from a checkpoint before the rise, with a lower "
        f"{with_value(run, 'learning_rate')} or a higher {_kl_weight(run)}.",
    )


def _kl_weight(run: Run) -> str:
    return with_value(run, "init_kl_coef" if "init_kl_coef" in run.options else "beta")


def _entropy(run: Run, selection: Selection) -> Iterator[Trouble]:
    series, reward = run["entropy"], run["reward"]
    if run.is_rft or len(series) < MIN_TREND or len(reward) < 2 * MIN_WINDOW:
        return
    now, start = recent(series), window(series, 0, MIN_WINDOW)
    level = recent(reward).mean
    if now.mean > min(0.1, start.mean / 10) or start.mean < 0.1:
        return
    # Entropy falls in any run that is solving its task, or has solved it.
    quarter = max(len(reward) // 4, MIN_WINDOW)
    rising = rise(reward.values[-2 * quarter : -quarter], reward.values[-quarter:], noise(reward.values), 2)
    if rising or looks_solved(run, selection, level):
        return
    bonus = "set entropy_coef or use_adaptive_entropy, or raise epsilon_high"
    yield Trouble(
        "Entropy has collapsed",
        f"It fell from {start.mean:.2g} to {now.mean:.2g} nats per token by {now}, and the reward has stalled at "
        f"{level:.3g}. The model gives nearly the same answer each time, so it cannot find a better one.",
        f"Resume from a checkpoint before the fall. Lower {with_value(run, 'learning_rate')}, raise {_kl_weight(run)}"
        + (f", {bonus}." if "entropy_coef" in run.options else f", or raise {with_value(run, 'temperature')}."),
    )


def _reward_fell(run: Run) -> Iterator[Trouble]:
    series, spread = run["reward"], run["reward_std"]
    if len(series) < MIN_TREND or not len(spread):
        return
    now, top = recent(series), best(series, width(series), 1)
    if rise(now.values, top.values, noise(series.values), 6) and top.mean - now.mean > np.quantile(spread.values, 0.9):
        yield Trouble(
            "The reward has fallen",
            f"It was {top.mean:.3g} over {top}, and is {now.mean:.3g} over {now}.",
            f"Unless the later prompts are harder, resume from a checkpoint near step {top.last:,} with a lower "
            f"{with_value(run, 'learning_rate')}, and compare the completions before and after the fall.",
        )


def _loss_rose(run: Run) -> Iterator[Trouble]:
    series = run["loss"]
    if len(series) < MIN_TREND:
        return
    now, start = recent(series), early(series)
    if now.median > 1.5 * start.median > 0 and rise(start.values, now.values, noise(series.values)):
        yield Trouble(
            "The loss is rising",
            f"It was {start.median:.3g} over {start}, and is {now.median:.3g} over {now}.",
            f"Lower {with_value(run, 'learning_rate')} or raise {with_value(run, 'warmup_steps')}. If the rows are "
            "not shuffled, the later ones may only be harder.",
        )


def _overfit(run: Run) -> Iterator[Trouble]:
    evaluated = run.evaluated()
    metric, sign = ("reward", 1) if run.samples else ("loss", -1)
    for name in evaluated.get(metric, {}).values():
        spread = run[f"{name}_std"] if len(run[f"{name}_std"]) else run["reward_std"]
        windows = _best_and_worse(run[name], sign, spread.values.mean() if len(spread) else None)
        if not windows:
            continue
        top, now = windows
        train = run[metric]
        reach = max((now.last - top.last) / 3, 1)
        before, after = train.between(top.last - reach, top.last + reach), train.between(now.last - reach, now.last)
        if not rise(sign * before, sign * after, noise(train.values), 2):
            continue
        keep = f"load_best_model_at_end with metric_for_best_model={name}" if name.startswith("eval_") else "save_best"
        keep = "load_best_model_at_end" if run.options.get("load_best_model_at_end") else keep
        yield Trouble(
            "Training reward is rising while evaluation falls"
            if run.samples
            else "Training loss is falling while evaluation loss rises",
            f"{name} went from {top.mean:.3g} at {top} to {now.mean:.3g} at {now}, while the training {metric} went "
            f"from {before.mean():.3g} to {after.mean():.3g}.",
            f"The best model is near step {top.last:,}, and {keep} keeps it. "
            + (
                "The model may be memorising prompts or gaming the reward: read its best completions, and add data."
                if run.samples
                else "The model is memorising its rows: add data, or lower num_train_epochs or max_steps."
            ),
        )


def _best_and_worse(series: Series, sign: int, spread: float | None) -> tuple[Window, Window] | None:
    """Returns an evaluation's best window and its latest one, if the latest is clearly worse.

    `spread` is the standard deviation of a reward, and None for a loss.
    """
    if len(series) < 3:
        return None
    size = min(max(len(series) // 6, 1), 10)
    top, now = best(series, size, sign), window(series, len(series) - size, size)
    floor = 0.03 * abs(top.mean) if spread is None else 0.2 * spread
    worse = sign * (top.mean - series.between(top.last, now.last))
    if len(worse) < 3 or worse[-2] <= floor / 2 or worse[-1] <= floor:
        return None
    # A short series has too few points to estimate its noise. A fall then counts if it is steady and large.
    steady = (np.diff(worse) > 0).all() and (spread is None or worse[-1] > (1.5 if len(worse) > 3 else 2.5) * floor)
    standard_errors = 2 if spread is None else 3 + 6 / (len(series) - 2)
    is_significant = rise(sign * now.values, sign * top.values, noise(series.values), standard_errors)
    return (top, now) if steady or is_significant else None
