"""Keeps the curves of a sweep that is being watched, so that no row is read twice."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from sweeper.model import State
from sweeper.report.figures.series import Curve, curve_of
from sweeper.store.cost import Cost, cost
from sweeper.store.results import Results, RunResult
from sweeper.store.series.curves import Rows


def version(results: Results, run: RunResult) -> str:
    """Return a text that changes whenever the curve of a run that is not running may have."""
    return (
        f"{results.grid_file.stem[:4]} {run.attempts[-1].name} {run.state} {run.step}" if run.attempts else ""
    )


class LiveCurves(Mapping[str, Curve]):
    """Reads the curves of one snapshot of a sweep as they are asked for, by run id."""

    def __init__(self, results: Results, since: "LiveCurves | None") -> None:
        self._results = results
        self.runs = {run.id: run for run in results.runs}
        self._ended: dict[str, tuple[str, Curve]] = since._ended if since else {}
        followed = since._followed if since else {}
        running = (run.id for run in results.runs if run.state is State.RUNNING)
        self._followed: dict[str, dict[Path, Rows]] = {one: followed.get(one, {}) for one in running}

    def __getitem__(self, run_id: str) -> Curve:
        return self.read(run_id, with_costs=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def read(self, run_id: str, with_costs: bool) -> Curve:
        """Return a run's curve. `with_costs`, it can be drawn over time and dollars."""
        results, run = self._results, self.runs[run_id]
        bill = self._bill if with_costs else None
        if run.state is State.RUNNING:
            return curve_of(run, results.table(run, self._followed[run_id]), bill)
        known, curve = self._ended.get(run_id, (None, None))
        if curve is None or known != version(results, run) or (bill and not curve.spent):
            curve = curve_of(run, results.table(run), bill)
            self._ended[run_id] = version(results, run), curve
        return curve

    @cached_property
    def _bill(self) -> Cost:
        return cost(self._results.history, self._results.billed, pieces=True)
