"""Does for the live page what `sweeper status` does first: fetches other machines' files, and asks after jobs."""

import logging
import threading
import time
from typing import TYPE_CHECKING

from sweeper.backends import registry
from sweeper.errors import SweeperError
from sweeper.formatting import time_of_day
from sweeper.store import leases
from sweeper.store.folder import Folder

if TYPE_CHECKING:
    from sweeper.backends.base import BackendStatus

_PAUSE_S = 10


class Backends:
    """Asks in a thread of its own, as a machine may be slow to answer. It is the back ends' `Listener` too."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._wanted = folder, threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._said: list[str] = []
        self._kept: list[str] = []
        self.status: BackendStatus | None = None  # until there is something to say

    def ask(self) -> None:
        """Have `status` brought up to date soon. One thread at a time may call this."""
        if all(map(registry.is_only_local, [self._folder, *self._folder.side_sweeps()])):
            return
        self._wanted.set()
        if self._thread.ident is None:
            self._thread.start()

    def warn(self, text: str) -> None:
        self._said.append(text)

    say = reassure = alarm = warn

    def _serve(self) -> None:
        while self._wanted.wait():
            self._wanted.clear()
            began = time.monotonic()
            self.status = self.look()
            time.sleep(max(_PAUSE_S, 4 * (time.monotonic() - began)))

    def look(self) -> "BackendStatus | None":
        from sweeper.app import jobs
        from sweeper.backends.base import BackendStatus

        self._said, found = [], BackendStatus()
        unsettled = self._unsettled()
        try:
            for backend in jobs.remote(self._folder, self):
                backend.refresh()
            found = jobs.status(self._folder, self)
        except SweeperError as error:
            self.warn(str(error))
        except Exception as error:  # whatever it is, the page must say so, and ask again
            self.warn(f"This may be out of date: {error!r}")
        # How a lease ended is said only once, and no later command repeats it.
        if unsettled - self._unsettled():
            for text in self._said:
                self._kept.append(f"{time_of_day(time.time())}: {text}")
                logging.getLogger(__name__).warning("%s: %s", self._folder.name, text)
            self._said = []
        warnings = [*self._kept, *self._said, *found.warnings]
        has_news = found.lines or warnings or found.is_queued
        return BackendStatus(found.lines, warnings, is_queued=found.is_queued) if has_news else None

    def _unsettled(self) -> set[str]:
        return {job.id for job in leases.unsettled(self._folder)}
