"""Time the start and the end of a sweep with the defaults, and the rehearsal, each beside a bare peer.

    python -m benchmarks.startup [start] [rehearsal]

The defaults are Ray's dashboard and, with no key, an offline W&B.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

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
def run(config):
    ddd.main(OmegaConf.create(config))
with multiprocessing.get_context("fork").Pool(os.cpu_count()) as pool:
    pool.map(run, json.load(open("configs.json")), chunksize=1)
"""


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


def rehearse_once(folder: Path) -> dict[str, float]:
    words = ["conf/ddd.yaml", "--rehearse"]
    plan = json.loads("".join(line for _, line in timed(folder, [*SWEEPER, "plan", *words, "--json"])[1]))
    (folder / "configs.json").write_text(json.dumps([run["config"] for run in plan["runs"]]))
    began, _, ended = timed(folder, [*SWEEPER, "run", *words])
    script = POOL.format(root=str(Path(__file__).parents[1]))
    pool_began, _, pool_ended = timed(folder, ["-c", script], OMP_NUM_THREADS="1")
    ours, pool = ended - began, pool_ended - pool_began
    return {"The rehearsal, s": ours, "Its runs in a process pool, s": pool, "  as a ratio": ours / pool}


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
