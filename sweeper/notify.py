"""Sends the user a message through Apprise, from a process of its own, so that a dead endpoint delays nothing.

The URLs are secrets. They travel only in environment variables, which `store.placeholders.Redactor` knows.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sweeper import programs
from sweeper.model import NOTIFY_VARIABLE

if TYPE_CHECKING:
    from sweeper.settings import Settings

PATIENCE_S = 60  # for an endpoint that answers a byte at a time
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 300.0  # between the tries of a message that must arrive


def variables(settings: "Settings") -> dict[str, str]:
    """Return the variables that carry a sweep's URLs to its controller."""
    return {f"{NOTIFY_VARIABLE}{at}": url.get_secret_value() for at, url in enumerate(settings.notify, 1)}


def environment(own: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment with these `variables`, and none that it has inherited."""
    return {name: value for name, value in os.environ.items() if not name.startswith(NOTIFY_VARIABLE)} | dict(
        own
    )


def among(env: Mapping[str, str]) -> dict[str, str]:
    """Return those of the variables that hold a URL."""
    return {name: env[name] for name in env if name.startswith(NOTIFY_VARIABLE)}


def is_usable(url: str) -> bool:
    import apprise

    return bool(apprise.Apprise().add(url))


def start(
    program: str,
    *arguments: object,
    env: Mapping[str, str],
    text: str = "",
    quiet: bool = False,
    wait_s: float = 0,
) -> None:
    """Start a program that outlives this process, if `env` has a URL. It waits at most `wait_s`, and never raises."""
    if not among(env):
        return
    with suppress(OSError):
        process = subprocess.Popen(
            programs.command(program, *arguments),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if quiet else None,
            env=env,
            start_new_session=True,
        )
        waiting = threading.Thread(target=process.wait, daemon=True)
        waiting.start()
        assert process.stdin
        with process.stdin:
            process.stdin.write(text.encode())
        waiting.join(wait_s)


def send(title: str, body: str, env: Mapping[str, str] = os.environ, wait_s: float = 0) -> None:
    """Send one message in the background, to the URLs in `env`."""
    start("notify", env=env, text=json.dumps([title, body]), quiet=True, wait_s=wait_s)


def insist(title: str, body: str, env: Mapping[str, str] = os.environ, unsent: Path | None = None) -> None:
    """Send a message in the background, again and again until each URL has taken it.

    The file `unsent` is deleted once they have. If someone else deletes it, the message is no longer wanted.
    """
    start("notify", env=env, text=json.dumps([title, body, True, unsent and str(unsent)]), quiet=True)


class Sender:
    """Sends each message to each URL from a thread of its own, so that no endpoint holds up another."""

    def __init__(self, urls: Sequence[str], must_arrive: Callable[[], bool] = lambda: False) -> None:
        """A message that fails is sent again for as long as `must_arrive` says so."""
        import apprise  # It is loaded ahead of any message: a rented machine goes soon after its last.

        self._targets, self._must_arrive = [apprise.Apprise(url) for url in urls], must_arrive
        self._threads: list[threading.Thread] = []

    def send(self, title: str, body: str) -> None:
        title, body = (text.encode(errors="backslashreplace").decode() for text in (title, body))
        for number in range(len(self._targets)):
            self._threads.append(threading.Thread(target=self._send, args=[number, title, body]))
            self._threads[-1].start()

    def _send(self, number: int, title: str, body: str) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            with suppress(Exception):  # its text could hold the URL
                if self._targets[number].notify(title=title, body=body, body_format="text"):
                    return
            if pause_s == _FIRST_PAUSE_S:
                print(f"sweeper.notify: URL {number + 1} did not take the message: {title}", file=sys.stderr)
            if self._must_arrive():
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            if not self._must_arrive():
                return

    def finish(self) -> None:
        """Wait for the messages to go. Unless they must arrive, the process is ended after `PATIENCE_S`."""
        signal.alarm(0 if self._must_arrive() else PATIENCE_S)
        for thread in self._threads:
            thread.join()


def main(title: str, body: str, insists: bool = False, unsent: str | None = None) -> None:
    if unsent:  # raises if it has been sent, or if another process is at it
        fcntl.flock(os.open(unsent, os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    sender = Sender(list(among(os.environ).values()), lambda: os.path.exists(unsent) if unsent else insists)
    sender.send(title, body)
    sender.finish()
    if unsent:
        os.unlink(unsent)


if __name__ == "__main__":
    main(*json.load(sys.stdin))
