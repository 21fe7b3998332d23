"""Time the start and the end of a sweep with the defaults, and the rehearsal, each beside a bare peer.

    python -m benchmarks.startup [start] [rehearsal]

The defaults are Ray's dashboard and, with no key, no W&B. The rehearsal has two peers, each a bare process
pool: one trains the runs one by one, with the last trainer that had no stacks, which is read from git. The other gives
today's trainer one stack for each width, the widest first.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from sweeper.engine.ray.cluster import ray_environment

TRIES = 3
SWEEPER = ["-m", "sweeper"]
JOB = """import time
def main(cfg):
    with open("times", "a") as file:
        print(time.time(), file=file, flush=True)
        time.sleep(cfg["seconds"])
        print(time.time(), file=file)
    return {"loss": cfg["x"]}
"""
SWEEP = (
    "{x: 0, seconds: 6, sweeper: {entry: 'job:main', grid: {x: [1, 2]}, resources: {gpus: 0, per_gpu: 2}}}"
)
RAY = """import ray, job
ray.init(address="local", include_dashboard=True, object_store_memory=100 << 20)
ray.get(ray.remote(job.main).remote({"seconds": 0, "x": 1}))
"""
POOL = """import json, multiprocessing, os, sys
sys.path.insert(0, {root!r})
from omegaconf import OmegaConf
from train import ddd
def run(job):
    ddd.main(list(map(OmegaConf.create, job)) if isinstance(job, list) else OmegaConf.create(job))
with multiprocessing.get_context("fork").Pool(os.cpu_count()) as pool:
    pool.map(run, json.load(open("jobs.json")), chunksize=1)
"""
CHECKOUT = Path(__file__).resolve().parents[1]
BEFORE_STACKS = "46d4216"


def timed(folder: Path, words: list[str], **env: str) -> tuple[float, list[tuple[float, str]], float]:
    """Run Python, and return when it began, each line of its output with its time, and when it ended."""
    own = {name: value for name, value in os.environ.items() if name != "WANDB_API_KEY"}
    own |= {"HOME": str(folder), "WANDB_ERROR_REPORTING": "false", **env}
    began = time.time()
    command = [sys.executable, *words]
    with subprocess.Popen(command, cwd=folder, env=own, stdout=subprocess.PIPE, text=True) as process:
        lines = [(time.time(), line) for line in process.stdout or ()]
    assert process.returncode == 0, lines
    return began, lines, time.time()


def marks(folder: Path) -> list[float]:
    """Return the times at which the runs began and ended, and forget them."""
    found = sorted(map(float, (folder / "times").read_text().split()))
    (folder / "times").unlink()
    return found


def start_once(folder: Path) -> dict[str, float]:
    (folder / "job.py").write_text(JOB)
    (folder / "s.yaml").write_text(SWEEP)
    env = ray_environment(folder) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": str(folder)}
    bare = -timed(folder, ["-c", RAY], **env)[0] + marks(folder)[0]
    began, lines, ended = timed(folder, [*SWEEPER, "run", "s.yaml"])
    first, *_, last = marks(folder)
    summary = next(at for at, line in lines if line.startswith("Best"))
    again, _, again_ended = timed(folder, [*SWEEPER, "run", "s.yaml"])
    return {
        "A bare Ray's first task, s": bare,
        "The first run, s": first - began,
        "  as a ratio": (first - began) / bare,
        "From the last run's end to the summary, s": summary - last,
        "  and to the exit, with the report written, s": ended - last,
        "Nothing is left to run, s": again_ended - again,
    }


def pool_seconds(folder: Path, root: Path, jobs: list[Any]) -> float:
    """Time a pool that calls the trainer under `root` with each job, which is a config or a list of them."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    began, _, ended = timed(folder, ["-c", POOL.format(root=str(root))], OMP_NUM_THREADS="1")
    return ended - began


def rehearse_once(folder: Path) -> dict[str, float]:
    archive = subprocess.run(["git", "archive", BEFORE_STACKS, "train"], cwd=CHECKOUT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(
            f"The baseline is the trainer of commit {BEFORE_STACKS}. Use a clone that has the whole history."
        )
    (old := folder / "old").mkdir()
    subprocess.run(["tar", "-x"], cwd=old, input=archive.stdout, check=True)

    words = ["conf/ddd.yaml", "--rehearse"]
    plan = json.loads("".join(line for _, line in timed(folder, [*SWEEPER, "plan", *words, "--json"])[1]))
    configs = [run["config"] for run in plan["runs"]]
    widths = sorted({config["model"]["width"] for config in configs}, reverse=True)
    stacks = [[config for config in configs if config["model"]["width"] == width] for width in widths]
    began, _, ended = timed(folder, [*SWEEPER, "run", *words])
    ours, one_by_one, stacked = (
        ended - began,
        pool_seconds(folder, old, configs),
        pool_seconds(folder, CHECKOUT, stacks),
    )
    return {
        "The rehearsal, s": ours,
        "A process pool, one run at a time, s": one_by_one,
        "  the rehearsal's speed against that": one_by_one / ours,
        "A process pool, stacked by hand, s": stacked,
        "  the rehearsal's time against that": ours / stacked,
    }


def main() -> None:
    parts = {"start": (start_once, TRIES), "rehearsal": (rehearse_once, 1)}
    for once, tries in (parts[name] for name in sys.argv[1:] or parts):
        found = []
        for _ in range(tries):
            with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
                found.append(once(Path(name)))
        for title in found[0]:
            figures = [one[title] for one in found]
            print(
                f"{title:48} {median(figures):6.2f}  ({min(figures):.2f} to {max(figures):.2f})", flush=True
            )


if __name__ == "__main__":
    main()
