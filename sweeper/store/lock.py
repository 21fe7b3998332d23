"""Lets one controller at a time use a folder. The kernel drops the lock when its holder dies, however it dies."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sweeper.errors import SweeperError
from sweeper.store.folder import Folder
from sweeper.waiting import wait_until


class AlreadyRunning(SweeperError):
    pass


@contextmanager
def held(folder: Folder, inherited: int | None = None) -> Iterator[int]:
    """Hold the lock and yield its descriptor. A child that inherits it can take the lock over with no gap."""
    with open(folder.lock if inherited is None else inherited, "ab", buffering=0) as file:
        os.set_inheritable(file.fileno(), False)
        if not wait_until(lambda: _try(file.fileno(), fcntl.LOCK_EX), 0.5, 0.01):  # a reader holds it to look
            raise AlreadyRunning(f"{folder.path} is already running.")
        file.truncate(0)
        file.write(b"%d" % os.getpid())
        yield file.fileno()


def holder(folder: Folder) -> int | None:
    """Return the process id of the controller on this machine, if there is one."""
    try:
        with open(folder.lock) as file:
            if _try(file.fileno(), fcntl.LOCK_SH):
                return None
            time.sleep(0 if os.fstat(file.fileno()).st_size else 0.05)
            return int(file.read())
    except (FileNotFoundError, ValueError):
        return None


def _try(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # Some network disks have no locks. There the heartbeat says who is running.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
    return True
