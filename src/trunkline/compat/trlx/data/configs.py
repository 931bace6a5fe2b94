"""`TRLConfig` and its sections, with trlX's fields and defaults."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from trunkline._util.redact import redact, remember_text
from trunkline.compat.trlx.data.method_configs import Section, get_method
from trunkline.config import parsing
from trunkline.errors import TrunklineError, first_line, suggest

__all__ = ["ModelConfig", "OptimizerConfig", "SchedulerConfig", "TRLConfig", "TokenizerConfig", "TrainConfig"]


@dataclass
class ModelConfig(Section):
    model_path: Any  # a name, a folder, or a transformers config to start from random weights
    model_arch_type: str = "causal"
    num_layers_unfrozen: int = -1
    peft_config: Any = None
    model_extra_configs: dict[str, Any] = field(default_factory=dict)


@dataclass
class TokenizerConfig(Section):
    tokenizer_path: str
    padding_side: str = "left"
    truncation_side: str = "right"
    tokenizer_extra_configs: dict[str, Any] = field(default_factory=dict)


@dataclass
class OptimizerConfig(Section):
    name: str
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class SchedulerConfig(Section):
    name: str
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class TrainConfig(Section):
    total_steps: int
    seq_length: int
    epochs: int
    batch_size: int
    checkpoint_interval: int
    eval_interval: int
    pipeline: str
    trainer: str
    trainer_kwargs: dict[str, Any] = field(default_factory=dict)  # options of trunkline's own config
    project_name: str = "trlx"
    run_name: str | None = None
    entity_name: str | None = None
    group_name: str | None = None
    checkpoint_dir: str = "ckpts"
    rollout_logging_dir: str | None = None
    save_best: bool = True
    save_optimizer: bool = True
    resume_from_checkpoint: str | None = None
    tracker: str | None = "wandb"
    logging_dir: str | None = None
    tags: list[str] | None = field(default_factory=list)
    seed: int = 1000
    minibatch_size: int | None = None
    reward_only_in_main_process: bool = True


_YAML_HINTS = {
    "model": {"model_path": str, "model_extra_configs": dict[str, Any]},
    "tokenizer": TokenizerConfig,
    "train": TrainConfig,
}


@dataclass
class TRLConfig(Section):
    method: Any
    model: ModelConfig
    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    tokenizer: TokenizerConfig
    train: TrainConfig

    @classmethod
    def load_yaml(cls, yml_fp: str | os.PathLike[str]) -> "TRLConfig":
        text = Path(yml_fp).read_text(encoding="utf-8")
        remember_text(text)
        try:
            values = parsing.load(text, _YAML_HINTS)
        except (yaml.YAMLError, ValueError) as error:  # not chained, since it quotes the line, which may hold a secret
            mark = getattr(error, "problem_mark", None)
            line = f", line {mark.line + 1}," if mark else ""
            raise TrunklineError(f"{yml_fp}{line} is not valid YAML ({first_line(error)}).") from None
        return cls.from_dict(values)

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "TRLConfig":
        if not isinstance(config, Mapping):
            raise TrunklineError(f"A config must map sections to their fields, but is {config!r:.60}.")
        return cls(**{name: _section(name, values) for name, values in config.items()})

    @classmethod
    def update(cls, baseconfig: "TRLConfig | Mapping[str, Any]", config: Mapping[str, Any]) -> "TRLConfig":
        """Returns a new config with changes under dotted keys, such as `{"optimizer.kwargs.lr": 1e-5}`."""
        values = baseconfig.to_dict() if isinstance(baseconfig, TRLConfig) else baseconfig
        for key, change in config.items():
            for part in reversed(key.split(".")):
                change = {part: change}
            values = _merged(values, change)
        return cls.from_dict(values)

    def evolve(self, **kwargs: Any) -> "TRLConfig":
        """Returns a new config with nested changes, such as `evolve(train=dict(seed=1))`."""
        return self.from_dict(_merged(self.to_dict(), kwargs))

    def to_dict(self) -> dict[str, Any]:
        return {section.name: getattr(self, section.name).to_dict() for section in fields(self)}

    def __str__(self) -> str:
        return json.dumps(redact(self.to_dict()), indent=4)


_SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(TRLConfig)}


def _section(name: str, values: Any) -> Any:
    if name not in _SECTIONS:
        raise TrunklineError(
            f"{name!r} is not a section of a config. The sections are {', '.join(_SECTIONS)}.{suggest(name, _SECTIONS)}"
        )
    if isinstance(values, Section):
        return values
    if not isinstance(values, Mapping):
        raise TrunklineError(f"The section {name!r} must map fields to values, but is {values!r:.60}.")
    cls = get_method(values.get("name", "")) if name == "method" else _SECTIONS[name]
    return cls.from_dict(values)


def _merged(base: Any, change: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(change, Mapping)):
        return change
    return {**base, **{key: _merged(base.get(key), value) for key, value in change.items()}}
