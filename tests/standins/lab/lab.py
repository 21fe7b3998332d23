"""A laptop and a few shared machines, each a set of namespaces with the real sshd, and an ordinary user on all."""

import itertools
import os
import shutil
import subprocess
import sys
import textwrap
from importlib import metadata
from pathlib import Path

import psutil

from sweeper.store.folder import Folder
from sweeper.store.results import Results
from tests.project import CHECKOUT
from tests.standins.cloud import laptop
from tests.standins.cloud.machine import Hardware
from tests.standins.cloud.world import World, wait_for
from tests.standins.lab.image import Image

NO_GPU = Hardware()
# Ray would otherwise take a minute to give up on a host whose cable is pulled.
_IMPATIENT = {
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "4",
}


class Laptop(laptop.Laptop):
    def __init__(self, world):
        packages = metadata.distribution("ray").locate_file("")
        env = {"PYTHONPATH": str(CHECKOUT), "COLUMNS": "200"}
        self.machine = world.machine(NO_GPU, mounts=[CHECKOUT, sys.prefix, packages], env=env)
        self._numbers = itertools.count(1)
        key = world.path / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        self.machine.write(".ssh/lab", key.read_text(), 0o600)
        self.public_key = key.with_suffix(".pub").read_text()
        for name in ("config", "known_hosts"):
            self.machine.write(f".ssh/{name}", "", 0o600)
        self.switch_on()

    def append(self, path, text):
        with open(self.machine.file(path), "a") as file:
            file.write(text)


class Lab:
    def __init__(self, path):
        self.world = World(path, Image())
        self.laptop, self.hosts = Laptop(self.world), {}
        self.folder = Folder(self.laptop.machine.file(f"{laptop.PROJECT}/sweeps/sweep"))
        self.sweeper, self.start, self.json = self.laptop.sweeper, self.laptop.start, self.laptop.json

    def add(self, name, hardware=NO_GPU, on=True, known=True, has_uv=True, ssh="", env=None):
        """Add a host that the laptop's SSH config knows by this name. `ssh` is a further line for that."""
        # The stub of curl comes first, so that nothing can ask for a host outside the lab.
        path = f"/usr/local/stubs:{sys.base_prefix}/bin:/usr/bin:/usr/sbin"
        path += f":{self.world.image.path}/tools/bin" * has_uv
        env = {"PATH": path, **_IMPATIENT, **(env or {})}
        host = self.hosts[name] = self.world.machine(hardware, public_key=self.laptop.public_key, env=env)
        files = host.disk / "files"
        (files / "etc/sudoers").write_text("")
        (files / "usr/local/stubs").mkdir()
        (files / "usr/local/stubs/curl").symlink_to("/usr/bin/false")
        if hardware.gpus:
            shutil.copy(Path(__file__).with_name("nvidia-smi"), files / "usr/local/stubs")
            (files / "usr/local/standin/claims").chmod(0o666)
        host.write(".bashrc", "echo Welcome to the lab\n")
        self.laptop.append(
            ".ssh/config", f"Host {name}\n HostName {host.address}\n IdentityFile ~/.ssh/lab\n {ssh}\n"
        )
        if known:
            self.laptop.append(
                ".ssh/known_hosts", f"{host.address} {(files / 'etc/ssh/key.pub').read_text()}"
            )
        if on:
            self.switch_on(name)
        return host

    def switch_on(self, name):
        self.hosts[name].boot()
        wait_for(self.hosts[name].is_up, f"{name} to boot")

    def write(self, name, text):
        self.laptop.machine.write(f"{laptop.PROJECT}/{name}", textwrap.dedent(text))

    def results(self):
        return Results(self.folder)

    def folder_on(self, name):
        """Return the sweep folder, or the copy of it, that a host has under the default `dir`."""
        found = self.hosts[name].file(".sweeper/hosts").glob(f"*/{name}/.sweeper/node/sweep/sweep.json")
        return next((Folder(path.parent) for path in found), None)


def root_of(machine):
    """Return the machine's whole file tree, as seen from outside."""
    return Path(f"/proc/{psutil.Process(machine._process.pid).children()[0].pid}/root")


def processes(machine):
    """Return what runs on a machine besides its first process and sshd."""
    found = []
    for process in psutil.Process(machine._process.pid).children(recursive=True):
        try:
            if process.status() != psutil.STATUS_ZOMBIE and (
                process.uids().real != os.getuid() and not process.name().startswith("sshd")
            ):
                found.append(process)
        except psutil.Error:
            continue
    return found
