"""Decides which runs early stopping ends, and which of those come back."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from sweeper import axis_names
from sweeper.model import Reason, Run, State, Sweep
from sweeper.search.asha import Asha
from sweeper.settings import Settings
from sweeper.store import cleaned, grids
from sweeper.store.journal import Attempt, History
from sweeper.store.remaining import known_runs
from sweeper.store.series import curves
from sweeper.store.series.columns import Column
from sweeper.store.series.finals import READS, Finals


class Pruner:
    """Holds a sweep's runs at the rungs. `runs` may grow, and `drawn` gives the config of one that a search made.

    Runs are compared at equal progress. Where their lengths are known, that is an equal share of each. Where they
    log epochs, either steps or epochs may be what is equal, so a run ends only if it loses by both, until the runs
    that finish show which it is.
    """

    def __init__(
        self,
        sweep: Sweep,
        history: History,
        finals: Finals,
        runs: Mapping[str, Run],
        drawn: Callable[[str], str | None] = lambda run_id: None,
    ) -> None:
        assert sweep.settings.early_stop and sweep.settings.metric
        self._rule, self._metric = sweep.settings.early_stop, sweep.settings.metric
        self._history, self._finals, self._runs, self._drawn = history, finals, runs, drawn
        self._repeats = axis_names.repeats(sweep.settings.repeat, sweep.axes)
        self._batches = [axis for axis in sweep.axes if axis_names.is_batch(axis)]
        self._lengths = [axis for axis in sweep.axes if axis_names.is_length(axis)]
        self._seeds: Counter[str] = Counter()  # by config, once needed
        self._look_at = 0  # with this many runs entered, all the pruned ones are looked at again
        self._by_steps: Asha | None = None  # these two may have to wait for a run's length
        self._by_epochs: Asha | None = None
        self._length = 0  # of the longest run, in the rule's unit
        self._entered: dict[str, None] = {}  # in order
        self._with_epochs: set[str] = set()
        self._resumable: set[str] = set()
        self._totals: dict[str, int | None] = {}  # by run: the length of its `sweeper.steps`
        self._paces: dict[str, float] = {}  # by batch size: a finished run's steps for each unit of length
        self._least_pace = math.inf  # the rungs count steps of this pace
        self._ends: tuple[set[float], set[float]] = set(), set()  # the steps and the epochs of finished runs
        if self._rule.min_steps or self._rule.rungs:
            self._set_rungs()

    def config(self, run_id: str) -> str:
        """Return what a run shares with those that differ from it only in the seed."""
        if (drawn := self._drawn(run_id)) or not self._repeats:
            return drawn or run_id
        return repr(
            {key: value for key, value in self._runs[run_id].params.items() if key not in self._repeats}
        )

    def is_due(self, run_id: str, step: int) -> bool:
        """Say whether a run at this step is worth judging."""
        if run_id not in self._totals:
            self._history.refresh()
            self._size_up(run_id)
        scaled = (step + 1) * (self._scale(run_id) or 1) - 1
        return any(asha.due(run_id, scaled) for asha in self._readings(run_id, refuted=True))

    def keep(self, run_id: str) -> bool:
        """Enter a run at the rungs that it has reached, and return False if it loses at a new one."""
        return not (self._enter(run_id) and self.is_beaten(run_id))

    def learn(self, run_id: str, finished: bool) -> None:
        """Take in a run that has ended, or that was interrupted."""
        self._size_up(run_id)
        if finished:
            self._note_length(run_id)
        self._enter(run_id)

    def is_beaten(self, run_id: str) -> bool:
        readings = self._readings(run_id)
        return bool(readings) and all(asha.is_beaten(run_id) for asha in readings)

    def returning(
        self, ended: str | None = None, by_seeds: bool = True, by_resuming: bool = False
    ) -> dict[str, str]:
        """Return the pruned runs whose config now passes its rung, each with its last attempt.

        They are those that have other seeds, or that can resume.
        After the run that has `ended`, other configs are looked at only each time the sweep has grown by 1%.
        """
        by_seeds = by_seeds and bool(self._repeats)
        if not by_seeds and not (by_resuming and self._resumable):
            return {}
        self._seeds = self._seeds or Counter(map(self.config, self._runs))
        among = list(self._entered)
        if ended and len(among) < min(self._look_at, len(self._runs)):
            among = [run_id for run_id in among[-100:] if self.config(run_id) == self.config(ended)]
        else:
            self._look_at = int(len(among) * 1.01)
        return {
            run_id: last.name
            for run_id in among
            if (last := _pruned(self._history, self._runs[run_id]))
            and not last.message
            and not self.is_beaten(run_id)
            and ((by_seeds and self._seeds[self.config(run_id)] > 1) or (by_resuming and self._waits(last)))
        }

    def _waits(self, last: Attempt) -> bool:
        """Say whether a pruned run can go on from where it was."""
        run_id = last.run_id
        return run_id in self._resumable and not cleaned.was_cleaned(
            self._history.folder, run_id, [last.name]
        )

    def _readings(self, run_id: str, refuted: bool = False) -> list[Asha]:
        """Return the ways in which a run's progress may count, with `refuted` also those known to be wrong."""
        if not self._by_steps or not self._by_epochs or run_id not in self._with_epochs:
            return [self._by_steps] if self._by_steps else []
        steps, epochs = map(len, self._ends)
        if refuted or (steps > 1) == (epochs > 1):
            return [self._by_steps, self._by_epochs]
        return [self._by_epochs if steps > 1 else self._by_steps]

    def _enter(self, run_id: str) -> bool:
        self._entered[run_id] = None
        if not self._by_steps or not self._by_epochs:
            return False
        curve, epochs = self._curve(run_id)
        if (scale := self._scale(run_id)) is None:
            return False
        scaled = [(round((step + 1) * scale, 6) - 1, value) for step, value in curve]
        is_new, anchors = (
            self._by_steps.enter(run_id, scaled, self.config(run_id)),
            len(self._by_epochs.epochs),
        )
        if epochs:
            is_new |= self._by_epochs.enter(run_id, scaled, self.config(run_id), epochs)
        if len(self._by_epochs.epochs) > anchors:  # runs with fewer steps may have passed that epoch
            self._enter_all()
        return is_new

    def _enter_all(self) -> None:
        for run_id in list(self._entered):
            if self._history.state(self._runs[run_id]) is not State.RUNNING:
                self._enter(run_id)

    def _set_rungs(self) -> None:
        self._by_steps, self._by_epochs = (
            Asha(self._rule, self._metric.goal, self._length) for _ in range(2)
        )
        self._enter_all()

    def _curve(self, run_id: str) -> tuple[list[tuple[int, float]], list[float]]:
        """Return the values that a run would count by, and the epoch of each if it logs that."""
        names = [attempt.name for attempt in self._history.attempts.get(run_id, [])]
        curve = self._finals.so_far(run_id, names)
        logs_no_epochs = self._ends[0] and not self._with_epochs  # as a finished run has shown
        if not curve or logs_no_epochs:
            return curve, []
        table = self._finals.table(run_id, names)
        if not (logged := table.columns.get("epoch", Column()).numbers()).steps:
            return curve, []
        self._with_epochs.add(run_id)
        return curve, [logged.values[max(0, bisect_right(logged.steps, step) - 1)] for step, _ in curve]

    def _size_up(self, run_id: str) -> None:
        """Learn how long a run is, if it uses `sweeper.steps`, which tells that from the start."""
        attempts = self._history.attempts.get(run_id)
        if run_id in self._totals or not attempts:
            return
        progress = curves.progress(self._history.folder.attempt(run_id, attempts[-1].name))
        self._totals[run_id] = total = progress.total_steps
        self._resumable.update([run_id] * progress.resumable)
        if total and self._rule.unit == "steps":
            self._note_pace(total / self._units(run_id))
            self._lengthen(total * (self._scale(run_id) or 1))

    def _note_length(self, run_id: str) -> None:
        curve, epochs = self._curve(run_id)
        if not curve:
            return
        steps, units = curve[-1][0] + 1, self._units(run_id)
        self._ends[0].add(steps / units)
        self._ends[1].add(round(epochs[-1] - math.floor(epochs[0]) + 1, 1) / units if epochs else 0)
        if self._goes_by_twin(run_id) and self._batch(run_id) not in self._paces:
            self._paces[self._batch(run_id)] = steps / units
            self._note_pace(steps / units)
        self._lengthen(steps * (self._scale(run_id) or 1) if self._rule.unit == "steps" else len(curve))

    def _note_pace(self, pace: float) -> None:
        """Count the rungs in steps of the shortest run, so that none is judged before `min_steps` of its own."""
        if pace < self._least_pace:
            self._length, self._least_pace = round(self._length * pace / self._least_pace), pace
            if self._by_steps:
                self._set_rungs()

    def _lengthen(self, length: float) -> None:
        if round(length) > self._length and not (self._rule.min_steps or self._rule.rungs):
            self._length = round(length)
            self._set_rungs()

    def _goes_by_twin(self, run_id: str) -> bool:
        """Say whether only a finished run with the same batch size can tell how long this one is."""
        has_own_measure = self._totals.get(run_id) or run_id in self._with_epochs
        return bool(self._batches) and self._rule.unit == "steps" and not has_own_measure

    def _scale(self, run_id: str) -> float | None:
        """Return how many of the rungs' steps one step of a run is worth, or None if that is not yet known."""
        if self._goes_by_twin(run_id):
            return self._least_pace / pace if (pace := self._paces.get(self._batch(run_id))) else None
        total = self._totals.get(run_id) if self._rule.unit == "steps" else None
        return self._least_pace / (total / self._units(run_id)) if total else 1

    def _units(self, run_id: str) -> float:
        """Return a run's value of `identity.extend`. One that is extended keeps its pace."""
        return self._runs[run_id].extent or 1

    def _batch(self, run_id: str) -> str:
        return repr([self._runs[run_id].params.get(axis) for axis in (*self._batches, *self._lengths)])


