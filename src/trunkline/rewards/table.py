"""What the reward functions said of some completions, and the totals and metrics that follow."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trunkline.maths.advantages import spread
from trunkline.types import Floats, Ints


@dataclass(frozen=True)
class RewardTable:
    names: list[str]
    weights: Floats  # [functions]
    table: Floats  # [functions, completions], NaN where a function gave no score
    applied: np.ndarray  # the same shape; false where it gave None
    logged: dict[str, list[float]]  # through `log_metric`
    extras: dict[str, list[Any]]  # through `log_extra`, each [completions]
    by_position: dict[tuple[int, int], Floats] = field(default_factory=dict)  # (function, completion) -> a list given

    @classmethod
    def join(cls, parts: Sequence["RewardTable"]) -> "RewardTable":
        logged = {name: [v for p in parts for v in p.logged.get(name, ())] for part in parts for name in part.logged}
        names = dict.fromkeys(name for part in parts for name in part.extras)
        extras = {name: [v for p in parts for v in p.extras.get(name, [None] * len(p.totals))] for name in names}
        table, applied = np.hstack([part.table for part in parts]), np.hstack([part.applied for part in parts])
        starts = np.cumsum([0, *(len(part.totals) for part in parts)]).tolist()
        lists = {(f, starts[at] + row): v for at, part in enumerate(parts) for (f, row), v in part.by_position.items()}
        return cls(parts[0].names, parts[0].weights, table, applied, logged, extras, lists)

    def take(self, rows: Ints) -> "RewardTable":
        extras = {name: [column[row] for row in rows] for name, column in self.extras.items()}
        places = {int(row): at for at, row in enumerate(rows)}
        lists = {(f, places[row]): values for (f, row), values in self.by_position.items() if row in places}
        return replace(self, table=self.table[:, rows], applied=self.applied[:, rows], extras=extras, by_position=lists)

    def by_token(self, lengths: Sequence[int]) -> list[Floats]:
        """Each completion's [targets] rewards. A single score falls on the last token, and no total makes all NaN."""
        rewards = [np.full(length, total * 0.0) for length, total in zip(lengths, self.totals, strict=True)]
        for (function, row), score in np.ndenumerate(self.table):
            if (values := self.by_position.get((function, row))) is not None:
                rewards[row][: len(values)] += self.weights[function] * np.nan_to_num(values)
            elif not np.isnan(score):
                rewards[row][-1] += self.weights[function] * score
        return rewards

    @functools.cached_property
    def totals(self) -> Floats:
        """[completions], NaN where a function failed or none applied."""
        counted, totals = self.weights != 0, self.weights @ np.nan_to_num(self.table)
        totals[(self.applied & np.isnan(self.table))[counted].any(0) | ~self.applied[counted].any(0)] = np.nan
        return totals

    @property
    def scores(self) -> dict[str, Floats]:
        return dict(zip(self.names, self.table, strict=True))

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {name: float(np.mean(numbers)) for name, numbers in self.logged.items()}
        metrics |= _summary("reward", "reward_std", self.totals)
        metrics["rewards/unscored"] = float(np.isnan(self.totals).sum())
        for name, scores, applied in zip(self.names, self.table, self.applied, strict=True):
            metrics |= _summary(f"rewards/{name}/mean", f"rewards/{name}/std", scores)
            metrics[f"rewards/{name}/none"] = float((~applied).sum())
            metrics[f"rewards/{name}/failed"] = float((applied & np.isnan(scores)).sum())
        return metrics


def _summary(mean: str, std: str, values: Floats) -> dict[str, float]:
    return {} if np.isnan(values).all() else {mean: float(np.nanmean(values)), std: spread(values).item()}
