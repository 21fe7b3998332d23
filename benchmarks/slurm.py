"""Run one grid through sweeper and through Hydra's submitit launcher, on the same Slurm cluster.

    pip install -e '.[peers]'
    python -m benchmarks.slurm        # as root, with Debian's slurmctld, slurmd, slurm-client and munge

Both get the same app and the same launcher settings: at most two jobs at once, each with one core. The
cluster is the tests' own. Allocation time is the sum of the jobs' times in Slurm's own records, which
count whole seconds. Time to finish is that of the command.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from benchmarks.overhead import TINY
from tests.standins.slurm import Cluster

APP = """import os, hydra
@hydra.main(version_base=None, config_path=".", config_name="config")
def main(cfg):
    {body}
    with open(os.environ["RAN"], "a") as file:
        print(cfg["i"], file=file)
if __name__ == "__main__":
    main()
"""
CONFIG = """defaults: [_self_, {override hydra/launcher: submitit_slurm}]
i: 0
hydra:
  launcher: {partition: gpu, timeout_min: 10, cpus_per_task: 1, mem_gb: 4, array_parallelism: 2}
"""
QUIET = ["sweeper.dashboard=false", "sweeper.wandb.mode=disabled"]
PEERS = {
    "submitit": ["app.py", "--multirun"],
    "sweeper-entry": ["-m", "sweeper", "run", "config.yaml", "--slurm", "--entry=app:main", *QUIET],
    "sweeper-command": [
        "-m",
        "sweeper",
        "run",
        "--slurm",
        *QUIET,
        "--",
        "python",
        "app.py",
        "--multirun",
    ],
}


def measure(cluster: Cluster, words: list[str], runs: int) -> tuple[int, float, float]:
    """Return the number of jobs, their seconds of allocation, and the seconds until the command returned."""
    with tempfile.TemporaryDirectory() as name:
        folder, before = Path(name), len(cluster.completed())
        (folder / "app.py").write_text(APP.format(body=TINY))
        (folder / "config.yaml").write_text(CONFIG)
        env = {**os.environ, **cluster.env, "RAN": str(folder / "ran"), "OMP_NUM_THREADS": "1"}
        began = time.perf_counter()
        argv = [sys.executable, *words, f"i=range({runs})"]
        done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(f"{words} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        assert sorted(map(int, (folder / "ran").read_text().split())) == list(range(runs))
        while cluster.queue():
            time.sleep(0.2)
    jobs = cluster.completed()[before:]
    held = (datetime.fromisoformat(job["EndTime"]) - datetime.fromisoformat(job["StartTime"]) for job in jobs)
    return len(jobs), sum(one.total_seconds() for one in held), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    runs = options.runs
    print(f"{runs} tiny PyTorch runs{'jobs':>12}{'allocation':>14}{'to finish':>14}")
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name)) as cluster:
        for peer in options.peers:
            jobs, held_s, seconds = measure(cluster, PEERS[peer], runs)
            print(f"  {peer:24}{jobs:6}{held_s:12.0f} s{seconds:12.1f} s", flush=True)


if __name__ == "__main__":
    main()
