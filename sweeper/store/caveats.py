"""Finds the reasons to doubt a sweep's numbers that lie in how its runs were resumed or recorded."""

from sweeper.formatting import count
from sweeper.store.results import Results

_MOST_NAMED = 5


def caveats(results: Results) -> list[str]:
    """Return a sentence or two for each reason."""
    return _old_schedules(results)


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
        f"with a fresh run: {_listed(list(marked))}. To train afresh, raise sweeper.identity.version."
    ]


def _listed(labels: list[str]) -> str:
    more = len(labels) - _MOST_NAMED
    return "; ".join(labels[:_MOST_NAMED]) + (f" and {count(more, 'other run')}" if more > 0 else "")
