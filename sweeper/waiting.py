"""Waits for a condition, tries a call again, and makes calls side by side. It needs only the standard library."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")


def wait_until(condition: Callable[[], _T], timeout_s: float = math.inf, every_s: float = 0.1) -> _T:
    """Call `condition` until it returns something true or the time is up, and return its last result."""
    give_up = time.monotonic() + timeout_s
    while not (result := condition()) and time.monotonic() < give_up:
        time.sleep(every_s)
    return result


def retry(
    call: Callable[[], _T], errors: type[Exception] | tuple[type[Exception], ...], pauses_s: Iterable[float]
) -> _T:
    """Return what `call` returns, trying again after each pause if it raises one of `errors`."""
    for pause_s in pauses_s:
        try:
            return call()
        except errors:
            time.sleep(pause_s)
    return call()


def side_by_side(call: Callable[[Any], _T], items: Sequence[Any]) -> list[_T]:
    """Make a call for each item at once, so that one machine's trouble holds up no other."""
    if len(items) < 2:
        return [call(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(call, items))
