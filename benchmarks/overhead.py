"""Run the same grids through sweeper and its peers, two runs at a time. Entries have dashboards and tracking off.

    pip install -e '.[peers]'
    python benchmarks/overhead.py

Each figure is the wall time of a new interpreter, from launch to exit: imports, start-up and, for sweeper,
the report all count. Every run leaves its process id, which shows that it ran and whether it ran afresh.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sweeper.engine.ray.cluster import ray_environment

EMPTY = "pass"
SECOND = "import time; time.sleep(1)"
TINY = """import torch
    torch.manual_seed(cfg["i"])
    net = torch.nn.Sequential(torch.nn.Linear(40, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(net.parameters())
    inputs, labels = torch.randn(128, 40), torch.randint(10, (128,))
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()"""
JOB = """import os
def main(cfg):
    {body}
    with open(os.environ["RAN"], "a") as file:
        print(cfg["i"], os.getpid(), file=file)
"""
SWEEP = """i: 0
sweeper:
  entry: job:main
  grid: {{i: "range({runs})"}}
  resources: {{gpus: 0, per_gpu: 2}}
  dashboard: false
  wandb: {{mode: disabled}}
"""
TUNE = """import os, ray, job
from ray import tune
ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
tune.Tuner(
    job.main,
    param_space={{"i": tune.grid_search(list(range({runs})))}},
    tune_config=tune.TuneConfig(reuse_actors={reuse}),
    run_config=tune.RunConfig(storage_path=os.getcwd(), verbose=0),
).fit()
"""
HYDRA = """import sys, hydra, job
@hydra.main(version_base=None)
def main(cfg):
    job.main(cfg)
if __name__ == "__main__":
    sys.argv += ["-m", "+i=range({runs})", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    main()
"""
POOL = """import multiprocessing, job
if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        pool.map(job.main, [{{"i": i}} for i in range({runs})], chunksize=1)
"""
PEERS = {"sweeper": None, "tune": TUNE, "tune-reuse": TUNE, "hydra-joblib": HYDRA, "pool": POOL}
SCRIPT = """import argparse, job
parser = argparse.ArgumentParser()
parser.add_argument("--i", type=int)
job.main(vars(parser.parse_args()))
"""
# Shell commands that run that script. sweeper has Ray's dashboard here, and an offline W&B.
TYPED = {
    "sweeper": "{python} -m sweeper run sweeper.resources.per_gpu=2 -- {python} main.py '--i=range({runs})'",
    "xargs": "seq 0 {last} | xargs -P 2 -I @ {python} main.py --i=@",
}


def write_project(folder: Path, body: str, runs: int) -> dict[str, str]:
    (folder / "job.py").write_text(JOB.format(body=body))
    (folder / "s.yaml").write_text(SWEEP.format(runs=runs))
    return {**os.environ, "RAN": str(folder / "ran"), "OMP_NUM_THREADS": "1"}


def measure(peer: str, body: str, runs: int, typed: bool = False) -> tuple[float, int]:
    """Return the seconds taken, and how many processes the runs had between them."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        env, command = write_project(folder, body, runs), [sys.executable, "-m", "sweeper", "run", "s.yaml"]
        if typed:
            (folder / "main.py").write_text(SCRIPT)
            command = [
                "sh",
                "-c",
                TYPED[peer].format(python=shlex.quote(sys.executable), runs=runs, last=runs - 1),
            ]
            env |= {"WANDB_MODE": "offline"}
        elif script := PEERS[peer]:
            (folder / "main.py").write_text(script.format(runs=runs, reuse=peer == "tune-reuse"))
            command = [sys.executable, "main.py"]
            env |= ray_environment(folder) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": name}
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(f"{peer} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
        ran = [line.split() for line in (folder / "ran").read_text().splitlines()]
        assert sorted(int(i) for i, _ in ran) == list(range(runs)), f"{peer} did not run each point once"
        return seconds, len({pid for _, pid in ran})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    peers = parser.parse_args().peers
    cases = [
        ("empty runs", EMPTY, 200, False),
        ("tiny PyTorch runs", TINY, 40, False),
        ("typed commands of a second", SECOND, 100, True),
    ]
    for title, body, runs, typed in cases:
        print(f"{runs} {title}", flush=True)
        first = None
        for peer in TYPED if typed else peers:
            seconds, processes = measure(peer, body, runs, typed)
            first = first or seconds
            print(f"  {peer:13} {seconds:7.1f} s {seconds / first:6.2f}x {processes:4} processes", flush=True)


if __name__ == "__main__":
    main()
