"""Wrote the folders in format2/, by running sweeps with release 46d4216 on the stand-ins. It needs root.

    python -m tests.store.write_format2 CHECKOUT TARGET

CHECKOUT holds the release and its `.venv`, and TARGET is a new folder. The sweeps run in namespaces in which this
machine is `laptop` and everything lies under /srv. There, pytest runs this file with the release's own stand-ins.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import sweeper
from tests.backends.places import Fleet, Hosts, Lease, SharedFolder, Slurm

TARGET = Path("/srv/target")
NEUTRAL = """set -e
hostname laptop && ip link set lo up && mount -t tmpfs none /srv
mkdir -p /srv/sweeper/.venv /srv/target && cd /srv/sweeper
cp -r "$1"/{sweeper,conf,train,tasks,tests,pyproject.toml} . && cp -r "$3/backends" tests
cp "$3/store/write_format2.py" tests/backends
mkdir /srv/upper /srv/scratch && mount --bind "$2" /srv/target
mount -t overlay none -o "lowerdir=$1/.venv,upperdir=/srv/upper,workdir=/srv/scratch" .venv
sed -i '1c#!/srv/sweeper/.venv/bin/python' .venv/bin/sweeper
.venv/bin/python -m compileall -q sweeper
shift 3
.venv/bin/python -m pytest tests/backends/write_format2.py --basetemp=/srv/work "$@"
"""


def on(place):
    return pytest.mark.parametrize("place", [place], indirect=True)


def begin(place, name, *xs):
    """Start a sweep whose first run ends by itself, and wait until the last two are held."""
    place.name = name
    place.settings["metric"] = {"name": "total", "goal": "maximize"}
    place.grid(*xs)
    place.let_go(xs[0])
    place.start_sweep()
    place.wait_until_held(*xs[-2:])
    place.wait_until(xs[0], "done")


def keep(place):
    """Store the sweep, and what the release says of it."""
    name, project = place.name, place.project.path
    folder = project / "sweeps" / name
    place.sweeper("report", name).ends()
    (TARGET / f"{name}.status.json").write_text(f"{json.dumps(place.status())}\n")
    remade = shutil.ignore_patterns("report", "wandb", ".*", "lock", "*.lock")
    shutil.copytree(folder, TARGET / name, ignore=remade)
    for table in (folder / "report").glob("*.csv"):
        shutil.copy(table, TARGET / f"{name}.report.{table.name}")
    loaded = sweeper.load(folder)
    for table in ("runs", "curves", "summary"):
        getattr(loaded, table)().to_csv(TARGET / f"{name}.load.{table}.csv", index=False)
    for file in (f"{name}.yaml", "job.py"):
        shutil.copyfile(project / file, TARGET / file)


@on(SharedFolder)
def test_two_workers_with_a_failed_run_are_stopped(place):
    place.spoil(2)
    begin(place, "workers", 1, 2, 3, 4)
    place.sweeper("stop", "workers").ends()
    keep(place)


@on(Slurm)
def test_slurm_jobs_lose_a_node_and_finish(place):
    begin(place, "slurm", 1, 2, 3)
    lost = place.lose_machine()
    place.sweeper("stop", "slurm", f"x={5 - lost}").ends()
    place.let_go(lost)
    place.run().ends()
    keep(place)


@on(Hosts)
def test_two_hosts_are_stopped(place):
    begin(place, "hosts", 1, 2, 3)
    place.sweeper("stop", "hosts").ends()
    keep(place)


@on(Fleet)
def test_a_fleet_loses_a_machine_and_is_stopped_and_pulled(place):
    begin(place, "fleet", 1, 2, 3)
    place.sweeper("pull", "fleet").ends()
    lost = place.lose_machine()
    place.let_go(5 - lost)
    place.wait_until_held(lost, times=2)
    place.sweeper("stop", "fleet").ends()
    place.sweeper("pull", "fleet").ends()
    keep(place)


@on(Lease)
def test_a_lease_is_still_open(place):
    place.settings["cloud"]["results"] = "laptop"
    begin(place, "open_lease", 1, 2, 3)
    place.sweeper("pull", "open_lease").ends()
    keep(place)


def anonymize(target):
    """Take out this machine's kernel and its list of packages. Nothing else is edited."""
    for path in target.rglob("environment.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"platform": "Linux"}))
    for path in target.glob("*/packages/*.json"):
        path.write_text(json.dumps({"sweeper": json.loads(path.read_text())["sweeper"]}))


def contents(folder):
    for path in (path for path in folder.rglob("*") if path.is_file()):
        yield path, path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((path, archive.read(name)) for name in archive.namelist())


def main(checkout, target, *pytest_options):
    checkout, target, tests = Path(checkout).resolve(), Path(target).resolve(), Path(__file__).parents[1]
    target.mkdir()
    apart = ["unshare", "--mount", "--uts", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    env = {"PATH": "/usr/bin:/usr/sbin", "HOME": os.environ["HOME"], "LANG": "C.UTF-8"}
    words = [checkout, target, tests, *pytest_options]
    subprocess.run([*apart, "bash", "-c", NEUTRAL, "-", *words], env=env, check=True)
    anonymize(target)
    private = [
        checkout,
        tests.parent,
        Path.home(),
        sys.base_prefix,
        f'"{socket.gethostname()}"',
        "PRIVATE KEY",
    ]
    leaks = [
        (path, word) for path, data in contents(target) for word in private if str(word).encode() in data
    ]
    assert not leaks, leaks


if __name__ == "__main__":
    main(*sys.argv[1:])
