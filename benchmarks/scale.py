"""Measure how time and memory grow with the size of a sweep, and whether `status` stays quick.

    python -m benchmarks.scale

Runs 1,000 and then 10,000 empty runs, and times `status` on 1,000 runs of 4,000 rows beside reading those
rows with the json module.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.overhead import EMPTY, write_project
from sweeper.store import lock
from sweeper.store.folder import Folder
from sweeper.store.results import Results

SWEEPER = [sys.executable, "-m", "sweeper"]


def sweep(project: Path, runs: int) -> tuple[float, float]:
    """Runs it, prints its figures, and returns seconds a run: in all, and between first start and last end."""
    env, folder = write_project(project, EMPTY, runs), Folder(project / "sweeps" / "s")
    began, peak = time.perf_counter(), 0
    process = subprocess.Popen([*SWEEPER, "run", "s.yaml"], cwd=project, env=env, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            if (pid := lock.holder(folder)) and pid != process.pid:
                peak = max(peak, psutil.Process(pid).memory_info().rss)
        time.sleep(0.2)
    whole = (time.perf_counter() - began) / runs
    attempts = list(Results(folder).history.all_attempts())
    assert process.returncode == 0 and len(attempts) == runs
    steady = (max(one.ended or 0 for one in attempts) - min(one.started for one in attempts)) / runs
    print(f"{runs:6,} runs: {whole * 1000:.1f} ms a run, {steady * 1000:.1f} ms once under way; ", end="")
    print(f"controller at most {peak / 1e6:.0f} MB", flush=True)
    return whole, steady


def status(project: Path) -> None:
    """Time `status` on the 1,000 runs just made, with their logs filled out."""
    rows = [
        {"t": step, "step": step, "values": {"loss": 1 / (step + 1), "error": 0.25}} for step in range(4000)
    ]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    logs = list(project.glob("sweeps/s/runs/*/*/metrics.jsonl"))
    for log in logs:
        log.write_text(text + log.read_text())
    for flags in ([], ["--json"]):
        seconds = []
        for _ in range(5):
            began = time.perf_counter()
            subprocess.run(
                [*SWEEPER, "status", "s", *flags], cwd=project, stdout=subprocess.DEVNULL, check=True
            )
            seconds.append(time.perf_counter() - began)
        print(f"status {' '.join(flags)}: {sorted(seconds)[2]:.2f} s (median of 5)")
    began = time.perf_counter()
    count = sum(len([json.loads(line) for line in log.read_text().splitlines()]) for log in logs)
    print(f"json.loads of its {count:,} lines: {time.perf_counter() - began:.1f} s", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        before = sweep(Path(small), 1000)
        status(Path(small))
        after = sweep(Path(large), 10_000)
    print(f"time a run grew {after[0] / before[0]:.2f}x, and {after[1] / before[1]:.2f}x once under way")


if __name__ == "__main__":
    main()
