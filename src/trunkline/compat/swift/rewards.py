"""ms-swift's reward classes and their registries, over the built-in rewards."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from trunkline.config.online import OnlineConfig
from trunkline.rewards import length
from trunkline.rewards.correctness import check_solution
from trunkline.rewards.registry import by_name, options_of

Scores = list[float | None]


class ORM:
    """Subclass it, define `__call__(self, completions, ..., **kwargs)`, and put the class in `orms`."""

    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        self.args = args

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class AsyncORM(ORM):
    """The same with `async def __call__`. Those of a run are awaited together."""

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class _BuiltIn(ORM):
    """Takes its options from `args`, from keywords of the same names, or else from the defaults."""

    _built_in: ClassVar[str]
    _overrides: Mapping[str, Any] = {}  # also for a subclass that skips this constructor

    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        super().__init__(args)
        self._overrides = kwargs
        _ = self._built_in_function  # built now, so that a wrong option shows before weights load

    def __call__(self, completions: Sequence[str], **kwargs: Any) -> Scores:
        return self._built_in_function(completions=completions, **kwargs)

    @property
    def _options_read(self) -> list[str]:
        return options_of(self._built_in)

    @cached_property
    def _settings(self) -> OnlineConfig:
        args, names = getattr(self, "args", None), (*self._options_read, "max_completion_length")
        given = {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}
        return OnlineConfig(**{**given, **self._overrides})

    @cached_property
    def _built_in_function(self) -> Callable[..., Scores]:
        return by_name(self._built_in, self._settings, self._settings.max_completion_length)


class MathAccuracy(_BuiltIn):
    _built_in = "accuracy"
    _check_row = staticmethod(check_solution)

    def __call__(self, completions: Sequence[str], solution: Sequence[Any], **kwargs: Any) -> Scores:  # type: ignore[override]
        return self._built_in_function(completions=completions, solution=solution, **kwargs)


class Format(_BuiltIn):
    _built_in = "format"


class CosineReward(MathAccuracy):
    _built_in, _takes_details = "cosine", True
    accuracy_orm: Any = None

    def __init__(self, args: Any = None, accuracy_orm: Any = None, **kwargs: Any) -> None:
        super().__init__(args, **kwargs)
        self.accuracy_orm = accuracy_orm

    def __call__(self, completions: Sequence[str], solution: Sequence[Any], **kwargs: Any) -> Scores:  # type: ignore[override]
        if self.accuracy_orm is None:
            return super().__call__(completions, solution, **kwargs)
        scores, given = self.accuracy_orm(completions, solution, **kwargs), self._settings
        return length.along_cosine(
            [score if score is None or math.isnan(score) else float(score >= 1) for score in scores],
            length.token_counts(kwargs.get("completion_ids"), kwargs.get("response_token_ids"), kwargs.get("details")),
            given.cosine_max_len or given.max_completion_length,
            (given.cosine_min_len_value_correct, given.cosine_max_len_value_correct),
            (given.cosine_min_len_value_wrong, given.cosine_max_len_value_wrong),
        )


class RepetitionPenalty(_BuiltIn):
    _built_in = "repetition"


class SoftOverlong(_BuiltIn):
    _built_in, _takes_details = "soft_overlong", True


class ReActFormat(ORM):
    """1 for a leading `<think>` block that is followed by `Action:`, and later by `Action Input:`."""

    def __call__(self, completions: Sequence[str], **kwargs: Any) -> list[float]:
        parts = (re.split(r"</think>\s*Action:", text, maxsplit=1) for text in completions)
        return [float(head.startswith("<think>") and "Action Input:" in "".join(rest)) for head, *rest in parts]


class DefaultRMPlugin:
    """Stands for reading a reward model's one logit. A file may subclass it, but no run can choose the subclass."""

    def __init__(self, model: Any = None, template: Any = None) -> None:
        self.model, self.template = model, template


BUILT_INS = {kind._built_in: kind for kind in (MathAccuracy, Format, CosineReward, RepetitionPenalty, SoftOverlong)}
orms: dict[str, Any] = {**BUILT_INS, "react_format": ReActFormat}
rm_plugins: dict[str, Any] = {"default": DefaultRMPlugin}
