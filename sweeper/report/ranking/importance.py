"""Says which axes matter: on a grid by an analysis of variance, and in a search by Optuna's importances."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sweeper.formatting import count
from sweeper.model import ENDED, State
from sweeper.report.figures.scales import spans_decades
from sweeper.report.figures.series import Array
from sweeper.report.ranking.leaderboard import Config, Ranking, final_value
from sweeper.report.values import Key, is_number, key, measure

_RISK = 0.05
_LEAST_FREEDOM = 3  # left over to judge the noise by
_FEW_VALUES, _MOST_VALUES = 5, 100  # of a numeric axis, on an uneven grid and on any
_CONFIGS_PER_AXIS = 4  # with fewer, a search's axes are not weighed
_MOST_COLUMNS = 1000


@dataclass(frozen=True)
class Effect:
    name: str  # an axis, or several that change together
    share: float | None  # of the variance; None if the other axes decide its value
    p: float | None = None  # how often noise alone would give a share this large

    @property
    def may_be_noise(self) -> bool:
        return self.p is not None and self.p >= _RISK


@dataclass(frozen=True)
class Importance:
    effects: list[Effect]  # largest first; empty if there is no saying
    rest: list[tuple[str, float]]  # what else the variance is from, and its share
    caption: str  # the method, or why there is no saying

    @property
    def sentence(self) -> str:
        shares = (
            f"{one.name} {one.share:.0%}{' (may be noise)' * one.may_be_noise}"
            for one in self.effects
            if one.share is not None
        )
        return f"Share of the variance, by axis: {', '.join(shares)}." if self.effects else self.caption


def importance(ranking: Ranking, is_search: bool = False) -> Importance | None:
    """Return each axis's share of the variance, beyond what the others explain. None unless several axes vary."""
    if ranking.metric is None or len(_factors(ranking.configs)) < 2:
        return None
    configs = [config for config in ranking.configs if config.count and not config.not_finite]
    factors = _factors(configs)
    too_few = Importance(
        [], [], f"Too few runs to say which axis matters: {count(len(configs), 'config')} ranked."
    )
    if len(factors) < 2:
        return too_few
    levels = {name: _numbered(values) for name, values in factors.items()}
    cells = math.prod(int(one.max()) + 1 for one in levels.values())
    is_full = cells == len(configs) == len(set(zip(*levels.values(), strict=True)))
    if is_search or any(_has_too_many(values, is_full) for values in factors.values()):
        return _of_a_sample(ranking) if len(configs) >= _CONFIGS_PER_AXIS else too_few
    if sum(int(one.max()) + 1 for one in levels.values()) > _MOST_COLUMNS:
        return Importance([], [], "The axes have too many values to say which matters.")

    # Only on a full, even grid is the noise between repeats the right yardstick for an axis's average effect.
    repeats = configs[0].count if is_full and len({one.count for one in configs}) == 1 else 1
    y = np.array([_values(one, ranking.metric) if repeats > 1 else [one.mean] for one in configs], float)
    if not np.ptp(y := y / (np.abs(y).max() or 1)):
        return Importance([], [], f"No axis matters: {ranking.metric} is the same for every config.")
    y = np.log(y) if (log := spans_decades(y.ravel())) else y
    means = y.mean(axis=1) - y.mean()
    total, within = float(((y - y.mean()) ** 2).sum()), float(((y.T - y.mean(axis=1)) ** 2).sum())
    explained, rank = _fit(list(levels.values()), means)
    left = max(0.0, total - within - repeats * explained)
    noise, freedom = (within, y.size - len(y)) if repeats > 1 else (left, len(y) - rank)
    if freedom < _LEAST_FREEDOM:
        return too_few

    effects = []
    for name in levels:
        without, lower = _fit([one for other, one in levels.items() if other != name], means)
        own = repeats * (explained - without) if explained - without > 1e-9 * total else 0.0
        p = _p_value(own / (rank - lower), rank - lower, noise / freedom, freedom) if rank > lower else None
        effects.append(Effect(name, None if p is None else own / total, p))
    if all(one.share is None for one in effects):
        return too_few
    shared = 1 - (left + within) / total - sum(one.share or 0 for one in effects)
    rest = [("interactions" if repeats > 1 else "interactions and noise", left / total)]
    if repeats > 1:
        rest.append((f"noise between values of {ranking.repeat}", within / total))
    if shared >= 0.005:
        rest.append(("axes that vary together", shared))
    notes = [
        "Shares of the variance.",
        f"An analysis of variance of {'the logarithm of ' * log}{ranking.title} over {count(len(y), 'config')}.",
        "It speaks only of the values that were tried.",
    ]
    if missing := len(ranking.configs) - len(configs):
        notes.append(
            f"Left out, which can hide an effect: {count(missing, 'config')} with a NaN or no result."
        )
    return Importance(sorted(effects, key=lambda one: -(one.share or 0)), rest, " ".join(notes))


