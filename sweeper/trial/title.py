"""Shows a run's name in `ps` and `top`, on Linux. It must load in any Python, with only the standard library.

The setproctitle package is compiled, so it cannot be lent to the project's own environment.
"""

import os
import sys
from contextlib import suppress

VARIABLE = "SWEEPER_TITLE"  # "sweeper SWEEP [ID] LABEL"


def set_short_name() -> None:
    """Set the name that `top` and a plain `ps` show, which is cut to 15 bytes."""
    if VARIABLE in os.environ:
        with suppress(OSError), open("/proc/self/comm", "wb") as file:
            title = os.environ[VARIABLE]
            file.write(os.fsencode(title.partition("] ")[2] or title))


def set_command_line() -> None:
    """Write the title over this process's arguments, as far as they reach. A fork has the warm server's."""
    if VARIABLE not in os.environ or not sys.platform.startswith("linux"):
        return
    import ctypes

    with suppress(OSError, ValueError), open("/proc/self/stat", "rb") as file:
        # These are arg_start and arg_end in proc(5).
        start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])
        if 0 < start < end:
            title = os.fsencode(os.environ[VARIABLE])[: end - start - 1]
            ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
