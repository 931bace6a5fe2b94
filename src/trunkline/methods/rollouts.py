"""Prompts to scored groups of completions: the first half of every online method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trunkline.data.prompts import Prompt
from trunkline.data.render import Renderer
from trunkline.methods.method import timed
from trunkline.rewards.calling import Completion, Judged, Rewards
from trunkline.rollout.sampler import Request, Sampler
from trunkline.sample import Sample, SamplingSpec

GAP = "sampling/sampling_logp_difference"  # between the log-probs of sampler and trainer


@dataclass(frozen=True)
class Rollout:
    samples: list[Sample]  # group by group
    judged: Judged
    metrics: dict[str, float]
    records: list[dict[str, Any]]


@dataclass(frozen=True)
class Rollouts:
    sampler: Sampler
    spec: SamplingSpec
    renderer: Renderer
    rewards: Rewards
    seed: int

    def __call__(self, prompts: Sequence[Prompt], group: int, step: int) -> Rollout:
        metrics: dict[str, float] = {}
        requests = [Request(prompt.ids, group, (self.seed, 0, step, at)) for at, prompt in enumerate(prompts)]
        with timed(metrics, "sample"):
            samples = [sample for siblings in self.sampler.sample(requests, self.spec, step) for sample in siblings]
        texts = [reply_text(sample, self.renderer) for sample in samples]
        completions = [
            _completion(prompts[index // group], sample, text)
            for index, (sample, text) in enumerate(zip(samples, texts, strict=True))
        ]
        with timed(metrics, "reward"):
            judged = self.rewards(completions)
        records = [
            {
                "group": index // group,
                "row": completion.where,
                "prompt": completion.prompt,
                "completion": texts[index],
                "finish_reason": samples[index].finish_reason,
                "reward": judged.totals[index],
                "rewards": {name: scores[index] for name, scores in judged.scores.items()},
                **({"extra": {name: row[index] for name, row in judged.extras.items()}} if judged.extras else {}),
            }
            for index, completion in enumerate(completions)
        ]
        return Rollout(samples, judged, judged.metrics | _length_metrics(samples) | metrics, records)


def reply_text(sample: Sample, renderer: Renderer) -> str:
    ids = sample.target_ids
    return renderer.text(ids[:-1] if ids[-1] in renderer.stop_ids else ids)


def _completion(prompt: Prompt, sample: Sample, text: str) -> Completion:
    reply = text if isinstance(prompt.content, str) else [{"role": "assistant", "content": text}]
    return Completion(prompt.content, reply, sample.target_ids, prompt.columns, prompt.where)


def _length_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    lengths = np.array([len(sample.targets) for sample in samples])
    stopped = np.array([sample.finish_reason == "stop" for sample in samples])
    metrics = {"completions/clipped_ratio": float(1 - stopped.mean())}
    for name, values in (
        ("length", lengths),
        ("terminated_length", lengths[stopped] if stopped.any() else np.zeros(1)),
    ):
        metrics |= {f"completions/{how}_{name}": float(getattr(values, how)()) for how in ("mean", "min", "max")}
    return metrics
