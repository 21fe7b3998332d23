"""Finds what could stop a sweep on this machine, and the command that fixes it. It changes and rents nothing."""

import json
import os
import platform
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from sweeper import processes, programs
from sweeper.backends.base import Finding
from sweeper.backends.cloud.providers import accounts
from sweeper.backends.cloud.providers.accounts import QUIET
from sweeper.engine import hardware
from sweeper.engine.support import TorchBuild, unsupported
from sweeper.errors import SweeperError
from sweeper.model import GIB
from sweeper.offers.clouds import TERMS
from sweeper.store import leases
from sweeper.store.folder import SWEEPS, shown
from sweeper.tracking import account

_PATIENCE_S = 120
_LEAST_GIB = 2
_PIP = programs.pip()
_TORCH = "import json; from sweeper.trial.probe import torch_build; print('\\n' + json.dumps(torch_build()))"
_WHEELS = {11: "cu118", 12: "cu126", 13: "cu130"}  # by the newest CUDA that a driver runs


def examine() -> Iterator[Finding]:
    """Yield the findings in a fixed order. The slow checks run side by side."""
    clouds = [cloud for cloud in TERMS if accounts.has_key(cloud)]
    with ThreadPoolExecutor() as pool:
        torch, wandb, asked = (
            pool.submit(check_torch),
            pool.submit(check_wandb),
            pool.map(check_cloud, clouds),
        )
        yield from check_python()
        yield from torch.result()
        yield from check_disks()
        yield from check_programs(needed=bool(clouds))
        yield wandb.result()
        yield from asked
    if not clouds:
        text = "no account is set up, so sweeps run only on this machine. For Lambda, say:"
        yield Finding("Clouds", "note", text, accounts.how_to_set_up("lambda"))
    yield from check_leases()


def check_python() -> Iterator[Finding]:
    wrong = {}
    for need in map(Requirement, metadata.requires("sweeper") or []):
        if need.marker is None or need.marker.evaluate({"extra": ""}):
            try:
                if not need.specifier.contains(has := metadata.version(need.name), prereleases=True):
                    wrong[f"{need.name}{need.specifier}"] = f"{need.name} is {has}"
            except metadata.PackageNotFoundError:
                wrong[f"{need.name}{need.specifier}"] = f"{need.name} is missing"
    python = f"{platform.python_version()} at {sys.executable}"
    if wrong:
        fix = f"{_PIP} install {shlex.join(wrong)}"
        yield Finding("Python", "fault", f"{python}: {', '.join(wrong.values())}", fix)
    else:
        yield Finding("Python", "ok", f"{python}, with the packages that sweeper needs")


def check_torch() -> list[Finding]:
    try:
        output = processes.output([sys.executable, "-P", "-c", _TORCH], _PATIENCE_S)
    except processes.Failed as failure:
        fix = f"{_PIP} install --force-reinstall torch torchvision"
        return [Finding("torch", "fault", f"it does not import: {failure}", fix)]
    return list(check_gpus(TorchBuild(**json.loads(output.splitlines()[-1]))))


def check_gpus(build: TorchBuild) -> Iterator[Finding]:
    try:
        gpus = list(map(hardware.Device, hardware.visible_gpus()))
    except SweeperError as error:
        yield Finding("torch", "fault", str(error), "nvidia-smi")
        return
    for gpu in gpus:
        if problem := unsupported(build, gpu, bf16=False):
            yield Finding("torch", "fault", problem, _torch_for(gpu))
        else:
            text = f"{build.version} can use GPU {gpu.id} ({gpu.name}), with driver {gpu.driver}"
            yield Finding("torch", "ok", text)
    if gpus:
        return
    if not shutil.which("nvidia-smi"):
        apple = " --local uses Apple's GPU." if hardware.has_apple_gpu() else ""
        yield Finding("torch", "ok", f"{build.version}. There is no CUDA GPU here.{apple}")
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        yield Finding("torch", "note", "CUDA_VISIBLE_DEVICES hides every GPU", "unset CUDA_VISIBLE_DEVICES")
    else:
        text = (
            "NVIDIA's driver is installed and shows no GPU. After a driver update, reboot. To see its error:"
        )
        yield Finding("torch", "fault", text, "nvidia-smi")


