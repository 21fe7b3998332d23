"""Draws points from a sweep's axes: the given ones, then by chance or by what is known, then by TPE."""

import hashlib
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from sweeper.search import tpe
from sweeper.search.chance import Chance
from sweeper.search.distributions import all_values, drawn_for, for_optuna, value_of
from sweeper.search.opening import Opening
from sweeper.settings.search import BRANCH, GIVEN, Distribution, Search

Draw = dict[str, Any]  # a number for each distribution, in Optuna's terms
Hint = tuple[Draw, float]  # an earlier run's point, and the share of its sweep's runs that were better
Made = TypeVar("Made")

_TPE_TRIES = 4  # then chance takes over: in a small space TPE keeps naming points that have been run
_CANDIDATES = 8  # a search that weighs cost chooses among this many draws
_BRANCH_STARTUP = 3  # a branch is drawn by chance until it has this many results
_HINTS_FIRST = 4  # the best hints, which are run as they are
_OPENING = 60  # runs of a search that knows something, after which TPE takes over


class Study:
    """Proposes points. Each depends only on the seed and on what was told, so a resumed search goes on unchanged.

    `starts` are run first. `hints` are results that cannot be held against the search's own.
    """

    def __init__(
        self,
        distributions: Mapping[str, Distribution],
        search: Search,
        starts: Sequence[Draw] = (),
        hints: Sequence[Hint] = (),
    ) -> None:
        self._distributions, self._search = distributions, search
        self._space = {name: for_optuna(dist) for name, dist in distributions.items()}
        self._chance, self._objectives = Chance(self._space), len(search.objectives) or 1
        self._draws: dict[str, Draw] = {}
        self._trials: dict[str, FrozenTrial] = {}
        self._taken: set[tuple[Any, ...]] = set()
        self._any_value = False  # with none, TPE would take the failures for the best there is
        best_first = [
            self.completed(draw, at) for at, (draw, _) in enumerate(sorted(hints, key=lambda hint: hint[1]))
        ]
        self._hinted = Counter(draw.get(BRANCH) for draw in best_first)
        self._leads = [*starts, *best_first[:_HINTS_FIRST]]
        is_led = self._leads and search.method == "tpe"
        self._opening = Opening(self._space, starts, best_first) if is_led else None
        self.adopted = 0  # how many of the points are those of earlier runs

    def __len__(self) -> int:
        return len(self._draws)

    def ask(
        self, make: Callable[[Draw], Made | None], cost: Callable[[Made, Draw], float] | None = None
    ) -> tuple[Made, Draw] | None:
        """Return what `make` builds from a new point, and its draw, or None if none is left. `make` may refuse one.

        With `cost`, a point's chance among those that the sampler names is divided by its cost.
        """
        if found := self._first_new(iter(self._leads), make):
            return found
        if cost and (candidates := self._candidates(make)):
            weights = [1 / max(cost(*one), 1e-12) for one in candidates]
            return random.Random(self._seed("cost")).choices(candidates, weights)[0]
        return self._first_new(self._named(_TPE_TRIES), make)

    def _first_new(
        self, draws: Iterator[Draw], make: Callable[[Draw], Made | None]
    ) -> tuple[Made, Draw] | None:
        for draw in draws:
            if (key := _key(values := self.values(draw))) not in self._taken:
                self._taken.add(key)
                if (made := make(values)) is not None:
                    return made, draw
        return None

    def _candidates(self, make: Callable[[Draw], Made | None]) -> list[tuple[Made, Draw]]:
        """Return several new points. If the sampler names only points that have run, chance names them."""
        found: list[tuple[Made, Draw]] = []
        for attempt, draw in enumerate(itertools.islice(self._named(_CANDIDATES), 2 * _CANDIDATES), 1):
            values = self.values(draw)
            if _key(values) not in self._taken and (made := make(values)) is not None:
                found.append((made, draw))
            if attempt == _CANDIDATES and found:
                break
        return found

    def values(self, draw: Draw) -> Draw:
        laws = self._distributions
        values: Draw = {name: value_of(dist, draw[name]) for name, dist in laws.items() if name in draw}
        return values | ({GIVEN: draw[GIVEN]} if GIVEN in draw else {})

    def completed(self, draw: Draw, seed: int = 0) -> Draw:
        """Return a draw that lacks some axes with numbers for them by chance."""
        if (BRANCH in draw or BRANCH not in self._space) and self._branch(draw).keys() <= draw.keys():
            return draw
        whole = self._chance.draw(seed) | draw
        return {name: whole[name] for name in self._branch(whole)}

    def points(self, most: int) -> Iterator[Draw] | None:
        """Return every point that can be drawn, or None if there may be more than `most` of them."""
        values = {name: all_values(dist) for name, dist in self._distributions.items()}
        finite = {name: column for name, column in values.items() if column is not None}
        if len(finite) < len(values):
            return None
        tables = [finite]
        if BRANCH in finite:
            tables = [
                {name: finite[name] for name in self._branch({BRANCH: branch})} | {BRANCH: [branch]}
                for branch in finite[BRANCH]
            ]
        if sum(math.prod(map(len, table.values())) for table in tables) > most:
            return None
        return (
            dict(zip(table, point, strict=True))
            for table in tables
            for point in itertools.product(*table.values())
        )

    def started(self, key: str, draw: Draw) -> None:
        """Record a started run. Until its result is told, TPE takes it for bad, which spreads parallel proposals."""
        self._taken.add(_key(self.values(draw)))
        self._draws[key] = draw
        self._trials[key] = tpe.trial(len(self), draw, self._space, TrialState.RUNNING)

    def tell(
        self,
        key: str,
        scores: list[float] | None,
        pruned_at: int | None = None,
        excesses: Sequence[float] = (),
    ) -> None:
        """Record a point's result, in place of any earlier one. Lower is better, and None is the worst."""
        self._any_value |= scores is not None
        is_whole = scores is not None and pruned_at is None
        has_progress = pruned_at is not None and self._objectives == 1
        self._trials[key] = tpe.trial(
            self._trials[key].number,
            self._draws[key],
            self._space,
            TrialState.COMPLETE if is_whole else TrialState.PRUNED,
            scores if is_whole else None,
            {pruned_at or 0: scores[0]} if scores and has_progress else None,
            excesses,
        )

    def _seed(self, use: int | str) -> int:
        name = f"{self._search.seed} {len(self) - self.adopted} {use}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])

    def _branch(self, draw: Draw) -> tpe.Space:
        """Return the distributions that a draw's branch has."""
        if BRANCH not in self._space:
            return self._space
        prefix = f"{draw[BRANCH]}:"
        return {name: dist for name, dist in self._space.items() if name == BRANCH or name.startswith(prefix)}

    def _named(self, tpe_tries: int) -> Iterator[Draw]:
        """Yield the points to try in turn, until one is new."""
        made = len(self) - self.adopted
        is_informed = (
            self._search.method == "tpe" and len(self) >= self._search.startup_runs and self._any_value
        )
        if BRANCH in self._space and (self._opening or is_informed) and made % 2:
            # What is known of the other branches would keep one that was just added from ever being tried.
            tried = self._hinted + Counter(draw[BRANCH] for draw in self._draws.values())
            for branch in sorted(range(int(self._distributions[BRANCH].b)), key=tried.__getitem__):
                if tried[branch] < _BRANCH_STARTUP:
                    yield self.completed({BRANCH: branch}, self._seed("branch"))
        if self._opening and made < _OPENING:
            running = [one.params for one in self._trials.values() if one.state is TrialState.RUNNING]
            draws = self._opening.draws(self._best_first(), running, made, self._seed("opening"))
            yield from (draw for draw in draws if _key(self.values(draw)) not in self._taken)
        # With one point of n left, 10n draws miss it once in 20,000 times.
        for attempt in range(200 + 10 * len(self._taken)):
            seed = self._seed(attempt)
            yield self._by_tpe(seed) if is_informed and attempt < tpe_tries else self.completed({}, seed)

    def _best_first(self) -> list[Draw]:
        """Return the points that have ended, in order. Several objectives get new weights for each proposal."""
        ended = [one for one in self._trials.values() if one.state is not TrialState.RUNNING]
        whole = [one for one in ended if one.values]
        weights = np.random.default_rng(self._seed("weights")).dirichlet([1] * self._objectives)
        places = np.array([one.values for one in whole]).reshape(-1, self._objectives).argsort(0).argsort(0)
        scores = dict(zip((one.number for one in whole), (places * weights).max(axis=1), strict=True))

        def standing(one: FrozenTrial) -> tuple[float, ...]:
            if one.values:
                return sum(one.system_attrs["constraints"]), -math.inf, scores[one.number]
            return math.inf, *next(
                ((-step, value) for step, value in one.intermediate_values.items()), (1, 0)
            )

        return [one.params for one in sorted(ended, key=standing)]

    def _by_tpe(self, seed: int) -> Draw:
        trials, objectives = list(self._trials.values()), self._objectives
        if BRANCH not in self._space:
            return tpe.propose(trials, self._space, seed, objectives)
        choice = {BRANCH: self._space[BRANCH]}
        branch = tpe.propose(_seen_as(trials, choice), choice, seed, objectives)
        space = {name: dist for name, dist in self._branch(branch).items() if name != BRANCH}
        own = _seen_as([trial for trial in trials if trial.params[BRANCH] == branch[BRANCH]], space)
        if sum(trial.state is TrialState.COMPLETE for trial in own) < _BRANCH_STARTUP:
            return self.completed(branch, seed)
        return branch | tpe.propose(own, space, seed, objectives)


def nearest(distributions: Mapping[str, Distribution], values: Draw) -> Draw:
    """Return the draw that comes nearest to these values, of as many axes as they have."""
    return {name: drawn_for(dist, values[name]) for name, dist in distributions.items() if name in values}


def _seen_as(trials: list[FrozenTrial], space: tpe.Space) -> list[FrozenTrial]:
    """Return the trials with only these axes."""
    return [
        tpe.trial(
            one.number,
            one.params,
            space,
            one.state,
            one.values,
            one.intermediate_values,
            one.system_attrs["constraints"],
        )
        for one in trials
    ]


def _key(values: Draw) -> tuple[Any, ...]:
    return tuple(repr(value) if name == GIVEN else value for name, value in values.items())
