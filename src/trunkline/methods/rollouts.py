"""Prompts to scored groups of completions: the first half of every online method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trunkline.data.prompts import Prompt
from trunkline.methods.method import timed
from trunkline.rewards.calling import Completion, Rewards
from trunkline.rewards.judged import Judged
from trunkline.rollout.episodes import Episode, Player, episode_metrics
from trunkline.sample import Floats, Sample, SamplingSpec

GAP = "sampling/sampling_logp_difference"  # between the log-probs of sampler and trainer
TRAINING, GENERATING, EVALUATING = 0, 1, 2  # separate streams of random numbers


@dataclass(frozen=True)
class Rollout:
    samples: list[Sample]  # those to train on, group by group
    judged: Judged
    records: list[dict[str, Any]]  # one for each of them
    discarded: list[dict[str, Any]]  # and for each that dynamic sampling left out
    metrics: dict[str, float]  # of both together, or the filter would hide how the policy is doing


@dataclass(frozen=True)
class Refill:
    """DAPO's dynamic sampling (Yu et al., 2025): up to `most` useless groups are replaced while the rest decode."""

    spare: Callable[[], Prompt]
    most: int
    useless: Callable[[Floats, Sequence[Sample]], bool]  # given a group's totals and samples

    def new_prompt(self, asked: Sequence[Prompt]) -> Prompt:
        """One that this rollout has not seen, if the data has one."""
        seen = {prompt.where for prompt in asked}
        return next((p for p in (self.spare() for _ in seen) if p.where not in seen), None) or self.spare()


@dataclass(frozen=True)
class Rollouts:
    player: Player
    spec: SamplingSpec
    rewards: Rewards
    seed: int

    def __call__(
        self,
        prompts: Sequence[Prompt],
        group: int,
        step: int,
        *,
        evaluating: bool = False,
        refill: Refill | None = None,
    ) -> Rollout:
        """Groups are judged in the order of asking, so which prompts are drawn does not depend on scheduling.

        Every evaluation uses the same random numbers, so that two differ by the policy alone.
        """
        key = (self.seed, EVALUATING, 0) if evaluating else (self.seed, TRAINING, step)
        asked, episodes, completions, verdicts = list(prompts), list[Episode](), list[Completion](), list[Judged]()
        metrics, useless = {"time/reward": 0.0}, list[bool]()
        with timed(metrics, "sample"), self.player.open(self.spec, step) as play:
            for number, prompt in enumerate(asked):
                play.submit(prompt, group, (*key, number))
            for number, prompt in enumerate(asked):  # which grows
                episodes += play.next_group()
                completions += [_completion(prompt, number, episode) for episode in episodes[-group:]]
                if refill and not play.has_finished_group:  # all that are ready are judged in one call
                    start = len(useless) * group
                    with timed(metrics, "reward"):
                        verdicts.append(self.rewards(completions[start:]))
                    for at, totals in enumerate(verdicts[-1].totals.reshape(-1, group)):
                        useless.append(
                            refill.useless(totals, [e.sample for e in episodes[start + at * group :][:group]])
                        )
                        if useless[-1] and len(asked) < len(prompts) + refill.most:
                            asked.append(refill.new_prompt(asked))
                            play.submit(asked[-1], group, (*key, len(asked) - 1))
        metrics["time/sample"] -= metrics["time/reward"]
        with timed(metrics, "reward"):
            judged = Judged.join(verdicts) if refill else self.rewards(completions)

        kept = np.ones(len(asked), dtype=bool)
        if refill:  # the good groups, and tied ones only for the places that stayed empty
            tied = np.array(useless)
            kept[np.flatnonzero(tied)[: len(asked) - len(prompts)]] = False
            metrics |= {
                "dynamic_sample/resampled": float((~kept).sum()),
                "dynamic_sample/tied": float(tied[kept].sum()),
            }
        rows, others = np.flatnonzero(kept.repeat(group)), np.flatnonzero(~kept.repeat(group))
        return Rollout(
            [episodes[row].sample for row in rows],
            judged.take(rows),
            [_record(completions[row], judged, row) for row in rows.tolist()],
            [_record(completions[row], judged, row) | {"discarded": True} for row in others.tolist()],
            judged.metrics | _length_metrics([e.sample for e in episodes]) | episode_metrics(episodes) | metrics,
        )


def _completion(prompt: Prompt, group: int, episode: Episode) -> Completion:
    return Completion(
        episode.prompt or prompt.content,
        episode.reply,
        episode.ids,
        prompt.columns,
        prompt.where,
        group,
        episode.sample.finish_reason,
        episode.turn_ids,
        episode.environment,
        episode.reward,
        episode.infos,
    )


def _record(completion: Completion, judged: Judged, row: int) -> dict[str, Any]:
    """A line of completions.jsonl. A reply of one plain message is stored as its text."""
    reply = completion.reply
    plain = (
        not isinstance(reply, str)
        and len(reply) == 1
        and not any(map(reply[0].get, ("tool_calls", "reasoning_content")))
    )
    return {
        "group": completion.group,
        "row": completion.where,
        "prompt": completion.prompt,
        "completion": reply[0]["content"] if plain else reply,
        "finish_reason": completion.finish_reason,
        "reward": judged.totals[row],
        "rewards": {name: scores[row] for name, scores in judged.scores.items()},
        **({"extra": {name: column[row] for name, column in judged.extras.items()}} if judged.extras else {}),
    }


def _length_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    lengths = np.array([len(sample.targets) for sample in samples])
    stopped = np.array([sample.finish_reason == "stop" for sample in samples])
    metrics = {"completions/clipped_ratio": float(1 - stopped.mean())}
    terminated = lengths[stopped] if stopped.any() else np.zeros(1)
    for name, values in (("length", lengths), ("terminated_length", terminated)):
        metrics |= {f"completions/{how}_{name}": float(getattr(values, how)()) for how in ("mean", "min", "max")}
    return metrics
