"""Runs Debian's Slurm as a small cluster of Linux namespaces. It needs root.

Within `with Cluster(path)`, the calling thread and all that it starts are on the login node, whose only network
leads to the compute nodes. Each of those has its own host name, address and process ids, and pretend GPUs. All
share the file system. What listens on the login node's loopback is out of their reach, as the internet often is.
"""

import ctypes
import os
import secrets
import shutil
import socket
import stat
import subprocess
import time
from pathlib import Path

import psutil

LOGIN = "10.77.0.1"
NODES = {"n1": "10.77.0.11", "n2": "10.77.0.12", "n3": "10.77.0.13"}
_NAMESPACES = {"net": 0x40000000, "uts": 0x04000000}
_DAEMONS = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# A requeued job is held until its credential has expired, which takes two minutes unless `cred_expire` is set.
_CONF = """\
ClusterName=lab
SlurmctldHost=login({login})
AuthInfo=socket={path}/munge.socket,cred_expire=8
SlurmUser=root
StateSaveLocation={path}/state
SlurmdSpoolDir={path}/spool-%n
SlurmctldPidFile={path}/slurmctld.pid
SlurmdPidFile={path}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=2000
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
JobCompType=jobcomp/filetxt
JobCompLoc={path}/completed.txt
MinJobAge=900
MessageTimeout=30
KillWait=30
ReturnToService=2
GresTypes=gpu
{nodes}
PartitionName=gpu Nodes=n[1-2] Default=YES PriorityTier=1 MaxTime=1-0
PartitionName=scavenge Nodes=n[1-2] PriorityTier=1 PreemptMode=CANCEL
PartitionName=grace Nodes=n[1-2] PriorityTier=1 PreemptMode=CANCEL GraceTime=600
PartitionName=owner Nodes=n[1-2] PriorityTier=2 PreemptMode=OFF
PartitionName=short Nodes=n3 MaxTime=1
"""
_NODE = """\
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
ip link set lo up
until ip address add "$3/24" dev eth0 2> /dev/null; do sleep 0.05; done
ip link set eth0 up
slurmd -D -N "$1" &
wait
"""


def _wait_for(condition, what, seconds=60):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.1)


class Cluster:
    """n1 and n2 are in the partitions `gpu`, `scavenge`, `grace` and `owner`, which preempts. n3 is in `short`."""

    def __init__(self, path: Path, cpus: int = 4, gpus: int = 2) -> None:
        self.path, self._cpus, self._gpus = path, cpus, gpus
        self.env = {"SLURM_CONF": str(path / "slurm.conf")}
        self._running = {}

    def __enter__(self) -> "Cluster":
        assert os.geteuid() == 0, "the Slurm cluster needs root"
        assert shutil.which("slurmd", path=_DAEMONS), "apt-get install slurmctld slurmd slurm-client munge"
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._outside = [os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY) for kind in _NAMESPACES]
        assert self._libc.unshare(sum(_NAMESPACES.values())) == 0, os.strerror(ctypes.get_errno())
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._running):
            self.power_off(name)
        for namespace in self._outside:
            self._libc.setns(namespace, 0)
            os.close(namespace)

    def _start(self):
        socket.sethostname("login")
        self._write_files()
        for words in ("link set lo up", "link add lab type bridge", f"address add {LOGIN}/24 dev lab"):
            self.run("ip", *words.split())
        self.run("ip", "link", "set", "lab", "up")
        files = [f"--{kind}-file={self.path}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._boot(
            "munged", "munged", "--foreground", "--force", f"--socket={self.path}/munge.socket", *files
        )
        _wait_for((self.path / "munge.socket").exists, "munged")
        self._boot("slurmctld", "slurmctld", "-D")
        for name in NODES:
            self.power_on(name)
        _wait_for(lambda: set(self.run("sinfo", "-hNo", "%T").split()) == {"idle"}, "the nodes")

    def _write_files(self):
        (self.path / "state").mkdir(parents=True)
        (self.path / "munge.key").touch(mode=0o600)
        (self.path / "munge.key").write_bytes(secrets.token_bytes(128))
        for index in range(self._gpus):
            os.mknod(self.path / f"gpu{index}", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (self.path / "gres.conf").write_text(
            "".join(f"Name=gpu Type=a100 File={self.path}/gpu{index}\n" for index in range(self._gpus))
        )
        shape = f"CPUs={self._cpus} RealMemory=16000 Gres=gpu:a100:{self._gpus}"
        nodes = "\n".join(f"NodeName={name} NodeAddr={address} {shape}" for name, address in NODES.items())
        (self.path / "slurm.conf").write_text(_CONF.format(path=self.path, login=LOGIN, nodes=nodes))
        hosts = {"localhost": "127.0.0.1", "login": LOGIN, **NODES}
        (self.path / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))

    def _boot(self, name, *argv, own=()):
        """Start a program as the first of its own processes, all of which end with it or with us."""
        contained = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *own]
        with open(self.path / f"{name}.log", "ab") as log:
            self._running[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *contained, *argv],
                env={"PATH": _DAEMONS, **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        process = psutil.Process(self._running[name].pid)
        _wait_for(process.children, f"{name} to start")
        return process.pid

    def power_on(self, node):
        pid = self._boot(node, "bash", "-c", _NODE, "-", node, self.path, NODES[node], own=("--net", "--uts"))
        link = f"{node}-{pid}"
        mac = f"02:00:00:00:00:{NODES[node][-2:]}"  # the same after a reboot, as its neighbours remember it
        peer = ["peer", "name", "eth0", "address", mac, "netns", str(pid)]
        self.run("ip", "link", "add", link, "type", "veth", *peer)
        self.run("ip", "link", "set", link, "master", "lab", "up")

    def power_off(self, name):
        process = self._running.pop(name)
        for first in psutil.Process(process.pid).children():
            first.kill()
        process.wait()

    def run(self, *argv, **options):
        env = {"PATH": _DAEMONS, **self.env}
        done = subprocess.run(argv, env=env, capture_output=True, text=True, cwd=self.path, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def queue(self, *filters: str) -> dict[str, str]:
        """Return the state of each job in the queue, by its id."""
        return dict(line.split() for line in self.run("squeue", "-ho", "%i %T", *filters).splitlines())

    def occupy(self, *options):
        """Submit somebody's job that only holds what it is given, and return its id."""
        return self.run("sbatch", "--parsable", "--output=/dev/null", *options, "--wrap=sleep 3600")

    def completed(self) -> list[dict[str, str]]:
        """Return Slurm's own record of each allocation that is over. A requeued job has several."""
        lines = (self.path / "completed.txt").read_text().splitlines()
        return [dict(word.split("=", 1) for word in line.split() if "=" in word) for line in lines]

    def processes(self, node):
        """Return the command lines of all that runs on a node, other than its first process and slurmd."""
        found = []
        for process in psutil.Process(self._running[node].pid).children(recursive=True)[1:]:
            try:
                if process.name() != "slurmd" and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(" ".join(process.cmdline()))
            except psutil.Error:
                continue
        return found
