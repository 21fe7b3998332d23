"""Check the claim protocol on 10,000 simulated schedules, and measure what claiming costs many workers.

    python -m benchmarks.workers [simulate] [claim] [alone]

`claim` drives the real controller's bookkeeping, on real files, for runs that take a minute of simulated time. The
workers take turns in one process, so that each one's time is its own. Its peer is a lone controller, which claims
nothing. `alone` times whole sweeps of empty runs in a folder that was never shared, and in one that was.

`claim` counts journaling, claiming and reading the other workers' journals. It leaves out start-up, writing
heartbeats, and looking for requests and for who sends to W&B.
"""

import argparse
import gc
import heapq
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.overhead import EMPTY, write_project
from sweeper.engine.agenda import Agenda
from sweeper.engine.claiming import Member
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Ending, Status
from sweeper.engine.others import Others
from sweeper.model import Reason, Run, State, Sweep
from sweeper.schedule.policy import Scheduler
from sweeper.settings import Settings
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.results import Results
from sweeper.store.sharing import starts
from sweeper.store.sharing.presence import Presence
from sweeper.store.storage import Disk

RUN_S, BEAT_S, TURN_S = 60.0, 20.0, 2.01
NETWORK_CALL_S = 0.0005  # an assumed round trip to a file server
_FILE_CALLS = {"open", "os.link", "os.rename", "os.remove", "os.mkdir", "os.listdir", "os.scandir"}


def simulate(schedules: int) -> None:
    world, began = import_module("tests.workers.simulator").World, time.process_time()
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(schedules):
            counts += world(seed, Path(scratch)).play()
    print(
        f"{schedules:,} schedules passed in {time.process_time() - began:.0f} s: {dict(counts)}", flush=True
    )


class Meter:
    """Is the simulated clock, which also runs while a worker is busy, and counts the calls to the file system."""

    def __init__(self) -> None:
        self.calls, self._at, self._since = 0, 0.0, time.process_time()
        sys.addaudithook(self._count)

    def _count(self, event: str, _: tuple[Any, ...]) -> None:
        self.calls += event in _FILE_CALLS

    def set(self, t: float) -> None:
        self._at, self._since = t, time.process_time()

    def monotonic(self) -> float:
        return self._at + time.process_time() - self._since


class Worker:
    """Does a controller's bookkeeping for one run at a time."""

    def __init__(self, sweep: Sweep, results: Results, start: starts.SweepStart | None, meter: Meter) -> None:
        self.ledger = ledger = Ledger(results.folder, "s", 0)
        # Each worker is on a machine of its own.
        ledger.write("start", pid=1, pid_space=ledger.session, start=start and start.name)
        if start:
            disk = Disk(results.folder.path)
            presence = Presence(disk, ledger.history, clock=meter.monotonic)
            ledger.share(Member(ledger.session, disk, ledger.history, presence, ledger.record), start)
        self.agenda = Agenda(sweep, results, ledger, scheduler := Scheduler(1), "")
        self._scheduler, self.others = scheduler, Others(ledger, self.agenda) if start else None
        self.running: dict[str, tuple[Run, str, float]] = {}

    def turn(self, now: float) -> None:
        """End the run if its time is up, read the others' journals if that is due, and start the next."""
        for run, name, ends_at in list(self.running.values()):
            if now >= ends_at:
                self.ledger.end(run, Ending(Reason.DONE, Status(name, step=0, metrics={"loss": 1.0})))
                del self.running[run.id]
        if self.others:
            self.others.follow(self.running, None)
            assert not self.others.superseded()
        while not self.running and self._scheduler.waiting:
            run = self._scheduler._waiting.first(1)[0].run
            self._scheduler.remove(run.id)
            if self.agenda.claim(run):
                name, _ = self.ledger.begin(self.agenda.take(run.id), machine="m", gpus=[])
                self.running[run.id] = run, name, now + RUN_S


def claim(workers: int, runs: int, meter: Meter, shared: bool = True) -> None:
    with tempfile.TemporaryDirectory() as scratch, patch("sweeper.engine.others.time", meter):
        (folder := Folder(Path(scratch, "s"))).create()
        points = tuple(Run(f"{number:012x}", {"i": number}, {"i": number}) for number in range(runs))
        sweep = Sweep("s", "s.yaml", Path(scratch), Settings.model_validate({"entry": "a:b"}), ("i",), points)
        grids.save(folder, sweep)
        start = starts.SweepStart("start", None, []) if shared else None
        if start:
            starts.save(folder, start)
        results, chance = Results(folder), random.Random(0)
        team = [Worker(sweep, results, start, meter) for _ in range(workers)]
        turns = sorted((chance.uniform(0, RUN_S), number) for number in range(workers))
        seconds, calls, beat_at = 0.0, 0, [0.0] * workers
        while turns:
            now, number = heapq.heappop(turns)
            worker = team[number]
            if now >= beat_at[number]:  # a lone controller beats too, so this is not counted
                beat_at[number] = now + BEAT_S
                worker.ledger.write_live(t=now + 1)
            meter.set(now)
            began, before = time.process_time(), meter.calls
            worker.turn(now)
            seconds, calls = seconds + time.process_time() - began, calls + meter.calls - before
            for _, _, ends_at in worker.running.values():
                heapq.heappush(turns, (min(ends_at, now + (TURN_S if shared else RUN_S)), number))
        attempts = list(History(folder).all_attempts())
        assert len(attempts) == runs and all(one.state is State.DONE for one in attempts)
    remote_s = (seconds + calls * NETWORK_CALL_S) / runs
    print(
        f"{workers:3} {'workers' if shared else 'alone  '} {runs:6,} runs: {1000 * seconds / runs:6.1f} ms and "
        f"{calls / runs:5.0f} file calls a run, {seconds / runs / RUN_S:.2%} of a minute "
        f"({remote_s / RUN_S:.2%} at 0.5 ms a call); {seconds / workers:.1f} s for each worker",
        flush=True,
    )


def alone(other: Path | None, runs: int = 200, repeats: int = 3) -> None:
    kinds = ["never shared", "shared", *([str(other)] if other else [])]
    seconds: dict[str, list[float]] = {kind: [] for kind in kinds}
    for kind in kinds * repeats:
        with tempfile.TemporaryDirectory() as scratch:
            env, began = write_project(Path(scratch), EMPTY, runs), time.perf_counter()
            env["PYTHONPATH"] = str(other.absolute() if other and kind == str(other) else Path.cwd())
            command = [sys.executable, "-m", "sweeper", "run", "s.yaml", *["--join"] * (kind == "shared")]
            subprocess.run(command, cwd=scratch, env=env, stdout=subprocess.DEVNULL, check=True)
            seconds[kind].append(time.perf_counter() - began)
    for kind, times in seconds.items():
        print(
            f"{runs} empty runs, {kind}: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["simulate", "claim", "alone"])
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--sizes", default="16x1000,64x1000,64x10000", help="workers x runs")
    parser.add_argument("--other", type=Path, help="a checkout of another version, for `alone` to time too")
    options = parser.parse_args()
    if "simulate" in options.parts:
        simulate(options.schedules)
    if "claim" in options.parts:
        gc.disable()  # a collection would go through the objects of all the workers, and be charged to one
        claim(1, 1000, meter := Meter(), shared=False)
        for size in options.sizes.split(","):
            workers, runs = map(int, size.split("x"))
            claim(workers, runs, meter)
            gc.collect()
    if "alone" in options.parts:
        alone(options.other)


if __name__ == "__main__":
    main()
