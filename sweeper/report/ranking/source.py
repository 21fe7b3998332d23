"""Says what a ranking needs to know of a sweep, so that several sweeps can be ranked as one."""

from typing import Protocol

from sweeper.store.cost import Cost
from sweeper.store.jsonl import Record
from sweeper.store.results import RunResult
from sweeper.store.schema import StoredSettings
from sweeper.store.series.columns import Table
from sweeper.store.versions import Differences, Version, differences


class Source(Protocol):
    """Stands for a sweep's `Results`, or a `Comparison` of several."""

    runs: list[RunResult]
    axes: list[str]
    settings: StoredSettings
    grid: Record

    @property
    def cost(self) -> Cost: ...

    def versions(self, run: RunResult) -> list[tuple[float, Version]]: ...

    def table(self, run: RunResult) -> Table: ...

    def sources(self, run: RunResult) -> dict[str, str]: ...


def code_differences(results: Source) -> Differences:
    return differences({run.id: results.versions(run) for run in results.runs})