def _torch_for(gpu: hardware.Device) -> str:
    cuda = min((gpu.driver_cuda or 13000) // 1000, max(_WHEELS))
    if gpu.capability and gpu.capability < (7, 5):
        cuda = min(cuda, 12)  # CUDA 13 has dropped these
    if cuda not in _WHEELS:
        return "sudo ubuntu-drivers install  # or your system's way to update NVIDIA's driver"
    wheel = "cu128" if cuda == 12 and gpu.capability and gpu.capability >= (10, 0) else _WHEELS[cuda]
    return f"{_PIP} install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{wheel}"


def check_disks() -> Iterator[Finding]:
    places = {
        SWEEPS.absolute() if SWEEPS.is_dir() else Path.cwd(): "sweeper run CONFIG --dir ANOTHER_FOLDER",
        Path(tempfile.gettempdir()): "export TMPDIR=ANOTHER_FOLDER",
    }
    for path, elsewhere in places.items():
        free_gib = shutil.disk_usage(path).free / GIB
        if not os.access(path, os.W_OK):
            yield Finding("Disk", "fault", f"{path} cannot be written to", elsewhere)
        elif free_gib < _LEAST_GIB:
            yield Finding(
                "Disk", "fault", f"only {free_gib:.1f} GiB is free in {path}. Free some, or:", elsewhere
            )
        else:
            yield Finding("Disk", "ok", f"{free_gib:,.0f} GiB free in {path}")


def check_programs(needed: bool) -> Iterator[Finding]:
    apple = sys.platform == "darwin"
    for program, package in (("ssh", "openssh" if apple else "openssh-client"), ("rsync", "rsync")):
        if path := shutil.which(program):
            yield Finding(program, "ok", path)
        else:
            fix = f"{'brew install' if apple else 'sudo apt-get install'} {package}"
            yield Finding(program, "fault" if needed else "note", "not installed, and renting needs it", fix)


def check_wandb() -> Finding:
    if (mode := account.wanted_mode({"mode": "auto"})) != "auto":
        return Finding("W&B", "note", f"WANDB_MODE is {mode}. To go online:", "unset WANDB_MODE")
    if not account.api_key():
        return Finding("W&B", "note", "there is no key, so nothing is sent", "wandb login")
    from sweeper.tracking import server

    try:
        place = server.with_entity(account.RunGroup(os.environ.get("WANDB_ENTITY") or None, "", "", ""))
    except server.AccessRefused as error:
        unset = "unset WANDB_API_KEY; " if os.environ.get("WANDB_API_KEY") else ""
        return Finding("W&B", "fault", str(error), f"{unset}wandb login --relogin")
    except server.Trouble as error:
        text = f"{error} Check the network and WANDB_BASE_URL, or log offline:"
        return Finding("W&B", "fault", text, "export WANDB_MODE=offline")
    return Finding("W&B", "ok", f"{account.base_url()} accepts the key, for {place.entity}")


def check_cloud(cloud: str) -> Finding:
    title = TERMS[cloud].title
    if not accounts.is_installed(cloud):
        return Finding(
            title, "note", "there is a key, and its client is missing", accounts.how_to_set_up(cloud)
        )
    try:
        processes.output(
            programs.command("cloud-credentials", cloud), _PATIENCE_S, env=QUIET | dict(os.environ)
        )
    except processes.Failed as failure:
        why, _, fix = str(failure).rstrip(".").partition(". Run: ")
        if fix or "vastai set api-key" not in why:
            return Finding(title, "fault", f"{why}. If the key is at fault:", accounts.how_to_log_in(cloud))
        return Finding(title, "fault", why)
    return Finding(title, "ok", "it accepts the key")


def check_leases() -> Iterator[Finding]:
    found, now = leases.open_of_user(), time.time()
    for lease in found:
        what = f"{lease.title}, for {shown(lease.folder.path)}, at ${lease.usd_per_hour:.2f} an hour"
        folder = shlex.quote(lease.folder.name) if lease.folder.exists() else None
        if lease.is_overdue(now):
            yield Finding(
                "Leases", "fault", f"{what}, should have ended", f"sweeper down {folder or '--all'}"
            )
        elif lease.machine.waiting and folder:
            yield Finding(
                "Leases", "fault", f"{what}, is idle: {lease.machine.waiting}", f"sweeper pull {folder}"
            )
        else:
            text = f"{what}, is open, ${lease.usd(now):.2f} so far. To end it:"
            yield Finding("Leases", "note", text, f"sweeper down {folder or '--all'}")
    if not found:
        yield Finding("Leases", "ok", "none is open")
