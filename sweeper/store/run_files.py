"""Says whether the files in a run's own folder are those of the result that is shown for it."""

import re

from sweeper.formatting import listed
from sweeper.model import State
from sweeper.store import cleaned
from sweeper.store.results import Results, RunResult

LIKE_A_CHECKPOINT = re.compile(
    r"\.(pth?|ckpt|safetensors|h5|keras|msgpack|pdparams|pkl)(\.tar)?$|ckpt|checkpoint|model[^/]*\.(zip|bin)$",
    re.IGNORECASE,
)


def mismatch(results: Results, run: RunResult) -> str | None:
    """Return why a finished run's files are not its result's, to follow its name, or None if they are."""
    if run.state is not State.DONE or not run.attempts:
        return None
    attempts, key = results.history.attempts[run.id], results.length_key
    if run.cut_from or attempts[-1] is not run.attempts[-1]:
        return (
            f"was trained beyond the {key} that it is ranked at, so its files are not those of that result. "
            f"They are from {key}={attempts[-1].extent or 0:g}: "
            f"run {results.name} with that, as with --top, or `sweeper redo` this run."
        )
    if deleted := cleaned.own_files(results.attempt_dir(attempts[-1])):
        return f"lost {listed(deleted)} to `sweeper clean`. To train it again: sweeper redo {results.name} {run.id}"
    return None


def doubt(run: RunResult) -> str | None:
    """Return a sentence if a finished run's folder has files of an earlier attempt, which it did not resume."""
    if run.state is not State.DONE or not run.attempts or not (old := run.attempts[-1].old_files):
        return None
    return f"has files of an attempt that did not finish, which its last did not read: {listed(old)}."
