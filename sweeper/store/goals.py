"""Judges results by a search's `objectives` and `constraints`, for the sampler and the ranking alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

TIME, USD = "time", "usd"  # a run's own seconds and dollars, unless it logs a metric of that name
Values = Mapping[str, Any]
_K = TypeVar("_K")


@dataclass(frozen=True)
class Goals:
    objectives: Sequence[Values] = ()
    constraints: Sequence[Values] = ()

    @classmethod
    def of(cls, section: Values | None) -> "Goals":
        """Read a stored `search` section, or the `goals` of a grid."""
        return cls((section or {}).get("objectives") or (), (section or {}).get("constraints") or ())

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(one["name"] for one in (*self.objectives, *self.constraints)))

    @property
    def has_front(self) -> bool:
        return len(self.objectives) > 1

    def scores(self, values: Values) -> list[float] | None:
        """Return the objectives' values, signed so that lower is better, or None if one is missing or not finite."""
        if not all(_is_finite(values.get(one["name"])) for one in self.objectives):
            return None
        return [values[one["name"]] * (-1 if one["goal"] == "maximize" else 1) for one in self.objectives]

    def excesses(self, values: Values) -> list[float]:
        """Return by what share of its limit each constraint is broken. A value that is missing breaks it."""
        found = []
        for limits in self.constraints:
            value, low, high = values.get(limits["name"], math.nan), limits.get("min"), limits.get("max")
            if not _is_finite(value):
                found.append(math.inf)
            elif low is not None and value < low:
                found.append((low - value) / (abs(low) or 1))
            else:
                found.append((value - high) / (abs(high) or 1) if high is not None and value > high else 0.0)
        return found

    def broken(self, values: Values) -> list[str]:
        """Return the names of the constraints that these values break."""
        pairs = zip(self.constraints, self.excesses(values), strict=True)
        return [limits["name"] for limits, excess in pairs if excess]

    def front(self, candidates: Mapping[_K, Values]) -> list[_K]:
        """Return those that keep the constraints, and that no other matches in every objective and beats in one."""
        scored = {
            key: scores
            for key, values in candidates.items()
            if (scores := self.scores(values)) is not None and not self.broken(values)
        }
        front: dict[_K, list[float]] = {}
        for key, scores in sorted(scored.items(), key=lambda item: item[1]):
            if not any(_dominates(other, scores) for other in front.values()):
                front[key] = scores
        return list(front)


def _dominates(scores: list[float], others: list[float]) -> bool:
    return scores != others and all(own <= other for own, other in zip(scores, others, strict=True))


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300