def _pruned(history: History, run: Run) -> Attempt | None:
    """Return a run's last attempt if a rule pruned it, and not the user."""
    if history.state(run) is not State.PRUNED or run.id in history.steering.stopped:
        return None
    return last if (last := history.standing(run)[-1]).reason is Reason.PRUNED else None


def with_returning_runs(sweep: Sweep, history: History) -> Sweep:
    """Return the sweep with the pruned runs that it, as it is now, would not have pruned."""
    runs = {run.id: run for run in known_runs(sweep.runs, sweep.space, history)}
    if not (pruned := {run.id: last for run in runs.values() if (last := _pruned(history, run))}):
        return sweep
    settings, rules = sweep.settings, _rules_by_session(history)
    keeps_nan = not settings.metric or settings.metric.nan == "keep"
    doubted = {
        run_id: last.name
        for run_id, last in pruned.items()
        if rules(last.session) != _rule(settings) and (keeps_nan or not last.message)
    }
    followed_up = (sweep.top or {}).get("runs", ())
    back = {
        run_id: last.name for run_id, last in pruned.items() if run_id in followed_up and not last.message
    }
    if not settings.early_stop or not settings.metric:
        back |= doubted
    elif doubted or (axis_names.repeats(settings.repeat, sweep.axes) and not sweep.top and not sweep.recipe):
        pruner = Pruner(sweep, history, Finals(history.folder, settings.model_dump(include=READS)), runs)
        for run in (run for run in runs.values() if run.id in history.attempts):
            pruner.learn(run.id, history.state(run) is State.DONE)
        back |= {run_id: name for run_id, name in doubted.items() if not pruner.is_beaten(run_id)}
        back |= {} if sweep.top or sweep.recipe else pruner.returning()
    if not back:
        return sweep
    note = f"Pruned runs that come back, since this sweep would not have pruned them: {len(back):,}."
    return replace(sweep, revived=back, notes=(*sweep.notes, note))


def _rule(settings: Settings) -> tuple[Any, ...]:
    return settings.early_stop, settings.metric and settings.metric.model_dump(exclude={"target"})


def _rules_by_session(history: History) -> Callable[[str], tuple[Any, ...]]:
    """Return what tells the rule of a session. One that names no grid is from the first release."""
    paths, known = grids.paths(history.folder), dict[str, tuple[Any, ...]]()

    def rule_of(session: str) -> tuple[Any, ...]:
        path = next((one for one in paths if one.stem in history.sessions[session].taken), paths[0])
        if path.stem not in known:
            known[path.stem] = _rule(Settings.from_stored(grids.read(path)["settings"]))
        return known[path.stem]

    return rule_of
