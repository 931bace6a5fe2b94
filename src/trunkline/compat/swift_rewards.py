"""ms-swift's reward classes and their registries, over the built-in rewards."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from trunkline.config.online import OnlineConfig
from trunkline.rewards import length
from trunkline.rewards.correctness import check_solution
from trunkline.rewards.registry import by_name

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

    name: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()
    _bound: Callable[..., Scores] | None = None  # also for a subclass that skips this constructor

    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        super().__init__(args)
        names = (*self.options, "max_completion_length")
        given = {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}
        self._settings = OnlineConfig(**given | kwargs)
        self._bound = by_name(self.name, self._settings, self._settings.max_completion_length)

    def _score(self, **keywords: Any) -> Scores:
        if self._bound is None:
            _BuiltIn.__init__(self, getattr(self, "args", None))
        assert self._bound is not None
        return self._bound(**keywords)

    def __call__(self, completions: Sequence[str], **kwargs: Any) -> Scores:
        return self._score(completions=completions, **kwargs)


class MathAccuracy(_BuiltIn):
    name, options = "accuracy", ("accuracy_timeout",)
    check_row = staticmethod(check_solution)

    def __call__(self, completions: Sequence[str], solution: Sequence[Any], **kwargs: Any) -> Scores:  # type: ignore[override]
        return self._score(completions=completions, solution=solution, **kwargs)


class Format(_BuiltIn):
    name = "format"


class CosineReward(MathAccuracy):
    name = "cosine"
    takes_details = True
    options = (  # type: ignore[assignment]
        "accuracy_timeout",
        "cosine_max_len",
        *(f"cosine_{end}_len_value_{kind}" for end in ("min", "max") for kind in ("correct", "wrong")),
    )
    accuracy_orm: Any = None

    def __init__(self, args: Any = None, accuracy_orm: Any = None, **kwargs: Any) -> None:
        super().__init__(args, **kwargs)
        self.accuracy_orm = accuracy_orm

    def __call__(self, completions: Sequence[str], solution: Sequence[Any], **kwargs: Any) -> Scores:  # type: ignore[override]
        if self.accuracy_orm is None:
            return super().__call__(completions, solution, **kwargs)
        scores, given = self.accuracy_orm(completions, solution, **kwargs), self._settings
        return length.along_cosine(
            [score if score is None or score != score else float(score >= 1) for score in scores],
            length.token_counts(kwargs.get("completion_ids"), kwargs.get("response_token_ids"), kwargs.get("details")),
            given.cosine_max_len or given.max_completion_length,
            (given.cosine_min_len_value_correct, given.cosine_max_len_value_correct),
            (given.cosine_min_len_value_wrong, given.cosine_max_len_value_wrong),
        )


class RepetitionPenalty(_BuiltIn):
    name, options = "repetition", ("repetition_n_grams", "repetition_max_penalty")


class SoftOverlong(_BuiltIn):
    name, options = "soft_overlong", ("soft_max_length", "soft_cache_length")
    takes_details = True


class ReActFormat(ORM):
    """1 for a leading `<think>` block that is followed by `Action:`, and later by `Action Input:`."""

    def __call__(self, completions: Sequence[str], **kwargs: Any) -> list[float]:
        parts = (re.split(r"</think>\s*Action:", text, maxsplit=1) for text in completions)
        return [float(head.startswith("<think>") and "Action Input:" in "".join(rest)) for head, *rest in parts]


class DefaultRMPlugin:
    """Stands for reading a reward model's one logit. A file may subclass it, but no run can choose the subclass."""

    def __init__(self, model: Any = None, template: Any = None) -> None:
        self.model, self.template = model, template


BUILT_INS = {kind.name: kind for kind in (MathAccuracy, Format, CosineReward, RepetitionPenalty, SoftOverlong)}
orms: dict[str, Any] = {**BUILT_INS, "react_format": ReActFormat}
rm_plugins: dict[str, Any] = {"default": DefaultRMPlugin}
