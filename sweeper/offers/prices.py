"""Keeps SkyPilot's catalog files fresh in SkyPilot's own cache, so that it launches from the rows we ranked.

SkyPilot's own download has no time limit, never refreshes Vast's, and marks a file as new when it fails.
"""

import gzip
import hashlib
import http.client
import os
import threading
import time
import urllib.request
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sweeper.store.jsonl import swap_in

_SOURCES = (
    "https://raw.githubusercontent.com/skypilot-org/skypilot-catalog/master/catalogs",
    "https://skypilot-catalog.s3.us-east-1.amazonaws.com/catalogs",
)
_VERSION = "v8"
FRESH_S = 7 * 3600  # how often the catalogs are rebuilt
PATIENCE_S = 8.0  # for all the downloads together


@dataclass(frozen=True)
class Catalog:
    cloud: str
    path: Path
    data: bytes
    age_s: float
    stale: bool = False  # it was due for a refresh, which failed


def path(cloud: str, name: str = "vms.csv") -> Path:
    return Path.home() / ".sky" / "catalogs" / _VERSION / cloud / name


def _digest_path(cloud: str) -> Path:
    return path(f".meta/{cloud}", "vms.csv.md5")


def _digest(data: bytes) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).hexdigest().encode()


def catalogs(clouds: Sequence[str]) -> dict[str, Catalog]:
    """Return each cloud's newest catalog. One that is neither cached nor reachable is left out."""
    found = {cloud: catalog for cloud in clouds if (catalog := _cached(cloud))}
    downloaded: dict[str, bytes] = {}
    # Daemons, because nothing can interrupt a name look-up that hangs.
    threads = [
        threading.Thread(target=_download, args=(cloud, downloaded), daemon=True)
        for cloud in clouds
        if cloud not in found or found[cloud].stale
    ]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + PATIENCE_S
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    for cloud, data in downloaded.copy().items():
        found[cloud] = Catalog(cloud, path(cloud), data, 0.0)
        with suppress(OSError):  # a home that is full or read-only only loses the cache
            swap_in(path(cloud), data)
            swap_in(_digest_path(cloud), _digest(data))
    return found


def _cached(cloud: str) -> Catalog | None:
    try:
        data, written = path(cloud).read_bytes(), path(cloud).stat().st_mtime
    except OSError:
        return None
    # As in SkyPilot, a file that does not match its digest is the user's own, and is never replaced.
    with suppress(OSError):
        if _digest_path(cloud).read_bytes() == _digest(data):
            age_s = max(0.0, time.time() - _digest_path(cloud).stat().st_mtime)
            return Catalog(cloud, path(cloud), data, age_s, stale=age_s > FRESH_S)
    return Catalog(cloud, path(cloud), data, max(0.0, time.time() - written))


def _download(cloud: str, into: dict[str, bytes]) -> None:
    mirror = os.environ.get("SWEEPER_CATALOG_URL")
    for source in [mirror.rstrip("/")] if mirror else _SOURCES:
        with suppress(OSError, ValueError, EOFError, zlib.error, http.client.HTTPException):
            url = f"{source}/{_VERSION}/{cloud}/vms.csv"
            request = urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})
            with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
                data = reply.read()
                if reply.headers.get("Content-Encoding") == "gzip":
                    data = gzip.decompress(data)
            if b"InstanceType" in data.partition(b"\n")[0]:  # and not a hotel's log-in page
                into[cloud] = data
                return
