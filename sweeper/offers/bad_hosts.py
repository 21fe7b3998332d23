"""Remembers the Vast hosts that have failed this user, so that they are avoided for a while."""

import time
from contextlib import closing, suppress
from pathlib import Path

from sweeper.store import jsonl
from sweeper.store.leases import user_dir

DAY_S = 86400


def path() -> Path:
    return user_dir() / "vast-hosts.jsonl"


def remember(machine_id: int, reason: str, days: float = 30) -> None:
    # A full disk must not keep us from releasing the machine and trying the next.
    with suppress(OSError), closing(jsonl.Appender(path())) as file:
        file.append({"machine_id": machine_id, "reason": reason, "until": time.time() + days * DAY_S})


def avoided() -> dict[int, str]:
    """Return why each avoided host is avoided, by its machine id."""
    return {
        line["machine_id"]: str(line.get("reason"))
        for line in jsonl.read(path())
        if isinstance(line.get("machine_id"), int)
        and isinstance(line.get("until"), int | float)
        and line["until"] > time.time()
    }
