"""Says which runs' results cannot be held against each other: those of another summary, length or code."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sweeper import axis_names
from sweeper.model import State
from sweeper.nested import flatten
from sweeper.store.results import RunResult
from sweeper.store.versions import Differences, contributing


@dataclass(frozen=True)
class Basis:
    """Holds what the best config's results stand on."""

    best: Sequence[RunResult] = ()  # its finished runs
    code: Differences = Differences()  # noqa: RUF009  (it is frozen)

    def differences(self, runs: Sequence[RunResult], others: Sequence[RunResult] | None = None) -> list[str]:
        """Return in what these finished runs differ among themselves, or from `others`, by default the best."""
        every = [*(self.best if others is None else others), *runs]
        lengths = {run.length or run.run.extent for run in every}
        # A key's name is only a hint, as `n_steps` may be a rollout's.
        is_shorter = len({run.step for run in every}) > 1 and len({_named_lengths(run) for run in every}) > 1
        differs = {
            "summary": len({run.summary for run in every}) > 1,
            "length": len(lengths - {None}) > 1 or is_shorter,
            "code": not self.code.agree(run.id for run in every),
        }
        return [what for what, holds in differs.items() if holds]

    def marks(self, run: RunResult) -> Iterator[str]:
        """Yield what to know of a finished run before comparing it with the best, or with a fresh one."""
        if run.state is not State.DONE:
            return
        if is_older := self.code.is_older(run.id):
            yield "with older code"
        for what in self.differences([run], self.best[:1]):
            if what != "code" or not (is_older or any(run is one for one in self.best)):
                yield f"with other {what}" if what == "code" else f"of another {what}"
        if is_extended(run):
            yield "extended" + " under an old schedule" * any(
                attempt.old_schedule for attempt in run.attempts
            )
        if run.cut_from:
            yield "read from a longer run"


def is_extended(run: RunResult) -> bool:
    """Say whether a run went on from work that was done for another length, which a schedule may have gone by."""
    lengths = {attempt.extent for attempt in contributing(run.attempts)}
    return len(lengths) > 1 or any(attempt.old_schedule for attempt in run.attempts)


def _named_lengths(run: RunResult) -> str:
    values = flatten(run.run.config)
    return repr([(key, value) for key, value in values.items() if axis_names.is_length(key)])
