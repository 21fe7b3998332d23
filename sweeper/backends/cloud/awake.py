"""Keeps this computer from going to sleep by itself while machines depend on it."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_MACOS = ["caffeinate", "-is"]
_LINUX = ["systemd-inhibit", "--what=sleep", "--who=sweeper", "--why=A rented machine needs this computer"]


@contextmanager
def keeping_awake() -> Iterator[None]:
    """Hold off sleep, where the system lets us. The hold lasts as long as `cat`, whose input ends with this process."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(
                subprocess.Popen(
                    [*(_MACOS if sys.platform == "darwin" else _LINUX), "cat"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # so that it asks for no password, and outlasts Ctrl-C
                )
            )
        yield
