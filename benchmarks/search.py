"""Replay searches on recorded training curves, four runs at a time, and compare them at equal compute.

    python -m benchmarks.search [--first-seed 1000] [--searches 40]

`search_curves.py` records the curves the first time. Ours go through sweeper's own `Proposer` and `Asha`, and
Optuna's through its default sampler and `HyperbandPruner`. A run is charged the CPU time of the epochs that it reads.
A search chooses by the validation loss, and its choice is judged by the test loss.
Tune on seeds below 1000: the rest are kept for measuring.

It takes about 11 minutes, or 5 once the curves are recorded. The problems are a convolutional network and boosted
trees on Fashion-MNIST, and a one-block transformer on characters, each trained for 9 epochs at 512 points. A good
start is among the best tenth of those, and a poor one among the worst quarter. An earlier search had a third of the
data, or else 18 runs on the whole space. The epochs' CPU times are recorded anew on each machine, which moves a cell
by a few points, and the compute to match by up to 11.
"""

import argparse
import heapq
import itertools
import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import optuna

from benchmarks.search_curves import AXES, EPOCHS, Curve, curves
from sweeper.search.asha import Asha
from sweeper.search.proposer import Pick, Proposer
from sweeper.settings.search import Distribution, EarlyStop, Search

AT_ONCE = 4
BUDGET = 36  # in whole runs of average cost
DEFAULT_RULE = EarlyStop()
NAMES = "abcd"  # of the axes

Point = tuple[int, ...]  # a position on each axis


