"""Measure how soon the live page shows a large sweep and a new value, and what it costs while nothing happens.

    python -m benchmarks.ui [--runs 10000] [--steps 100] [--repeats 5] [--no-peer]

The sweep is that of benchmarks/report.py. The first showing is timed from the start of `sweeper ui`, with Chromium
already open, until the best config and the curves are drawn. Then a session with a heartbeat begins, as when a sweep
is resumed, and new values are written at random moments. Each is timed until Chromium shows it. CPU time is that
of the server and of all Chromium's processes, over a minute or so that begins 30 s after the last change.

The peer is TensorBoard, on the same values as event files. It is timed only until its server answers with all the
runs, or with the new value, and its CPU time is its server's alone.
"""

import argparse
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import requests
from playwright.sync_api import Page, sync_playwright
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from benchmarks.report import synthetic_sweep
from sweeper.engine.ray.cluster import free_port
from sweeper.model import Run
from sweeper.store import grids, jsonl, lock
from sweeper.store.folder import Folder
from sweeper.store.journal import Journal

SETTLE_S, IDLE_S = 30, 66  # Chromium collects its garbage soon after a page loads
CURVE = "() => byId('curve-plot')?.data?.some((trace) => trace.y.includes(%s))"


@contextmanager
def started(*arguments: str) -> Iterator[psutil.Popen]:
    server = psutil.Popen([sys.executable, "-m", *arguments], stdout=subprocess.PIPE)
    try:
        yield server
    finally:
        server.terminate()
        server.wait()


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} s (at most {max(seconds):.1f})"


def share_of_a_core(processes: list[psutil.Process]) -> str:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes if process.is_running())

    time.sleep(SETTLE_S)
    before = used()
    time.sleep(IDLE_S)
    return f"{(used() - before) / IDLE_S:.1%} of a core"


class Session:
    """Writes what a controller would for some more runs: the journal, their logs and a heartbeat."""

    def __init__(self, folder: Folder, count: int) -> None:
        sweep, self._folder = grids.load(folder), folder
        points = [{"width": -number, "label_noise": 0.0} for number in range(count)]
        self.runs = [Run(f"f{number:011x}", one, one) for number, one in enumerate(points)]
        grids.save(folder, replace(sweep, runs=(*sweep.runs, *self.runs)))
        self._journal = Journal(folder)
        self._journal.write("start", usd_per_hour=0.0, lease=None, cloud=None)
        self._name = f"1-{self._journal.session[5:]}"
        self._live: dict[str, dict[str, Any]] = {}
        for run in self.runs:
            self._journal.write("attempt", run_id=run.id, name=self._name, machine="m", gpus=[])
            self.log(run, 0, 0.5)

    def log(self, run: Run, step: int, value: float) -> None:
        log = jsonl.Appender(self._folder.attempt(run.id, self._name).metrics)
        log.append({"t": step, "step": step, "values": {"test_error": value}})
        log.close()
        self._live = self._live | {
            run.id: {"name": self._name, "step": step, "metrics": {"test_error": value}}
        }

    def end(self, run: Run, value: float) -> None:
        ending: dict[str, Any] = {
            "reason": "done",
            "state": "done",
            "step": 1,
            "metrics": {"test_error": value},
        }
        self._journal.write("end", ended=time.time(), run_id=run.id, name=self._name, **ending)

    def beat(self, over: threading.Event) -> None:
        while not over.wait(0.5):
            beat: dict[str, Any] = {
                "t": time.time(),
                "doing": None,
                "seconds_left": 60,
                "gpus": [],
                "attempts": self._live,
            }
            jsonl.write_json(self._folder.live(self._journal.session), beat)


def measure_page(folder: Folder, tab: Page, repeats: int) -> None:
    def show(server: psutil.Popen) -> None:
        tab.goto(server.stdout.readline().decode().strip(), wait_until="commit")
        tab.wait_for_function(
            "() => document.querySelector('#best .value') && document.querySelector('.js-line')"
        )

    def until(condition: str) -> float:
        return timed(lambda: tab.wait_for_function(condition, polling=30))

    command, firsts = ("sweeper", "ui", str(folder.path), "--no-open", "--port", "0"), []
    for _ in range(repeats):
        tab.goto("about:blank")
        start = time.perf_counter()
        with started(*command) as server:
            show(server)
            firsts.append(time.perf_counter() - start)
    print(f"sweeper ui first shows in {spread(firsts)}")
    with started(*command) as server, lock.held(folder):
        show(server)
        processes = [server, *(one for one in psutil.Process().children(True) if "chrom" in one.name())]
        print(f"  open on a finished sweep: {share_of_a_core(processes)}")
        session, over, chance = Session(folder, 2 * repeats), threading.Event(), random.Random(0)
        threading.Thread(target=session.beat, args=[over], daemon=True).start()
        tab.wait_for_selector("#tally .running")
        print(f"  open on a running sweep that logs nothing: {share_of_a_core(processes)}")
        logged, ranked = [], []
        for number, run in enumerate(session.runs[:-1]):
            time.sleep(chance.random())
            session.log(run, 1, 7 + number)
            logged.append(until(CURVE % (7 + number)))
            time.sleep(chance.random())
            session.end(run, -1 - number)
            ranked.append(
                until(f"() => document.querySelector('#best .value').textContent === '{-1 - number}'")
            )
        over.set()
        print(
            f"  a new value is on its curve in {spread(logged)}, and a new best is shown in {spread(ranked)}"
        )


def append_events(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        for row in rows:
            values = [{"tag": name, "simple_value": value} for name, value in row["values"].items()]
            event = Event(wall_time=time.time(), step=row["step"], summary={"value": values})
            RecordWriter(file).write(event.SerializeToString())


def measure_peer(folder: Folder, logs: Path, repeats: int) -> None:
    runs, port, chance = list(folder.runs.glob("*/*/metrics.jsonl")), free_port(), random.Random(0)
    for number, log in enumerate(runs):
        append_events(logs / str(number) / "events.out.tfevents.0", jsonl.read(log))

    def until(path: str, length: int) -> None:
        while True:
            with suppress(requests.RequestException, json.JSONDecodeError):
                if len(requests.get(f"http://127.0.0.1:{port}/data/plugin/scalars/{path}").json()) >= length:
                    return
            time.sleep(0.25)

    with started("tensorboard.main", f"--logdir={logs}", "--host=127.0.0.1", f"--port={port}") as server:
        print(f"TensorBoard has all the runs in {timed(lambda: until('tags', len(runs))):.1f} s")
        print(f"  with nothing new: {share_of_a_core([server, *server.children(True)])}")
        logged = []
        append_events(
            events := logs / "new" / "events.out.tfevents.0", [{"step": 0, "values": {"loss": 1.0}}]
        )
        until("scalars?run=new&tag=loss", 1)
        for step in range(1, repeats + 1):
            time.sleep(5 * chance.random())
            append_events(events, [{"step": step, "values": {"loss": 1.0}}])
            start = time.perf_counter()
            until("scalars?run=new&tag=loss", step + 1)
            logged.append(time.perf_counter() - start)
        print(f"  its server has a new value in {spread(logged)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = synthetic_sweep(Path(scratch, "sweep"), options.runs, options.steps)
        print(f"{options.runs:,} runs × {options.steps:,} steps × 5 metrics")
        with sync_playwright() as playwright:
            flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            tab = browser.new_page(viewport={"width": 1280, "height": 900})
            tab.set_default_timeout(60_000)
            measure_page(folder, tab, options.repeats)
        if not options.no_peer:
            measure_peer(folder, Path(scratch, "events"), options.repeats)


if __name__ == "__main__":
    main()
