"""Time `sweeper plan` and `sweeper --help`, beside Hydra's own compose and a bare Python.

    python benchmarks/plan.py [--runs 10000] [--repeats 5]

`plan` is timed as a whole process, on the bundled study with as many seeds as make up the runs. Hydra composes
and resolves a sample of the same points in a process that is already warm, and its time is scaled up.
Also times the refusal of configs that are past a limit, with the process's peak memory.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf, open_dict

from sweeper.config import bundle_root

SWEEPER = str(Path(sys.executable).with_name("sweeper"))
SAMPLE = 50
SEARCH = (
    "{lr: 1, depth: 2, opt: adam, sweeper: {entry: 'json:loads', search: {method: random, runs: 100000}}}"
)
LEVELS = range(40)
PAST_A_LIMIT = {
    "runs": "a: 0\nb: 0\nsweeper: {entry: 'json:loads', grid: {a: range(99999), b: range(99999)}}",
    "axes": "sweeper:\n  grid:\n" + "".join(f"    +a{n}: range(99999)\n" for n in LEVELS),
    "aliases": "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in LEVELS),
    "nesting": "a: " + "[" * 400_000 + "]" * 400_000,
    "interpolated text": "a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in LEVELS),
    "interpolated lists": "a0: [1]\n" + "".join(f"a{n + 1}: ['${{a{n}}}', '${{a{n}}}']\n" for n in LEVELS),
    "file size": "a: 1\n" * 10**6,
}


def timed(command: list[str], folder: str, status: int = 0) -> tuple[float, float, bytes]:
    """Run a command, and return its seconds, peak megabytes and output."""
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        output = process.stdout.read()
        _, code, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(code)
    assert process.returncode == status, command
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), output


def hydra_seconds_per_run() -> float:
    with initialize_config_dir(str(bundle_root() / "conf"), version_base="1.3"):
        compose("ddd")
        start = time.perf_counter()
        for seed in range(SAMPLE):
            config = compose("ddd", ["model.width=2", "label_noise=0.1", f"seed={seed}"])
            with open_dict(config):
                del config["sweeper"]
            OmegaConf.to_container(config, resolve=True)
    return (time.perf_counter() - start) / SAMPLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    axes = ["model.width=1,2,4,8,16", "label_noise=0,0.1", f"seed=range({options.runs // 10})"]
    with tempfile.TemporaryDirectory() as folder:
        # First, while this process is small: a child's peak starts from its parent's.
        for name, text in PAST_A_LIMIT.items():
            Path(folder, "s.yaml").write_text(text)
            seconds, megabytes, _ = timed([SWEEPER, "plan", "s.yaml", "--entry=json:loads"], folder, status=2)
            print(f"refusing {name}: {seconds:.2f} s, {megabytes:.0f} MB (targets 2 s, 500 MB)")
        for name, command in (
            ("python -c pass", [sys.executable, "-c", "pass"]),
            ("sweeper --help (target 0.3 s)", [SWEEPER, "--help"]),
        ):
            print(
                f"{name}: {statistics.median(timed(command, folder)[0] for _ in range(options.repeats)):.3f} s"
            )
        plan = [SWEEPER, "plan", "conf/ddd.yaml", *axes, "--local", "--json"]
        tries = [timed(plan, folder) for _ in range(options.repeats)]
        drawn = ["lr=tag(log,interval(1e-5,1))", "depth=int(interval(1,12))", "opt=choice(adam,sgd,lion)"]
        Path(folder, "s.yaml").write_text(SEARCH)
        search_s, search_megabytes, _ = timed([SWEEPER, "plan", "s.yaml", *drawn], folder)
    print(f"sweeper plan, a random search of 100,000 runs: {search_s:.1f} s, {search_megabytes:.0f} MB")
    runs = len(json.loads(tries[0][2])["runs"])
    seconds = statistics.median(one[0] for one in tries)
    print(f"sweeper plan, {runs:,} runs (target 10 s for 10,000): {seconds:.2f} s, {tries[0][1]:.0f} MB")
    print(f"Hydra's compose, scaled up from {SAMPLE} runs: {hydra_seconds_per_run() * runs:.0f} s")


if __name__ == "__main__":
    main()
