"""Prompts to scored groups of completions: the first half of every online method."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trunkline import distributed
from trunkline.data.prompts import Prompt
from trunkline.engine.sampling import EVALUATING, TRAINING, settled
from trunkline.engine.timing import Stopwatch
from trunkline.rewards.calling import Completion, Rewards
from trunkline.rewards.table import RewardTable
from trunkline.rollout.episodes import Episode, EpisodeRunner, episode_metrics
from trunkline.sampling.sampler import Request
from trunkline.types import Floats, Sample, SamplingSpec


@dataclass(frozen=True)
class Rollout:
    samples: list[Sample]  # those to train on, group by group
    reward_table: RewardTable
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
class _Played:
    """Whole groups, sampled and judged."""

    episodes: list[Episode]
    reward_table: RewardTable
    records: list[dict[str, Any]]

    @classmethod
    def join(cls, parts: Sequence["_Played"]) -> "_Played":
        """In the order of asking."""
        episodes, records = [e for part in parts for e in part.episodes], [r for part in parts for r in part.records]
        order = np.argsort([record["group"] for record in records], kind="stable")
        reward_table = RewardTable.join([part.reward_table for part in parts]).take(order)
        return cls([episodes[row] for row in order], reward_table, [records[row] for row in order])


@dataclass(frozen=True)
class RolloutCollector:
    runner: EpisodeRunner
    spec: SamplingSpec
    rewards: Rewards
    seed: int
    version: Callable[[], int] = lambda: 0  # gives the version of the weights, which each sample records
    needs_logprobs: bool = True  # the sampler's, which may cost a pass over the rollout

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

        Each group is sampled and judged whole on one rank, and every rank gets the whole rollout. Every evaluation
        uses the same random numbers, so that two differ by the policy alone.
        """
        key = (self.seed, EVALUATING, 0) if evaluating else (self.seed, TRAINING, step)
        asked, parts, useless = list(prompts), list[_Played](), list[bool]()
        watch, version, mine, dealt = Stopwatch("reward"), self.version(), deque[int](), 0
        # Alone, a tied group is replaced while the rest decode. Several ranks first finish all that was asked.
        eager = refill is not None and distributed.world_size() == 1

        def play_on() -> _Played | None:
            for number in self._own(asked, group, dealt):
                play.submit(asked[number], group, (*key, number))
                mine.append(number)
            finished: dict[int, list[Episode]] = {}
            while mine and not (eager and finished and not play.has_finished_group):
                finished[mine.popleft()] = play.next_group()
            with watch("reward"):
                return self._judge(asked, finished) if finished else None

        with watch("sample"), self.runner.open(self.spec, version) as play:
            while len(useless) < len(asked):
                parts.append(_Played.join([part for part in distributed.run_and_gather(play_on) if part]))
                dealt = len(asked)
                for at, totals in enumerate(parts[-1].reward_table.totals.reshape(-1, group)):
                    samples = [episode.sample for episode in parts[-1].episodes[at * group :][:group]]
                    useless.append(refill is not None and refill.useless(totals, samples))
                    if refill and useless[-1] and len(asked) < len(prompts) + refill.most:
                        asked.append(refill.new_prompt(asked))
        metrics: dict[str, float] = {}
        played = _Played.join(parts)
        episodes, reward_table, records = played.episodes, played.reward_table, played.records

        kept = np.ones(len(asked), dtype=bool)
        if refill:  # the good groups, and tied ones only for the places that stayed empty
            tied = np.array(useless)
            kept[np.flatnonzero(tied)[: len(asked) - len(prompts)]] = False
            metrics |= {
                "dynamic_sample/resampled": float((~kept).sum()),
                "dynamic_sample/tied": float(tied[kept].sum()),
            }
        rows, others = np.flatnonzero(kept.repeat(group)), np.flatnonzero(~kept.repeat(group))
        samples = [episodes[row].sample for row in rows]
        if self.needs_logprobs:
            with watch("sample"):
                samples, measured = settled(self.runner.sampler, samples, self.spec, version)
            metrics |= measured
        metrics |= watch.metrics
        metrics["time/sample"] -= metrics["time/reward"]
        return Rollout(
            samples,
            reward_table.take(rows),
            [records[row] for row in rows],
            [records[row] | {"discarded": True} for row in others],
            reward_table.metrics | _length_metrics([e.sample for e in episodes]) | episode_metrics(episodes) | metrics,
        )

    def ahead(self, prompts: Sequence[Prompt], group: int, step: int) -> None:
        """Starts, on the weights of now, the rollout that will be asked for at `step`."""
        key = self.seed, TRAINING, step
        requests = [Request(prompts[number].ids, group, (*key, number)) for number in self._own(prompts, group)]
        self.runner.sampler.sample_ahead(requests, self.spec)

    def _own(self, asked: Sequence[Prompt], group: int, start: int = 0) -> list[int]:
        """This rank's groups, among those from `start` on."""
        costs = [len(prompt.ids) + group * self.spec.max_new_tokens for prompt in asked[start:]]
        return [
            number for number, owner in enumerate(distributed.assign_ranks(costs), start) if owner == distributed.rank()
        ]

    def _judge(self, asked: Sequence[Prompt], groups: dict[int, list[Episode]]) -> _Played:
        completions = [_completion(asked[number], number, one) for number, group in groups.items() for one in group]
        reward_table = self.rewards(completions)
        # The user's own objects stay on this rank.
        episodes = [replace(one, environment=None, infos={}) for group in groups.values() for one in group]
        return _Played(episodes, reward_table, [_record(one, reward_table, row) for row, one in enumerate(completions)])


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


def _record(completion: Completion, reward_table: RewardTable, row: int) -> dict[str, Any]:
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
        "reward": reward_table.totals[row],
        "rewards": {name: scores[row] for name, scores in reward_table.scores.items()},
        **(
            {"extra": {name: column[row] for name, column in reward_table.extras.items()}}
            if reward_table.extras
            else {}
        ),
    }


def _length_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    lengths = np.array([len(sample.targets) for sample in samples])
    stopped = np.array([sample.finish_reason == "stop" for sample in samples])
    metrics = {"completions/clipped_ratio": float(1 - stopped.mean())}
    terminated = lengths[stopped] if stopped.any() else np.zeros(1)
    for name, values in (("length", lengths), ("terminated_length", terminated)):
        metrics |= {f"completions/{how}_{name}": float(getattr(values, how)()) for how in ("mean", "min", "max")}
    return metrics