@dataclass(frozen=True)
class Problem:
    curves: dict[Point, Curve]
    lows: Point  # the search's space, with both ends included
    highs: Point

    @classmethod
    def recorded(cls, name: str, share: float = 1.0) -> "Problem":
        return cls(
            curves(name, share), (0,) * len(NAMES), tuple(len(axis) - 1 for axis in AXES[name].values())
        )

    def around(self, centre: Point) -> "Problem":
        """Return the problem narrowed to five learning rates, and three values of each other axis, around a point."""
        sizes = (5, 3, 3, 3)
        lows = tuple(
            min(max(at - size // 2, 0), high + 1 - size)
            for at, size, high in zip(centre, sizes, self.highs, strict=True)
        )
        return Problem(
            self.curves, lows, tuple(low + size - 1 for low, size in zip(lows, sizes, strict=True))
        )

    def holds(self, point: Point) -> bool:
        return all(low <= at <= high for low, at, high in zip(self.lows, point, self.highs, strict=True))

    def by_test_loss(self) -> list[Point]:
        return sorted(self.curves, key=lambda point: _finite(self.curves[point].test))


class Method(Protocol):
    def next(self) -> tuple[Any, Point, int] | None:
        """Return a run to train: its handle, its point and the epochs that it has done."""

    def goes_on(self, run: Any, curve: list[float]) -> bool:
        """Take in a run's curve after each epoch, the last included."""


class Ours:
    """Drives sweeper's proposer and pruner as `worker/searching.py` does. `earlier` is a search on the same data."""

    def __init__(
        self,
        problem: Problem,
        seed: int,
        start: Point | None = None,
        earlier: "Ours | None" = None,
        hints: "Ours | None" = None,
        method: str = "tpe",
        rule: EarlyStop | None = DEFAULT_RULE,
        promotes: bool = True,
    ) -> None:
        self._promotes, self._asha = promotes, Asha(rule, "minimize", EPOCHS) if rule else None
        self.seen: dict[Point, list[float]] = {}  # the curves of the runs that have ended
        self._waiting: dict[Point, Pick] = {}
        ends = list(zip(NAMES, problem.lows, problem.highs, strict=True))

        def draw(point: Point) -> dict[str, int]:
            return {name: min(max(at, low), high) for (name, low, high), at in zip(ends, point, strict=True)}

        known = source.seen if (source := earlier or hints) else {}
        order = sorted(known, key=lambda point: (-len(known[point]), _finite(known[point][-1])))
        self._proposer: Proposer[Point] = Proposer(
            {name: Distribution("int", low, high) for name, low, high in ends},
            Search.model_validate({"seed": seed, "method": method}),
            "minimize",
            lambda values, _: tuple(values.values()),
            lambda point: 1.0,
            [draw(start)] if start else [],
            [(draw(point), place / len(order)) for place, point in enumerate(order)],
        )
        for point in filter(problem.holds, known if earlier else ()):
            self._proposer.started(pick := Pick(draw(point)), is_earlier=True)
            if self._asha:
                self._asha.enter(str(point), list(enumerate(known[point])))
            self._end(point, pick, known[point])

    def next(self) -> tuple[Any, Point, int] | None:
        for point, pick in self._waiting.items():
            if self._promotes and self._asha and not self._asha.is_beaten(str(point)):
                del self._waiting[point]
                return (point, pick), point, len(self.seen[point])
        found = self._proposer.next()
        return found and (found, found[0], 0)

    def goes_on(self, run: Any, curve: list[float]) -> bool:
        asha, name = self._asha, str(run[0])
        loses = asha and asha.enter(name, list(enumerate(curve))) and asha.is_beaten(name)
        if loses or len(curve) == EPOCHS:
            self._end(run[0], run[1], curve)
        return not loses

    def _end(self, point: Point, pick: Pick, curve: list[float]) -> None:
        self.seen[point] = curve
        self._proposer.tell(pick, curve[-1], None if len(curve) == EPOCHS else len(curve) - 1)
        if len(curve) < EPOCHS:
            self._waiting[point] = pick


class Optunas:
    """Runs Optuna on its defaults.

    It names finished points again, which it would not on continuous axes. Up to three in a row are answered for free.
    """

    def __init__(self, problem: Problem, seed: int) -> None:
        self._finals: dict[Point, float] = {}
        self._study = optuna.create_study(
            study_name=str(seed),  # Hyperband picks brackets by it
            sampler=optuna.samplers.TPESampler(seed=seed),
            pruner=optuna.pruners.HyperbandPruner(max_resource=EPOCHS),
        )
        ends = zip(NAMES, problem.lows, problem.highs, strict=True)
        self._space: Any = {name: optuna.distributions.IntDistribution(low, high) for name, low, high in ends}

    def next(self) -> tuple[Any, Point, int] | None:
        for free in reversed(range(4)):
            trial = self._study.ask(self._space)
            point = tuple(trial.params[name] for name in NAMES)
            if not free or point not in self._finals:
                return (trial, point), point, 0
            self._study.tell(trial, self._finals[point])
        return None

    def goes_on(self, run: Any, curve: list[float]) -> bool:
        run, point = run
        run.report(curve[-1], len(curve))
        if len(curve) == EPOCHS and math.isfinite(curve[-1]):
            self._study.tell(run, curve[-1])
            self._finals[point] = curve[-1]
        elif len(curve) == EPOCHS or run.should_prune():
            self._study.tell(run, state=optuna.trial.TrialState.PRUNED)
            return False
        return True


def replay(problem: Problem, method: Method, budget: float = BUDGET) -> list[tuple[float, Point]]:
    """Return the runs that finish within the budget, each with the compute that was spent by then."""
    unit = statistics.fmean(curve.seconds for curve in problem.curves.values())
    inherited = method.seen.items() if isinstance(method, Ours) else ()
    finished = [(0.0, point) for point, curve in inherited if len(curve) == EPOCHS]
    going: list[tuple[float, int, Any, Point, int]] = []
    now, order = 0.0, itertools.count()

    def train(run: Any, point: Point, epochs: int) -> None:
        heapq.heappush(
            going, (now + problem.curves[point].seconds / unit / EPOCHS, next(order), run, point, epochs + 1)
        )

    while True:
        while len(going) < AT_ONCE and (found := method.next()):
            train(*found)
        if not going or going[0][0] * AT_ONCE > budget:
            return finished
        now, _, run, point, epochs = heapq.heappop(going)
        goes_on = method.goes_on(run, problem.curves[point].validation[:epochs])
        if epochs == EPOCHS:
            finished.append((now * AT_ONCE, point))
        elif goes_on:
            train(run, point, epochs)


def _finite(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf


@dataclass
class Row:
    """Holds a method's regret by search and by compute: how far its choice is from the best config, in percent of the
    way to the median one."""

    regrets: list[Any] = field(default_factory=list)
    AT = np.arange(0, 1.5 * BUDGET + 0.25, 0.5)

    def add(self, problem: Problem, finished: Sequence[tuple[float, Point]]) -> None:
        losses = sorted(_finite(curve.test) for curve in problem.curves.values())
        best, median = losses[0], losses[len(losses) // 2]

        def regret(spent: float) -> float:
            runs = (problem.curves[point] for at, point in finished if at <= spent)
            chosen = min(runs, key=lambda curve: _finite(curve.validation[-1]), default=None)
            return 100 * min(1, (_finite(chosen.test) - best) / (median - best)) if chosen else 100

        self.regrets.append([regret(spent) for spent in self.AT])

    def at(self, spent: float) -> Any:
        return np.array(self.regrets)[:, np.searchsorted(self.AT, spent)]

    def cell(self, spent: float) -> str:
        return (
            f"{self.at(spent).mean():.1f} ± {self.at(spent).std(ddof=1) / math.sqrt(len(self.regrets)):.1f}"
        )

    def compute_for(self, regret: float) -> float:
        """Return the least compute at which the mean regret is this low."""
        return float(min(self.AT[np.mean(self.regrets, axis=0) <= regret], default=math.inf))


def measure(name: str, seeds: range, wanted: Sequence[str]) -> dict[str, Row]:
    whole, small = Problem.recorded(name), Problem.recorded(name, 1 / 3)
    order, rows = whole.by_test_loss(), dict[str, Row]()

    def run(title: str, problem: Problem, method: Method, budget: float = BUDGET) -> None:
        if not wanted or any(word in title for word in wanted):
            rows.setdefault(title, Row()).add(problem, replay(problem, method, budget))

    for seed in seeds:
        chance = random.Random(seed)
        good, bad = chance.choice(order[: len(order) // 10]), chance.choice(order[-len(order) // 4 :])
        run("Random search", whole, Ours(whole, seed, method="random", rule=None))
        run("Optuna", whole, Optunas(whole, seed))
        run("sweeper", whole, Ours(whole, seed))
        run("without early stopping", whole, Ours(whole, seed, rule=None))
        run("without promotion", whole, Ours(whole, seed, promotes=False))
        run("first rung at a ninth", whole, Ours(whole, seed, rule=EarlyStop(min_steps=EPOCHS // 9)))
        run("good start", whole, Ours(whole, seed, start=good))
        run("bad start", whole, Ours(whole, seed, start=bad), 1.5 * BUDGET)
        replay(small, smaller := Ours(small, seed + 10**6))
        run("after a third of the data", whole, Ours(whole, seed, hints=smaller))
        # The first search is a short one, or it would leave the second nothing to find.
        finished = replay(whole, first := Ours(whole, seed + 10**6), BUDGET / 2)
        narrow = whole.around(min(finished, key=lambda one: _finite(whole.curves[one[1]].validation[-1]))[1])
        run("narrowed, cold", narrow, Ours(narrow, seed))
        run("narrowed, after the first", narrow, Ours(narrow, seed, earlier=first))
    return rows


def slowest_proposal(earlier: int, proposals: int = 80) -> float:
    """Return the seconds of the slowest proposal on eight axes, with so many earlier runs in the space."""
    chance, names = random.Random(0), "abcdefgh"
    draws = [{name: chance.random() for name in names} for _ in range(earlier)]
    draws.sort(key=lambda draw: sum(draw.values()))
    proposer: Proposer[float] = Proposer(
        dict.fromkeys(names, Distribution("uniform")),
        Search(),
        "minimize",
        lambda values, _: sum(values.values()),
        lambda loss: 1.0,
        hints=[(draw, place / earlier) for place, draw in enumerate(draws)],
    )
    for draw in draws:
        proposer.started(pick := Pick(draw), is_earlier=True)
        proposer.tell(pick, sum(draw.values()))
    slowest = 0.0
    for _ in range(proposals):
        began, found = time.perf_counter(), proposer.next()
        slowest = max(slowest, time.perf_counter() - began)
        assert found
        proposer.tell(found[1], found[0])
    return slowest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--searches", type=int, default=40, help="of each kind, on each problem")
    parser.add_argument(
        "--only", nargs="*", default=[], help="run the rows whose titles have one of these words"
    )
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seeds = range(options.first_seed, options.first_seed + options.searches)
    tables = {name: measure(name, seeds, options.only) for name in AXES}
    tables["all three"] = {
        title: Row([regrets for name in AXES for regrets in tables[name][title].regrets])
        for title in tables["trees"]
    }
    against = {
        "sweeper": "Optuna",
        "first rung at a ninth": "Optuna",
        "good start": "Optuna",
        "bad start": "sweeper",
        "after a third of the data": "sweeper",
        "narrowed, after the first": "narrowed, cold",
    }
    for name, rows in tables.items():
        print(f"\n{name}: regret after 1/3, 1/2 and all of {BUDGET} runs' compute")
        for title, row in rows.items():
            line = f"| {title} | " + " | ".join(row.cell(BUDGET / part) for part in (3, 2, 1)) + " |"
            if other := rows.get(against.get(title, "")):
                needed = row.compute_for(other.at(BUDGET).mean())
                line += f" the final regret of {against[title]!r} for {needed / BUDGET:.0%} of its compute"
            print(line)
    print(f"\nThe slowest proposal with 2,000 earlier runs took {slowest_proposal(2000):.3f} s.")


if __name__ == "__main__":
    main()
