"""One stand-in machine: a set of namespaces with its own disk, running sshd."""

import os
import re
import shlex
import socket
import stat
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.standins import nvml
from tests.standins.cloud.image import UID

HERE = Path(__file__).parent
_LIBRARIES = "usr/local/standin"
_DRIVERS = {12040: "550.54", 12060: "560.35", 12080: "570.86", 13000: "580.65"}


@dataclass(frozen=True)
class Hardware:
    card: str = ""  # as the driver names it
    gpus: int = 0
    gpu_mib: int = 0
    speed: float = 1.0  # training code reads it from STANDIN_SPEED, and sleeps accordingly
    cuda: int = 13000  # the newest that the driver runs
    broken_runtime: bool = False  # SkyPilot's runtime cannot be installed
    compiler: bool = True
    sshd: bool = True  # it runs one without being told to


def driver_number(cuda):
    """Return 12080 for "12.8"."""
    major, minor = str(cuda).split(".")
    return int(major) * 1000 + int(minor) * 10


class Machine:
    def __init__(
        self, world, number, hardware, user="ubuntu", public_key="", cloud=None, mounts=(), env=None
    ):
        self.world, self.hardware, self.user = world, hardware, user
        self.name, self.address = f"m{number}", f"10.77.0.{number}"
        self.disk = world.path / self.name
        self.home = "/root" if user == "root" else f"/home/{user}"
        self.uid = 0 if user == "root" else UID
        self._baked = world.image.home(cloud) if cloud and not hardware.broken_runtime else ""
        self._mounts, self._process = mounts, None
        image = world.image.path
        self.env = {
            "PATH": f"/usr/bin:/usr/sbin:{sys.base_prefix}/bin:{image}/tools/bin",
            **dict.fromkeys(("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"), "/etc/standin.pem"),
            "UV_OFFLINE": "1",
            "UV_FIND_LINKS": f"{image}/wheels",
            "UV_CACHE_DIR": f"{image}/uv",
            "UV_LINK_MODE": "symlink",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": f"{image}/wheels",
            "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": "http://127.0.0.1:9",
            "OMP_NUM_THREADS": "1",
            "RAY_worker_niceness": "0",  # or SkyPilot's jobs would starve on a busy test machine
            **(env or {}),
        }
        self._install_gpus()
        self._lay_out(public_key)

    def file(self, path):
        """A path under the user's home, as seen from outside. It outlasts the machine, for a post-mortem."""
        return self.disk / "home" / path

    def write(self, path, text, mode=0o644):
        """Put a file under the user's home, before the boot or on a machine that is not baked."""
        self.file(path).parent.mkdir(parents=True, exist_ok=True)
        self.file(path).write_text(text)
        self.file(path).chmod(mode)
        for owned in (Path(path), *Path(path).parents):
            os.chown(self.file(owned), self.uid, self.uid)

    def _install_gpus(self):
        libraries, hardware = self.disk / "files" / _LIBRARIES, self.hardware
        libraries.mkdir(parents=True)
        if not hardware.gpus:
            return
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-o", libraries / "libcuda.so.1", HERE / "cuda.c"], check=True
        )
        cards = [(hardware.card, hardware.gpu_mib / 1024, (8, 6))] * hardware.gpus
        self.env |= nvml.build(
            libraries, cards, hardware.cuda, _DRIVERS[hardware.cuda], seen_at=f"/{_LIBRARIES}"
        )
        self.env |= {
            "STANDIN_CARD": hardware.card,
            "STANDIN_GPUS": str(hardware.gpus),
            "STANDIN_GPU_MIB": str(hardware.gpu_mib),
            "STANDIN_CUDA": str(hardware.cuda),
            "STANDIN_SPEED": str(hardware.speed),
        }

    def _lay_out(self, public_key):
        world, files = self.world, self.disk / "files"
        users = f"ubuntu:*:{UID}:{UID}::/home/ubuntu:/bin/bash\nroot:*:0:0::/root:/bin/bash\n"
        hosts = {"localhost": "127.0.0.1", self.name: self.address} | world.hosts
        variables = " ".join(f'"{name}={value}"' for name, value in self.env.items())
        for name, text in {
            "passwd": users + "sshd:*:1501:65534::/run/sshd:/usr/sbin/nologin\n",
            "group": f"root:x:0:\ntty:x:5:\nubuntu:x:{UID}:\n",
            "hosts": "".join(f"{address} {host}\n" for host, address in hosts.items()),
            "resolv.conf": "",
            "pip.conf": "",
            "xdg/pip/pip.conf": "",
            "profile": "",
            "standin.pem": "".join((world.path / f"{host}.pem").read_text() for host in world.hosts),
            "sudoers": "Defaults !use_pty, !pam_session, !pam_acct_mgmt\nALL ALL=(ALL) NOPASSWD:ALL\n",
            "ssh/sshd_config": "HostKey /etc/ssh/key\nUsePAM no\nPasswordAuthentication no\nStrictModes no\n"
            f"MaxSessions 200\nMaxStartups 150:30:200\nSetEnv {variables}\n",
        }.items():
            (files / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
            (files / "etc" / name).write_text(text)
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", files / "etc/ssh/key"], check=True
        )
        self.write(".ssh/authorized_keys", public_key + "\n")
        (self.disk / "tmp").mkdir()  # a test may put a file there before the boot is over
        (self.disk / "uv").mkdir()
        os.chown(self.disk / "uv", self.uid, self.uid)
        if self._baked:  # Vast's SDK takes its certificates from nowhere else
            bundle = "skypilot-runtime/lib/python3.10/site-packages/certifi/cacert.pem"
            self.write(bundle, (files / "etc/standin.pem").read_text())
        if not self.hardware.sshd:
            (files / "etc/ssh/not-at-boot").touch()
        for name in () if self.hardware.compiler else Path("/usr/bin").glob("*"):
            if re.fullmatch(r"(.*-)?(cc|gcc|g\+\+|c\+\+|clang)(-\d+)?", name.name):
                (files / "usr/bin").mkdir(exist_ok=True)
                os.mknod(files / "usr/bin" / name.name, stat.S_IFCHR, 0)  # hides it, in an overlay
        if self.hardware.broken_runtime:
            self.write(".local/bin/uv", f'#!/bin/sh\nexec {world.image.path}/tools/bin/uv "$@"\n', 0o755)
            self.write("skypilot-runtime", "A file is in the way.\n")

    def boot(self):
        """A second boot keeps the disk."""
        image = self.world.image.path
        (self.disk / "tmp/booted").unlink(missing_ok=True)
        mounts = [image / "tools", image / "wheels", *self._mounts]
        mounts += [] if sys.base_prefix == "/usr" else [sys.base_prefix]
        argv = [
            "setpriv",
            "--pdeathsig",
            "KILL",
            "unshare",
            "-npmuif",
            "--kill-child",
            "bash",
            HERE / "machine.sh",
        ]
        argv += [
            self.name,
            self.address,
            self.disk,
            image,
            self.home,
            self._baked,
            *mounts,
        ]
        with open(self.disk / "console.log", "ab") as log:
            self._process = self.world.inside(
                subprocess.Popen, argv, stdout=log, stderr=log, stdin=subprocess.DEVNULL
            )
        pid, outer = self._process.pid, self.world.inside(os.readlink, "/proc/thread-self/ns/net")
        while os.readlink(f"/proc/{pid}/ns/net") == outer:
            time.sleep(0.01)
        mac = f"02:00:00:00:01:{int(self.name[1:]):02x}"  # the same after a reboot
        self._ip(f"link add v{self.name} type veth peer name eth0 address {mac} netns {pid}")
        self._ip(f"link set v{self.name} master br0 up")

    def _ip(self, command):
        self.world.inside(subprocess.run, ["ip", *command.split()], check=True)

    def has_booted(self):
        return (self.disk / "tmp/booted").exists()

    def is_up(self):
        try:
            self.world.inside(socket.create_connection, (self.address, 22), 0.3).close()
        except OSError:
            return False
        return True

    def power_off(self):
        process, self._process = self._process, None
        if process:
            self._ip(f"link delete v{self.name}")  # the cable first, so that its peers hear nothing
            process.kill()
            process.wait()

    def command(self, *argv, cwd="", uid=None, **env):
        """What runs `argv` in the machine, by default as its user, from a process outside."""
        outer, uid = self._process.pid, self.uid if uid is None else uid
        first = Path(f"/proc/{outer}/task/{outer}/children").read_text().strip()
        path = f"{Path(sys.executable).parent}:{self.env['PATH']}"
        env = {"HOME": self.home, "USER": self.user, "LANG": "C.UTF-8"} | self.env | {"PATH": path} | env
        return [
            *shlex.split(
                f"nsenter -t {first} -n -p -m -u -i setpriv --reuid {uid} --regid {uid} --clear-groups"
            ),
            *("env", "-i", "-C", f"{self.home}/{cwd}", *(f"{name}={value}" for name, value in env.items())),
            *map(str, argv),
        ]

    def run(self, script, **env):
        return subprocess.run(
            self.command("bash", "-c", script, **env), capture_output=True, text=True, timeout=120
        )
