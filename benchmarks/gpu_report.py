"""Run all that needs a GPU within a time limit, and write one report.

    python -m benchmarks.gpu_report [--minutes 10] [--out gpu-report.md]

It times stacks beside time-sharing and MPS, compares the estimates with the actual times, times bf16 beside fp16
and fp32, times the trainer beside the textbook loop, and runs the GPU tests. It wants an idle GPU, and needs no
network. A part that overruns its share of the time is cut short, and the report says so. Without a GPU it is a dry
run on the CPU.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sweeper.bench import rounds, rows
from sweeper.engine import hardware
from sweeper.store.folder import Folder
from sweeper.store.journal import History

CHECKOUT = Path(__file__).resolve().parents[1]
RUNS, WIDTH = 6, 4
# With this much time the trainer is timed as the study runs it: compiled, packed and stacked.
FULL_MINUTES = 90
_EXIT_S = 10.0  # for a command to end after Ctrl-C
_NEED_IT_IDLE = "race_for_memory or too_large"
_ASK_TORCH = """
import json, torch
gpu = torch.cuda.is_available()
print(json.dumps([torch.__version__, gpu, gpu and torch.cuda.is_bf16_supported(including_emulation=False)]))
"""


class Failed(Exception):
    pass


@dataclass
class Setting:
    scratch: Path
    on_gpu: bool
    precision: str
    full: bool
    deadline: float = 0.0  # of the part that is under way

    def run(self, *words: object, cwd: Path = CHECKOUT, **env: str) -> tuple[str, str]:
        """Run a Python module until the deadline. Return its output, and what went wrong if anything did."""
        command = [sys.executable, "-m", *map(str, words)]
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=os.environ | {"PYTHONUNBUFFERED": "1", "COLUMNS": "120"} | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = process.wait(max(self.deadline - time.monotonic(), 0))
                trouble = f"ended with status {status}" if status else ""
            except subprocess.TimeoutExpired:
                trouble = "ran out of time; raise --minutes"
            finally:
                for number in (signal.SIGINT, signal.SIGKILL):
                    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                        os.killpg(process.pid, number)
                        process.wait(_EXIT_S)
            output.seek(0)
            return output.read(), trouble and f"`python -m {shlex.join(command[2:])}` {trouble}"


def quoted(output: str, lines: int = 40) -> str:
    return "\n".join(["````text", *output.strip().splitlines()[-lines:], "````"])


def packing(setting: Setting) -> Iterator[str]:
    project = setting.scratch / "bench"
    _write_project(project, setting)
    yield f"{RUNS} runs of the study's ResNet at width {WIDTH}, on random images and one GPU. `sweeper bench` saw:\n"
    output, trouble = setting.run("sweeper", "bench", "s.yaml", "--local", cwd=project)
    played = [one for bench in _folder(project).benches() for one in rows.played(History(bench))]
    yield "| Sharing | Runs at once | s/epoch of each | Throughput against one run | GPU use | Cores each | Peak GiB |"
    yield "|---" * 7 + "|"
    for one in played:
        gain, pace = rounds.speed_up(played[0], one), one.sec_per_step
        cells = [
            "stack" if one.stacked else one.sharing_mode,
            str(one.copies),
            f"{pace:.3f}" if pace else one.failure or "-",
            f"{gain:.2f}×" if gain else "-",
            "-" if one.gpu_use is None else f"{one.gpu_use:.0%}",
            f"{one.cores:.2f}",
            f"{one.peak_gpu_bytes / 2**30:.2f}",
        ]
        yield f"| {' | '.join(cells)} |"
    yield f"\n{quoted(output)}\n"
    if trouble:
        raise Failed(trouble)
    modes = rounds.modes(played)
    yield "The whole sweep, with `per_gpu: auto`, against that bench's estimate. Both include start-up.\n"
    yield "| Sharing | Estimate | Actual | Actual against estimate | Attempts |\n" + "|---" * 5 + "|"
    ways = {mode: [f"sweeper.resources.sharing={mode}", "sweeper.stack_size=1"] for mode in modes}
    for way, overrides in (ways | {"stack": ["sweeper.resources.sharing=time"]}).items():
        # The copy has the bench's measurements, and no results.
        copy = shutil.copytree(project, setting.scratch / way)
        output, trouble = setting.run("sweeper", "run", "s.yaml", "--local", *overrides, cwd=copy)
        history = History(_folder(copy))
        if trouble or not (session := history.session) or not session.est_hours:
            yield f"\n{quoted(output)}"
            raise Failed(trouble or "the sweep had no estimate")
        seen = history.measurements.values()
        ran_as = "/".join(
            sorted({f"stack of {one.stacked}" if one.stacked > 1 else one.sharing_mode for one in seen})
        )
        estimate_s, actual_s = session.est_hours * 3600, history.elapsed(session)
        yield (
            f"| {ran_as} | {estimate_s:.0f} s | {actual_s:.0f} s | {actual_s / estimate_s - 1:+.0%} "
            f"| {sum(1 for _ in history.all_attempts())} |"
        )
    if "mps" not in modes:
        yield "\nMPS was not timed: it is not installed here, or does not work."


def _folder(project: Path) -> Folder:
    return Folder(project / "sweeps" / "s")


def _write_project(project: Path, setting: Setting) -> None:
    shutil.copytree(CHECKOUT / "train", project / "train")
    shutil.copy(Path(__file__).with_name("gpu_workload.py"), project / "job.py")
    recipe = {
        "model": "resnet18k",
        "width": WIDTH,
        "optimizer": "adam",
        "lr": 1e-4,
        "seed": 0,
        "data": "cifar10",
        "augment": True,
        "data_root": None,
        "label_noise": 0.0,
        "batch_size": 128,
        "accumulate": 1,
        "precision": setting.precision,
        "eval_every": 1,
        "epochs": 400 if setting.full else 16,
        "fast_path": "graph" if setting.on_gpu else "plain",
    }
    config = {
        "seed": 0,
        "device": "cuda" if setting.on_gpu else "cpu",
        "images": 50_000 if setting.on_gpu else 16,
        "recipe": recipe,
        "sweeper": {
            "entry": "job:main",
            "grid": {"seed": list(range(RUNS))},
            "stack": ["seed"],
            "dashboard": False,
            "wandb": {"mode": "disabled"},
        },
    }
    (project / "s.yaml").write_text(json.dumps(config))


def precisions(setting: Setting) -> Iterator[str]:
    names = ["fp16", "fp32"] if setting.precision == "fp16" else ["bf16", "fp16", "fp32"]
    if "bf16" not in names:
        yield "This GPU has no bf16.\n"
    yield from _time_trainer(setting, "--widths", 1, 8, "--compare-precisions", *names)


def trainer(setting: Setting) -> Iterator[str]:
    if setting.on_gpu and not setting.full:
        yield f"Each run is alone, and none is compiled: for those, give --minutes {FULL_MINUTES}.\n"
    widths = [] if setting.on_gpu else ["--widths", 1, 4]
    yield from _time_trainer(setting, "--precision", setting.precision, *widths)


def _time_trainer(setting: Setting, *options: object) -> Iterator[str]:
    if not setting.on_gpu:
        options += ("--images", 32, "--pack", 1, "--seconds", 0.1)
    elif not setting.full:
        options += ("--images", 5120, "--pack", 1, "--stack", 1, "--seconds", 0.5, "--fast-path", "graph")
    output, trouble = setting.run("benchmarks.trainer", *options)
    yield quoted(output, 120)
    if trouble:
        raise Failed(trouble)


def memory_tests(setting: Setting) -> Iterator[str]:
    return _tests(setting, "-k", _NEED_IT_IDLE)


def other_tests(setting: Setting) -> Iterator[str]:
    workers = min(max(int(hardware.cores()) // 2, 1), 8)
    return _tests(setting, "-k", f"not ({_NEED_IT_IDLE})", "-n", workers, "--maxschedchunk", 1)


def _tests(setting: Setting, *options: object) -> Iterator[str]:
    plain = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={setting.scratch / 'tests'}"]
    output, trouble = setting.run("pytest", "tests/gpu", "-m", "gpu", *plain, *options, OMP_NUM_THREADS="2")
    verdicts = re.findall(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b", output.partition("short test summary")[0])
    yield (
        ", ".join(f"{verdicts.count(kind)} {kind.lower()}" for kind in sorted(set(verdicts))) or "None ended."
    )
    if trouble:
        yield f"\n{quoted(output, 200)}"
        raise Failed(trouble)


# Each part has its share of the time. What one leaves over goes to the later ones.
PARTS: list[tuple[str, float, Callable[[Setting], Iterator[str]]]] = [
    ("Stacks, packing and estimates", 0.40, packing),
    ("Precisions", 0.11, precisions),
    ("The trainer beside the textbook loop", 0.15, trainer),
    ("Tests of running out of memory", 0.10, memory_tests),
    ("Tests of the engine, MPS and the fast paths", 0.24, other_tests),
]


def describe(torch_version: str, on_gpu: bool) -> list[str]:
    """Describe the machine, and leave only its first GPU visible."""
    lines = ["# sweeper on a GPU", ""]
    if not on_gpu:
        lines += [
            "**torch found no CUDA GPU, so this is a dry run on the CPU. Its figures say nothing of a GPU.**",
            "",
        ]
    if gpus := hardware.visible_gpus():
        gpu = hardware.Device(gpus[0])
        os.environ |= {"CUDA_VISIBLE_DEVICES": gpu.id, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        seen = gpu.read()
        lines.append(
            f"- {gpu.name}, driver {gpu.driver}. Before the start, {seen.used_bytes / 2**30:.1f} of "
            f"{seen.memory_bytes / 2**30:.1f} GiB was in use, and it was {seen.use or 0:.0%} busy."
        )
    software = f"Python {platform.python_version()}, torch {torch_version}"
    return [
        *lines,
        f"- {hardware.cores():g} cores, {software}, {time.strftime('%Y-%m-%d')}. Each figure is from one try.",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="the most that it takes (%(default)s)")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"), help="(%(default)s)")
    args, began = parser.parse_args(), time.monotonic()
    if not 1 <= args.minutes < 1e6:
        parser.error("--minutes must be 1 or more")
    try:
        args.out.write_text("")
    except OSError as error:
        parser.error(f"cannot write {args.out}: {error.strerror}. Name another file with --out")
    end = began + args.minutes * 60 - 4 * _EXIT_S
    # torch is asked in another process, so that this one holds nothing on the GPU.
    version, on_gpu, bf16 = json.loads(subprocess.check_output([sys.executable, "-c", _ASK_TORCH]))
    lines, failures = describe(version, on_gpu), 0
    with tempfile.TemporaryDirectory(prefix="gpu-") as scratch:
        precision = "bf16" if bf16 else "fp16" if on_gpu else "fp32"
        setting = Setting(Path(scratch), on_gpu, precision, full=on_gpu and args.minutes >= FULL_MINUTES)
        for index, (title, share, part) in enumerate(PARTS):
            started, verdict = time.monotonic(), "Finished"
            setting.deadline = started + (end - started) * share / sum(one[1] for one in PARTS[index:])
            print(f"{title}: ", end="", flush=True)
            lines += ["", f"## {title}", ""]
            try:
                for line in part(setting):
                    lines.append(line)
                    args.out.write_text("\n".join(lines) + "\n")
            except Failed as error:
                failures, verdict = failures + 1, f"**Not finished**: {error}. Ended"
            lines += ["", f"{verdict} after {time.monotonic() - started:.0f} s."]
            args.out.write_text("\n".join(lines) + "\n")
            print(lines[-1].replace("**", ""), flush=True)
    print(f"The report is {args.out}.{'' if on_gpu else ' There is no GPU here, so it was a dry run.'}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
