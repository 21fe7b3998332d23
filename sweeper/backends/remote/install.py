"""Installs the sweep's packages, with a build of the user's torch that this machine's driver and GPUs can run.

It runs in SkyPilot's Python before anything of ours is installed, so it uses only the standard library.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from sweeper.offers import gpu_specs, torch_builds

NO_BUILD = 3  # the exit status when no build can run here
_NO_SOLUTION = "No solution found"
_TORCH_PIN = re.compile(r"^torch==.*$", re.MULTILINE)


@dataclass(frozen=True)
class Resolution:
    options: list[str]  # of `uv pip install`
    said: str
    ok: bool

    @property
    def torch(self) -> str | None:
        found = re.search(r"\+ torch==([\w.]+)", self.said)
        return found[1] if found else None


def _resolve(base: Path, backend: str | None = None) -> Resolution:
    """Ask uv what it would install."""
    options = [f"--torch-backend={backend}"] if backend else []
    options += ["-r", str(base / "requirements.txt")]
    (base / "torch.txt").write_text("\n".join(_TORCH_PIN.findall((base / "constraints.txt").read_text())))
    # The laptop's versions need not agree with each other. Then only torch's and those named directly are kept.
    for constraints in ("constraints.txt", "torch.txt"):
        tried = [*options, "-c", str(base / constraints)]
        done = subprocess.run(["uv", "pip", "install", "--dry-run", *tried], capture_output=True, text=True)
        if not done.returncode:
            break
    return Resolution(tried, done.stderr, not done.returncode)


def choose(base: Path, driver_cuda: float | None, capability: int) -> tuple[Resolution | None, str]:
    """Return what to install, and what to tell the user about it. `driver_cuda` is None without a GPU."""
    usual = _resolve(base)
    if not usual.ok or not usual.torch:
        return usual, ""
    if driver_cuda is None:  # the CPU build is gigabytes smaller
        small = _resolve(base, "cpu")
        return small if small.ok and small.torch == usual.torch else usual, ""
    cuda = torch_builds.cuda_in(usual.said)
    if cuda and torch_builds.runs(cuda, driver_cuda, capability):
        return usual, ""
    for cuda in torch_builds.alternatives(usual.torch, driver_cuda, capability):
        other = _resolve(base, f"cu{cuda * 10:.0f}")
        if other.ok and other.torch == usual.torch:
            why = f"The machine's driver stops at CUDA {driver_cuda}"
            return other, f"{why}, so it has the CUDA {cuda} build of torch {usual.torch}."
        if not other.ok and _NO_SOLUTION not in other.said:  # the network's fault, not the driver's
            return other, ""
    return None, (
        f"its driver stops at CUDA {driver_cuda}, and torch {usual.torch} has no build for that and its GPU. "
        "To use such machines, install an older torch here"
    )


def _sync(base: Path, options: list[str], driver_cuda: float | None, capability: int) -> int:
    """Install just what uv.lock holds. A machine that cannot run its torch is no reason to change that."""
    command = [
        "uv",
        "sync",
        "--frozen",
        "--inexact",
        "--python",
        f"{os.environ['VIRTUAL_ENV']}/bin/python",
        *options,
    ]
    planned = subprocess.run([*command, "--dry-run"], capture_output=True, text=True)
    torch = Resolution(options, planned.stderr, not planned.returncode).torch
    if torch and driver_cuda:
        cuda = torch_builds.cuda_in(planned.stderr)
        if cuda and not torch_builds.runs(cuda, driver_cuda, capability):
            print(
                f"its driver stops at CUDA {driver_cuda}, and cannot run uv.lock's torch {torch} on its GPU"
            )
            return NO_BUILD
        (base / "uses-torch").touch()
    return subprocess.run(command).returncode


def main(base: Path, wanted: Path) -> int:
    """Install into the active environment what the files in `wanted` list."""
    driver_cuda, capability = None, 0
    if (base / "promised.json").exists():
        driver_cuda = torch_builds.driver_cuda(json.loads((base / "found.json").read_text())["cuda"])
        capability = gpu_specs.GPU_SPECS[json.loads((base / "promised.json").read_text())["card"]].capability
    elif (base / "driver.json").exists():  # an SSH host's, from nvidia-smi
        driver_cuda, capability = json.loads((base / "driver.json").read_text())
    if (wanted / "sync.json").exists():
        return _sync(base, json.loads((wanted / "sync.json").read_text()), driver_cuda, capability)
    chosen, note = choose(wanted, driver_cuda, capability)
    if chosen is None or not chosen.ok:
        print(chosen.said if chosen else note)
        return 1 if chosen else NO_BUILD
    (base / "note").write_text(note)
    if chosen.torch and driver_cuda:
        (base / "uses-torch").touch()
    return subprocess.run(["uv", "pip", "install", *chosen.options]).returncode


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
