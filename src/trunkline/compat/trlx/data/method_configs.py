"""The `method` section of a trlX config, and the base of every section.

A field that is required in trlX has a default here, which is its value in trlX's preset.
"""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from difflib import get_close_matches
from typing import Any, TypeVar

from trunkline._util.notices import warn
from trunkline._util.redact import redacted_repr
from trunkline.errors import TrunklineError, suggest

__all__ = ["ILQLConfig", "MethodConfig", "PPOConfig", "RFTConfig", "SFTConfig", "get_method"]

S = TypeVar("S", bound="Section")

# Fields of trlX's earlier releases, and what to do about each.
_RETIRED = {"delta_kwargs": "Use peft_config.", "orchestrator": "Leave it out.", "trackers": "Use tracker."}


class _Checked(type):
    """A metaclass that reports unknown and missing fields by name, and redacts secrets in `repr`."""

    def __init__(cls: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        cls.__repr__ = vars(cls).get("__repr__", redacted_repr)  # before @dataclass writes one that shows secrets

    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        known = fields(cls)
        if unknown := kwargs.keys() - {field.name for field in known}:
            raise _unknown(cls, min(unknown))
        required = [f.name for f in known[len(args) :] if f.default is MISSING and f.default_factory is MISSING]
        if missing := [name for name in required if name not in kwargs]:
            raise TrunklineError(f"{cls.__name__} needs {', '.join(missing)}.")
        return super().__call__(*args, **kwargs)


@dataclass
class Section(metaclass=_Checked):
    @classmethod
    def from_dict(cls: type[S], config: Mapping[str, Any]) -> S:
        return cls(**_copied(config))

    def to_dict(self) -> dict[str, Any]:
        return {field.name: _copied(getattr(self, field.name)) for field in fields(self)}


def check_assigned(section: Section) -> None:
    """Refuses an attribute that looks like a misspelt or retired field, and warns of any other unknown one.

    Programs may store values of their own on a config, so those are not an error.
    """
    names = [field.name for field in fields(section)]
    for name in sorted(vars(section).keys() - set(names)):
        if name in _RETIRED or get_close_matches(name, names, 1, 0.85):
            raise _unknown(type(section), name)
        warn(f"{name!r} is not a field of {type(section).__name__}, so training does not read it.")


def _copied(value: Any) -> Any:
    """Copies nested dicts and lists, but not the values in them, which may be models."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


def _unknown(cls: Any, name: str) -> TrunklineError:
    advice = f" {_RETIRED[name]}" if name in _RETIRED else suggest(name, [field.name for field in fields(cls)])
    return TrunklineError(f"{cls.__name__} has no field {name!r}.{advice}")


def _sampling() -> dict[str, Any]:
    return {"max_new_tokens": 40, "top_k": 0, "top_p": 1.0, "do_sample": True}


def _guided() -> dict[str, Any]:
    return {"max_new_tokens": 56, "top_k": 20, "beta": 1, "temperature": 1.0}


@dataclass
class MethodConfig(Section):
    name: str


@dataclass
class PPOConfig(MethodConfig):
    name: str = "PPOConfig"
    ppo_epochs: int = 4
    num_rollouts: int = 128
    chunk_size: int = 128
    init_kl_coef: float = 0.001
    target: float | None = None
    horizon: int = 10000
    gamma: float = 1
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 1
    scale_reward: str | bool | None = "ignored"
    ref_mean: float | None = None
    ref_std: float | None = None
    cliprange_reward: float | None = 10
    gen_kwargs: dict[str, Any] = field(default_factory=_sampling)
    gen_experience_kwargs: dict[str, Any] | None = None
    num_value_layers_unfrozen: int = 0


@dataclass
class ILQLConfig(MethodConfig):
    name: str = "ilqlconfig"
    tau: float = 0.7
    gamma: float = 0.99
    cql_scale: float = 0.1
    awac_scale: float = 1
    alpha: float = 0.001
    beta: float = 0
    steps_for_target_q_sync: int = 5
    two_qs: bool = True
    gen_kwargs: dict[str, Any] = field(default_factory=_guided)


@dataclass
class SFTConfig(MethodConfig):
    name: str = "sftconfig"
    gen_kwargs: dict[str, Any] = field(default_factory=_sampling)


@dataclass
class RFTConfig(MethodConfig):
    name: str = "RFTConfig"
    gen_kwargs: dict[str, Any] = field(default_factory=_sampling)
    start_percentile: float = 0.7
    end_percentile: float = 0.95
    n_improve_steps: int = 4
    n_generations_per_prompt: int = 32


METHODS: dict[str, type[MethodConfig]] = {"PPO": PPOConfig, "ILQL": ILQLConfig, "SFT": SFTConfig, "RFT": RFTConfig}


def get_method(name: str) -> type[MethodConfig]:
    for method in METHODS.values():
        if method.__name__.lower() == str(name).lower():
            return method
    raise TrunklineError(f"method.name={name!r} is not one of {', '.join(one.__name__ for one in METHODS.values())}.")
