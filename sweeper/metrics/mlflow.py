"""Reads the metrics that a run gave to MLflow, from the calls that trial/mlflow_calls.py recorded."""

from sweeper.metrics.rows import RowLog, Subject
from sweeper.store.jsonl import Follower, Record


class Mlflow:
    def __init__(self, subject: Subject) -> None:
        self._log = RowLog(subject.into.mlflow, subject)
        self._calls = Follower(subject.attempt.mlflow_calls)
        self._parents: dict[str, str] = {}
        self._writers: dict[str, str] = {}  # by MLflow's id, which differs from run to run
        self._last: dict[tuple[str, str], tuple[int, list[object]]] = {}  # the step taken, and the call

    def poll(self) -> None:
        for calls in self._calls.batches():
            for call in calls:
                if "parent" in call:
                    self._parents[call["run"]] = call["parent"]
                else:
                    self._take(call)

    def close(self, finished: bool) -> None:
        try:
            self.poll()
        finally:
            self._log.close()

    def _take(self, call: Record) -> None:
        writer = self._writer(call["run"])
        for metric in call["metrics"]:
            name, value, step, milliseconds = metric
            taken, before = self._last.get((writer, name), (-1, []))
            # MLflow sends a metric once for each model that it belongs to, and its default step is always 0.
            if metric != before and not name.startswith("system/"):
                step = max(step, taken + 1) if step == 0 else step
                self._last[writer, name] = step, metric
                self._log.add_at(step, {name: value}, writer, milliseconds and milliseconds / 1000)

    def _writer(self, run: str) -> str:
        if run not in self._writers:
            above = f"{self._writer(self._parents[run])}/" if run in self._parents else ""
            siblings = sum(self._parents.get(one) == self._parents.get(run) for one in self._writers)
            self._writers[run] = f"{above}run_{siblings + 1}"
        return self._writers[run]
