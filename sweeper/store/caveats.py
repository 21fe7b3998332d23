"""Finds the reasons to doubt a sweep's numbers that lie in how its runs were resumed or recorded."""

from sweeper.formatting import count, listed
from sweeper.model import State
from sweeper.store.damage import fingerprint
from sweeper.store.folder import shown
from sweeper.store.results import Results

_MOST_NAMED = 5


def caveats(results: Results) -> list[str]:
    """Return a sentence or two for each reason. It reads every finished run's log."""
    return [*journal_damage(results), *_log_damage(results), *_old_schedules(results)]


def journal_damage(results: Results) -> list[str]:
    history, said = results.history, []
    for session, lines in history.damaged.items():
        said.append(
            f"{shown(results.folder.journal(session))} is damaged: {count(lines, 'line')} could not be read."
        )
    if runs := {attempt.run_id for attempt in history.recovered}:
        said.append(
            f"The journal has lost {count(len(runs), 'run')}, now recovered from the runs' own folders."
        )
    return [" ".join([*said, "Times and costs may be incomplete."])] if said else []


def _log_damage(results: Results) -> list[str]:
    damaged = {}
    for run in results.runs:
        for attempt in run.attempts if run.state is State.DONE else ():
            path = results.attempt_dir(attempt).metrics
            # A rented machine is not sent the folders of finished runs.
            if attempt.log and path.parent.exists() and fingerprint(path, attempt.log[0]) != attempt.log:
                damaged[run.label] = path
    if not damaged:
        return []
    return [
        f"{shown(next(iter(damaged.values())))} is damaged. Final metrics are safe in the journal, but do not "
        f"trust the curve of: {listed(list(damaged), _MOST_NAMED, '; ')}."
    ]


def _old_schedules(results: Results) -> list[str]:
    marked = {
        run.label: attempt.old_schedule
        for run in results.runs
        for attempt in run.attempts
        if attempt.old_schedule
    }
    if not marked:
        return []
    return [
        f"Extended with a scheduler for the old length ({next(iter(marked.values()))}), and so not comparable "
        f"with a fresh run: {listed(list(marked), _MOST_NAMED, '; ')}. To train afresh, raise sweeper.identity.version."
    ]
