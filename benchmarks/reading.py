"""Measure what reading metrics adds to a run that prints 1,000 lines a second.

    python benchmarks/reading.py

The run does a fixed amount of work for each line, and is watched as the engine watches it: with all the readers,
and with none. The output is copied to the log either way. "Wall" is the run's time from start to recorded end.
"CPU" is the watcher's, which a machine with no spare core takes from its runs; it depends little on other load.
"""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from sweeper.engine.device import attempt_env
from sweeper.engine.device.attempt import Output, RunningAttempt
from sweeper.engine.device.warm import Server
from sweeper.engine.messages import Assignment
from sweeper.model import Reason, Run
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import Folder
from sweeper.store.placeholders import Redactor
from sweeper.store.series.adding import MetricSettings

LINES = {
    "metrics": "epoch: {epoch} step: {step} loss: {loss:.4f} acc: {acc:.4f} lr: 0.001",
    "text": "[INFO] loaded shard-{step}.tar from the cache",
}
JOB = """import sys
line, count, work = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
for step in range(count):
    sum(range(work))
    print(line.format(epoch=step // 1000, step=step, loss=1 / (step + 1), acc=step / count))
"""


def work_for_a_millisecond() -> int:
    began = time.process_time()
    sum(range(20_000_000))
    return int(20_000 / (time.process_time() - began))


def watch(
    server: Server, line: str, lines: int, work: int, settings: MetricSettings | None
) -> tuple[float, float]:
    """Return the wall and CPU seconds of watching one run."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder(Path(scratch, "sweep"))
        attempt, run_dir = folder.attempt("r", "1"), folder.run_dir("r")
        for path in (attempt.path, run_dir):
            path.mkdir(parents=True)
        argv = [sys.executable, "-u", "-c", JOB, line, str(lines), str(work)]
        assignment = Assignment(Run("r", {}, {}, tuple(argv)), "1", threads=1)
        places = str(attempt.path), str(run_dir), scratch
        context = AttemptContext(*places, None, [], time.time(), 300, f"{scratch}/stop", None, [], "cpu")
        env = attempt_env.environment(os.environ, assignment, context)
        began, cpu_began, over = time.monotonic(), time.process_time(), threading.Event()
        running = RunningAttempt(assignment, context, Output([attempt.output], Redactor([], env)), settings)

        def ask_for_status() -> None:
            while not over.wait(1):
                running.status()

        threading.Thread(target=ask_for_status).start()
        ending = running.watch(server.spawn(env, scratch, argv), grace_s=5)
        over.set()
        assert ending.reason is Reason.DONE, ending.message
        assert ending.status.step == (lines - 1 if settings and "loss" in line else None)
        return time.monotonic() - began, time.process_time() - cpu_began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    server, work = Server([], dict(os.environ), sys.executable), work_for_a_millisecond()
    print(f"Medians of {args.repeats} runs of {1000 * args.seconds:,} lines, on {os.cpu_count()} cores")
    print(
        f"{'lines of':<9} {'wall, unread':>13} {'read':>8} {'added':>7} {'CPU, unread':>12} {'read':>8} {'added':>7}"
    )
    for kind, line in LINES.items():
        pairs = [
            [
                watch(server, line, 1000 * args.seconds, work, settings)
                for settings in (None, MetricSettings())
            ]
            for _ in range(args.repeats)
        ]
        (wall, cpu), (read_wall, read_cpu) = (
            map(statistics.median, zip(*side, strict=True)) for side in zip(*pairs, strict=True)
        )
        print(
            f"{kind:<9} {wall:12.2f}s {read_wall:7.2f}s {read_wall / wall - 1:7.1%} "
            f"{cpu:11.2f}s {read_cpu:7.2f}s {(read_cpu - cpu) / args.seconds:7.1%}"
        )


if __name__ == "__main__":
    main()
