"""Downloads a file from the first of several mirrors that delivers it intact."""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

SILENCE_S = 30.0  # A mirror that sends nothing for this long has failed.
WINDOW_S = 15.0  # The speed is judged and printed this often.
LEAST_BYTES_PER_S = 300e3  # At this speed CIFAR takes ten minutes.
MOST_BYTES = 500e6  # The largest archive has 170 MB, and a faulty mirror must not fill the disk.


class _TooSlow(OSError):
    pass


def fetch(urls: Sequence[str], path: Path, md5: str) -> None:
    """Download the file with this checksum to `path`, unless it is there already.

    The last address may be as slow as it likes. If it fails, so may those that were left for being slow.
    """
    if path.is_file() and hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest() == md5:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    queue = [(url, LEAST_BYTES_PER_S) for url in urls[:-1]] + [(urls[-1], 0.0)]
    failures = []
    while queue:
        url, least_bytes_per_s = queue.pop(0)
        print(f"Downloading {url}", flush=True)
        with tempfile.TemporaryFile(dir=path.parent) as received:
            try:
                _receive(url, received, path.name, md5, least_bytes_per_s)
            except (OSError, HTTPException) as error:
                failures.append(f"{url}: {error}")
                print(f"Gave up on {failures[-1]}", flush=True)
                if isinstance(error, _TooSlow):
                    queue.append((url, 0.0))
                continue
            received.seek(0)
            with path.open("wb") as file:
                shutil.copyfileobj(received, file)
            return
    raise OSError("\n".join(failures))


def _receive(url: str, file: IO[bytes], name: str, md5: str, least_bytes_per_s: float) -> None:
    digest, host = hashlib.md5(usedforsecurity=False), urlsplit(url).hostname
    with urlopen(Request(url, headers={"User-Agent": "sweeper"}), timeout=SILENCE_S) as reply:
        of_total = f" of {reply.length / 1e6:.1f}" if reply.length else ""
        since, size_then = time.monotonic(), 0
        # Unlike `read`, `read1` returns whatever has arrived, so a trickle cannot put off the checks.
        while chunk := reply.read1(1 << 20):
            file.write(chunk)
            digest.update(chunk)
            now, size = time.monotonic(), file.tell()
            if size > MOST_BYTES:
                raise OSError("the file is too large to be the right one")
            if now - since >= WINDOW_S and reply.length != 0:
                bytes_per_s = (size - size_then) / (now - since)
                speed = f"{bytes_per_s / 1e3:,.0f} kB/s"
                print(f"{name}: {size / 1e6:.1f}{of_total} MB from {host} at {speed}", flush=True)
                if bytes_per_s < least_bytes_per_s:
                    raise _TooSlow(f"{speed} is too slow")
                since, size_then = now, size
    if digest.hexdigest() != md5:
        raise OSError("the file has the wrong checksum")
