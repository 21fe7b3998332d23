"""Tells Unix time in a way that keeps durations right when someone sets the wall clock."""

import time

_AT_ZERO = time.time() - time.monotonic()


def now() -> float:
    """Return the wall clock's time as this process started, plus the time that has really passed since."""
    return _AT_ZERO + time.monotonic()


def deadline(unix_time: float) -> float:
    """Return a wall-clock deadline on the scale of `now`. If the clocks disagree, it comes by the one that is ahead."""
    return unix_time - max(0.0, time.time() - now())
