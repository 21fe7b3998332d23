"""Gives a sweep's exit status."""

from sweeper.store.results import Results


def exit_status(results: Results) -> int:
    return results.exit_status