def _of_a_sample(ranking: Ranking) -> Importance:
    """Weigh the axes of points that lie on no grid. Configs count by their places, so that no outlier decides."""
    from sweeper.report.ranking.fanova import shares

    def reached(config: Config) -> tuple[bool, float, float]:
        if config.count and not config.not_finite:
            return False, 0, (config.mean or 0) * sign
        last = max(config.runs, key=lambda run: run.step or 0)
        value = measure(last.metrics.get(ranking.metric or ""))
        if last.state is not State.PRUNED or value is None or not math.isfinite(value):
            return True, math.inf, 0
        return True, -int(math.log2((last.step or 0) + 1)), value * sign  # by rung, roughly

    sign = -1 if ranking.goal == "maximize" else 1
    configs = [one for one in ranking.configs if one.count or all(run.state in ENDED for run in one.runs)]
    factors = _factors(_filled_in(configs))
    if len(configs) < _CONFIGS_PER_AXIS * len(factors):
        return Importance(
            [], [], f"Too few runs to say which axis matters: {count(len(configs), 'config')} tried."
        )
    if len(set(outcomes := list(map(reached, configs)))) == 1:
        return Importance([], [], f"No axis matters: {ranking.metric} is the same for every config.")
    found = shares(factors, outcomes)
    caption = (
        f"Optuna's fANOVA of how {count(len(configs), 'config')} rank by {ranking.title}, with pruned and failed ones "
        "last. It speaks only of the values that were tried."
    )
    return Importance([Effect(name, share) for name, share in found.items()], [], caption)


def _filled_in(configs: list[Config]) -> list[Config]:
    """Give each config random values for the axes that its branch lacks, or those would stand in for the branch."""
    chance = random.Random(0)
    tried = {
        axis: [one.params[axis] for one in configs if one.has(axis)] or [None] for axis in configs[0].params
    }
    return [
        replace(
            one,
            params={
                axis: one.params[axis] if one.has(axis) else chance.choice(tried[axis]) for axis in tried
            },
        )
        for one in configs
    ]


def _factors(configs: Sequence[Config]) -> dict[str, list[Any]]:
    """Return each varying axis's values. Axes that change together count as one, with the first one's values."""
    alike: dict[bytes, list[str]] = {}
    for axis in configs[0].params if configs else ():
        if (numbered := _numbered([config.params[axis] for config in configs])).any():
            alike.setdefault(numbered.tobytes(), []).append(axis)
    # In a search no value comes twice, and that alone does not make two axes one.
    apart = np.arange(len(configs)).tobytes()
    groups = [[axis] for axis in alike.pop(apart, [])] + list(alike.values())
    return {" + ".join(axes): [config.params[axes[0]] for config in configs] for axes in groups}


def _numbered(values: list[Any]) -> Array:
    seen: dict[Key, int] = {}
    return np.array([seen.setdefault(key(value), len(seen)) for value in values])


def _has_too_many(values: list[Any], is_full: bool) -> bool:
    different = len({value for value in values if is_number(value)})
    return different > (_MOST_VALUES if is_full else min(_MOST_VALUES, max(_FEW_VALUES, len(values) / 3)))


def _values(config: Config, metric: str) -> list[float]:
    return [value for run in config.runs if (value := final_value(run, metric)) is not None]


def _fit(levels: list[Array], y: Array) -> tuple[float, int]:
    """Return the sum of squares that one effect for each level explains, and how many of those are free."""
    from scipy import linalg, sparse

    design = sparse.hstack([sparse.csr_array((np.ones(len(y)), (np.arange(len(y)), one))) for one in levels])
    inverse, rank = linalg.pinvh((design.T @ design).toarray(), rtol=1e-10, return_rank=True)
    sums = design.T @ y
    return float(sums @ inverse @ sums), int(rank)


def _p_value(effect: float, effect_freedom: int, noise: float, noise_freedom: int) -> float:
    from scipy.special import fdtrc

    return float(fdtrc(effect_freedom, noise_freedom, effect / noise) if noise else effect == 0)
