"""Saves and reads the sampling settings of an ILQL model, and samples with the guidance of its heads."""

import json
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from pathlib import Path

from trunkline._util.files import GUIDANCE
from trunkline._util.notices import notice
from trunkline.config.ilql import GuidanceOptions, ILQLConfig
from trunkline.errors import TrunklineError, first_line
from trunkline.methods.ilql import RewardScale
from trunkline.model.heads import guided_scores, ilql_heads, load_heads, stored_q_heads
from trunkline.model.loading import ModelSource
from trunkline.model.policy import Policy
from trunkline.sampling.sampler import LogitsHook, Sampler, Stream
from trunkline.types import SamplingSpec

FORMAT = 1


@dataclass(frozen=True)
class Saved:
    """The settings that were saved with an ILQL model."""

    sampling: GuidanceOptions
    scale: RewardScale
    two_qs: bool


def save(folder: Path, config: ILQLConfig, scale: RewardScale) -> None:
    sampling = {field.name: getattr(config, field.name) for field in fields(GuidanceOptions)}
    content = {"format": FORMAT, "sampling": sampling, "reward_scale": asdict(scale)}
    (folder / GUIDANCE).write_text(json.dumps(content, indent=2) + "\n")


def read(source: ModelSource) -> Saved | None:
    """Returns the saved settings, or None if the model was saved without Q heads."""
    if not (source.heads_folder and (count := stored_q_heads(source.heads_folder))):
        return None
    path = source.heads_folder / GUIDANCE
    try:
        content = json.loads(path.read_text())
        return Saved(GuidanceOptions(**content["sampling"]), RewardScale(**content["reward_scale"]), count == 2)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TrunklineError(
            f"{source.name} holds ILQL's heads, and {path} cannot be read ({first_line(error)})."
        ) from error


def as_saved(sampler: Sampler, policy: Policy, source: ModelSource, top_k: int | None) -> Sampler:
    """Wraps `sampler` in ILQL's guidance if the model has saved Q heads. A `top_k` of 0 means the saved value."""
    if (saved := read(source)) is None or source.heads_folder is None:
        return sampler
    policy.heads.update({name: head.to(policy.device) for name, head in ilql_heads(policy, saved.two_qs).items()})
    load_heads(policy.heads, source.heads_folder)
    beta = saved.sampling.advantage_beta
    top_k = max(top_k or saved.sampling.top_k or 0, 0)
    notice(f"Sampling is guided by the ILQL heads in {source.name}, with advantage_beta={beta:g} and top_k={top_k}.")
    return _Guided(sampler, partial(guided_scores, policy.heads, beta), top_k)


class _Guided(Sampler):
    def __init__(self, sampler: Sampler, hook: LogitsHook, top_k: int) -> None:
        self.sampler, self.hook, self.top_k, self.decoder_start = sampler, hook, top_k, sampler.decoder_start

    def open(
        self, spec: SamplingSpec, hook: LogitsHook | None = None, span: int | None = None
    ) -> AbstractContextManager[Stream]:
        assert hook is None
        return self.sampler.open(replace(spec, top_k=spec.top_k or self.top_k), self.hook, span)
