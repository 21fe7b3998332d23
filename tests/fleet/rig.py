"""A fleet whose machines are folders, each with the real job, watchdog, controller and Ray. Nothing is installed.

Run as a program, it is `sweeper` with this provider in SkyPilot's place.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from sweeper.backends.remote import node_paths
from sweeper.backends.remote.connection import Remote
from sweeper.backends.remote.provider import NotLaunched
from sweeper.offers import budget
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.results import Results
from tests.cloud.markets import as_csv, give_passes, put, row
from tests.project import assert_sums, wait_for

CHECKOUT = Path(__file__).parents[2]
TRAIN = """
import os, pathlib, time
import sweeper

def main(cfg):
    state = {"total": 0}
    go = pathlib.Path(os.environ["RIG"], f"go-{cfg.x}")
    for step in sweeper.steps(cfg.steps, state=state):
        time.sleep(cfg.step_s)
        while cfg.x in cfg.held and step == cfg.steps // 2 and not go.exists():
            time.sleep(0.1)
        state["total"] += cfg.x * step
        sweeper.log(total=state["total"])
    (sweeper.run_dir() / "answer.txt").write_text(str(state["total"]))
"""


def power_off(home):
    """End every process of a machine."""
    if (home / "gone").exists():
        return False
    (home / "gone").write_text(str(time.time()))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("HOME") == str(home):
                process.kill()
    with suppress(OSError):
        os.killpg(int((home / "pid").read_text()), signal.SIGKILL)
    return True


class Machines:
    def __init__(self, path):
        self.path = path

    def launch(self, lease, task):
        lease = leases.write(lease, "rented")
        if (self.path / f"sold-out-{lease.offer.instance}").exists():
            leases.write(lease, "refused", why="sold out")
            raise NotLaunched("sold out")
        home = self.path / lease.id
        (base := home / node_paths.BASE).mkdir(parents=True)
        (home / "bill.json").write_text(json.dumps({"from": time.time(), "usd_per_hour": lease.usd_per_hour}))
        for archive in task["file_mounts"].values():
            with tarfile.open(archive) as tar:
                tar.extractall(home, filter="data")
        (base / "env").symlink_to(sys.prefix)
        shutil.copy(node_paths.SCRIPTS / "watchdog.sh", base)
        (base / "release.sh").write_text(f"{sys.executable} -m tests.fleet.rig --power-off")
        for name, text in {"stage": "ready", "note": "", "proof": "own-key", f"is-{lease.id}": ""}.items():
            (base / name).write_text(text)
        (home / node_paths.SWEEP / "leases").mkdir(exist_ok=True)
        env = os.environ | {"HOME": str(home), "SKYPILOT_NODE_RANK": "0", "SKYPILOT_NODE_IPS": "127.0.0.1"}
        cutoff = budget.cutoff(lease.paid_until, lease.usd_per_hour)
        (base / "watchdog.terms").touch()  # so that it leaves the crontab alone
        watchdog = f"bash {base}/watchdog.sh start {time.time() + 300:.0f} {cutoff:.0f} {lease.id}"
        with open(home / "console.log", "w") as log:
            job = subprocess.Popen(
                ["bash", "-c", f"{watchdog}; {task['run']}"],
                env=env,
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        (home / "pid").write_text(str(job.pid))
        leases.write(lease, "launched")

    def is_alive(self, lease):
        return (self.path / lease.id).exists() and not (self.path / lease.id / "gone").exists()

    def is_deleted(self, lease):
        return not self.is_alive(lease)

    def terminate(self, lease):
        return self.is_alive(lease) and power_off(self.path / lease.id)

    def remote(self, lease):
        reach = 'test ! -e "$0/gone" && test ! -e "$0/../no-ssh"'
        shell = ["bash", "-c", f'export HOME=$0; {reach} && exec bash -c "$1"']
        return Remote(shell, [str(self.path / lease.id)], lease.id)


class Rig:
    """Sells one-run machines of 2 cores on Paperspace, and has a project whose right results are known."""

    def __init__(self, path):
        self.path, self.machines, self.project = path, path / "machines", path / "laptop/project"
        self.project.mkdir(parents=True)
        self.machines.mkdir()
        (self.project / "train.py").write_text(TRAIN)
        put(path / "laptop/.paperspace/config.json", b"a-key")
        give_passes(path / "laptop", ["paperspace"])
        self.sell(row("", 1.0, name="small", cores=2, memory=16))
        self.cloud = {"budget_usd": 5, "clouds": ["paperspace"], "results": f"standin://{path}/bucket"}
        self.cloud |= {"max_leases": 2, "finish_within": "30m"}
        self.settings = {"entry": "train:main", "grid": {"x": [1, 2, 3, 4]}, "cloud": self.cloud}
        self.settings |= {"checkpoint_every": "0.2s", "stop_grace": "5s", "heartbeat_timeout": "12s"}
        self.settings |= {"wandb": {"mode": "disabled"}, "takes": {"gpu": "cpu", "time": "10m"}}
        self.settings["resources"] = {"gpus": 0, "cpus": 2}
        self.config = {"x": 0, "steps": 10, "step_s": 0.1, "held": [], "sweeper": self.settings}
        paths = os.pathsep.join(map(str, [CHECKOUT, CHECKOUT / "tests/standins/buckets"]))
        self.env = {"HOME": str(path / "laptop"), "PYTHONPATH": paths, "COLUMNS": "200", "RIG": str(path)}
        self._started = []

    def sell(self, *rows):
        put(self.path / "laptop/.sky/catalogs/v8/paperspace/vms.csv", as_csv(*rows))

    def start(self, *words):
        (self.project / "demo.yaml").write_text(yaml.safe_dump(self.config))
        log = self.path / f"command-{len(self._started)}.log"
        with open(log, "w") as out:
            command = subprocess.Popen(
                [sys.executable, "-m", "tests.fleet.rig", *words],
                env=os.environ | self.env,
                cwd=self.project,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
            )
        command.text = lambda: " ".join(log.read_text().split())
        command.output = lambda: (self.ends(command), log.read_text())[1]
        self._started.append(command)
        return command

    def sweeper(self, *words, status=0):
        return self.ends(self.start(*words), status)

    def ends(self, command, status=0):
        assert command.wait(200) == status, command.text()
        assert "Traceback" not in command.text()
        return command.text()

    @property
    def homes(self):
        bills = sorted(self.machines.glob("sweeper-*/bill.json"), key=lambda bill: bill.stat().st_mtime)
        return [bill.parent for bill in bills]

    @property
    def billing(self):
        return [home for home in self.homes if not (home / "gone").exists()]

    def there(self, home):
        return Results(Folder(home / node_paths.SWEEP))

    def results(self):
        return Results(Folder(self.project / "sweeps/demo"))

    def home_of(self, x):
        """Wait until a run is held, with a checkpoint in the bucket, and return its machine."""

        def found():
            for run in self.results().runs if any(self.project.glob("sweeps/demo/grids/[!.]*")) else ():
                for home in self.billing if run.run.params["x"] == x else ():
                    if list(self.path.glob(f"bucket/*/*/copies/{home.name}/runs/{run.id}/*/checkpoints/*")):
                        return home
            return None

        return wait_for(found, 120)

    def add_idle_machine(self, lease_id):
        """Add one that bills and answers, and on which nothing runs."""
        home = self.machines / lease_id
        put(home / node_paths.BASE / f"is-{lease_id}", b"")
        (home / "bill.json").write_text(json.dumps({"from": time.time(), "usd_per_hour": 1.0}))

    def cut_off_laptop(self):
        """Leave it the provider's API, but neither SSH nor the bucket."""
        (self.machines / "no-ssh").touch()
        (self.path / "away-from-laptop").touch()

    def let_go(self, *xs):
        for x in xs:
            (self.path / f"go-{x}").touch()

    def assert_whole(self, xs=None):
        assert_sums(self.results(), xs or self.settings["grid"]["x"], self.config["steps"])
        assert not self.billing and not list(self.path.glob("laptop/.sweeper/open/*"))

    def close(self):
        for command in self._started:
            command.kill()
            command.wait()
        for home in self.billing:
            power_off(home)


def main():
    if sys.argv[1] == "--power-off":
        power_off(Path.home())
        return
    from sweeper.backends.cloud import backend, fleet
    from sweeper.backends.remote import follow, readiness
    from sweeper.cli import main as sweeper
    from sweeper.offers import ranking
    from sweeper.project import requirements

    backend.clouds = lambda: Machines(Path.home().parent / "machines")
    ranking._MACHINES = ()  # as on a marketplace, a lease is one machine
    requirements.needs = lambda *_: requirements.Requirements([], [], [])
    readiness.POLL_S, follow.ROUND_S, follow.RECONNECT_S, fleet.REVIEW_S = 0.2, 1.0, 1.0, 2.0
    if (Path.home().parent / "machines/no-ssh").exists():
        follow.PATIENCE_S = 2.0
    sys.argv[0] = "sweeper"
    sweeper()


if __name__ == "__main__":
    main()
