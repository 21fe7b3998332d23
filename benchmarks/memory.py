"""Measure peak memory with one very large run: many rows, a large state, and much output.

    python -m benchmarks.memory [rows] [state] [logs]

Prints the peak resident memory of the actor and the controller, of the run beyond its state, and of `logs`.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from sweeper.store import lock
from sweeper.store.folder import Folder
from sweeper.store.results import Results

SWEEPER = [sys.executable, "-m", "sweeper"]
ROWS, STATE_MB, OUTPUT_MB = 2_000_000, 500, 500
SWEEP = "sweeper: {entry: 'job:main', dashboard: false, metric: {name: loss}, wandb: {mode: disabled}}"
JOBS = {
    "rows": f"""
    for step in sweeper.steps({ROWS}, state={{}}):
        sweeper.log(loss=1 / (step + 1), acc=step / {ROWS})
""",
    "state": f"""
    import numpy, psutil, resource
    weights, mark = numpy.ones({STATE_MB} * 10**6, numpy.uint8), sweeper.run_dir() / "saving"
    before = psutil.Process().memory_info().rss
    extra = lambda: (resource.getrusage(0).ru_maxrss * (1 if psutil.MACOS else 1024) - before) / 1e6
    for step in sweeper.steps(4, weights=weights):
        time.sleep(0.01)
        if step == 3 and not mark.exists():
            mark.write_text(str(extra()))
            raise RuntimeError("once")
    return {{"saving": float(mark.read_text()), "resuming": extra()}}
""",
    "logs": f"""
    sweeper.log(loss=1.0)
    time.sleep(3)
    for _ in range({OUTPUT_MB}):
        sys.stdout.write(("x" * 99 + "\\n") * 10_000)
""",
}


def peaks(project: Path, *words: str) -> dict[str, float]:
    """Run a sweeper command, and return the peak MB of it, its controller and its actor."""
    folder, found = Folder(project / "sweeps" / "s"), dict.fromkeys(("command", "controller", "actor"), 0.0)
    process = subprocess.Popen([*SWEEPER, *words], cwd=project, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            command = psutil.Process(process.pid)
            watched = [("command", command)]
            if pid := lock.holder(folder):
                watched.append(("controller", psutil.Process(pid)))
                family = command.children(recursive=True)
                watched += [("actor", one) for one in family if "ray::Worker" in " ".join(one.cmdline())]
            for name, one in watched:
                found[name] = max(found[name], one.memory_info().rss / 1e6)
        time.sleep(0.1 if words[0] == "run" else 0.01)
    assert process.returncode == 0
    return found


def measure(kind: str, project: Path) -> str:
    (project / "s.yaml").write_text(SWEEP)
    (project / "job.py").write_text(f"import sys, time, sweeper\ndef main(cfg):{JOBS[kind]}")
    ran = peaks(project, "run", "s.yaml", *["sweeper.checkpoint_every=1ms"] * (kind == "state"))
    (run,) = Results(Folder(project / "sweeps" / "s")).runs
    if kind == "rows":
        return f"{ROWS:,} rows: actor {ran['actor']:.0f} MB, controller {ran['controller']:.0f} MB"
    if kind == "state":
        saving, resuming = run.metrics["saving"], run.metrics["resuming"]
        return f"{STATE_MB} MB of state: {saving:.0f} MB more to save it, {resuming:.0f} MB more to resume"
    return f"{OUTPUT_MB} MB of output: logs {peaks(project, 'logs', 's', run.id)['command']:.0f} MB"


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    for kind in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory() as name:
            print(measure(kind, Path(name)), flush=True)
