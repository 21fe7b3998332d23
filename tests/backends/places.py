"""The places that a sweep can run, each behind the same few methods. A new back end gets a class here.

Every place has room for two runs at once. Its runs wait for files that the test makes, and leave files that say where
they ran, so what a test learns of runs and machines does not rest on sweeper's own word.
"""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.fleet.rig import Rig, power_off
from tests.project import SWEEPER, Project, wait_for
from tests.standins.slurm import Cluster

PATIENCE_S = 150
JOB = Path(__file__).with_name("job.py")


class Command:
    """A `sweeper` command that has been started. Its output goes to a file, which no detached process can hold up."""

    def __init__(self, words, argv, log, **options):
        self._words, self._out, self._err = words, log.with_suffix(".out"), log.with_suffix(".err")
        with open(self._out, "w") as out, open(self._err, "w") as err:
            self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=out, stderr=err, **options)

    @property
    def text(self):
        return self._out.read_text() + self._err.read_text()

    def __str__(self):
        return f"$ sweeper {' '.join(self._words)}\n{self.text}[exit status {self.process.poll()}]"

    def wait(self):
        """Return its exit status."""
        wait_for(lambda: self.process.poll() is not None, PATIENCE_S, self)
        assert "Traceback" not in self._err.read_text(), str(self)
        return self.process.returncode

    def ends(self, status=0):
        assert self.wait() == status, str(self)
        return self

    def json(self):
        return json.loads(self.ends()._out.read_text())


class Place(ExitStack):
    """A user's project, and the machines of one back end. Leaving it ends them all."""

    name = "s"  # the sweep's
    flags = ()  # those of `run` that choose it
    per_gpu = 1
    lingers_s = 30  # how long its processes may take to go, after the command that ended them

    def __init__(self, path, request):
        super().__init__()
        self.path, self._request, self.commands = path, request, []
        self.gates = [path / "gates"]
        self.gates[0].mkdir()
        self.settings = {
            "resources": {"gpus": 0, "per_gpu": self.per_gpu},
            "metric": {"name": "score", "goal": "maximize"},
            "takes": {"gpu": "cpu", "time": "10m"},
            "checkpoint_every": "0s",
            "stop_grace": "1s",
            "heartbeat_timeout": "15s",
            "retries": 0,
        }

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(self)
            self.project = self._set_up()
            self.callback(self._end_commands)
            self.project.env["GATES"] = str(self.gates[0])
            self.project.code(JOB.read_text())
            undo.pop_all()
        return self

    def _end_commands(self):
        for command in self.commands:
            command.process.kill()
            command.process.wait()
        self.project.end()

    # What differs between back ends.

    def _set_up(self):
        """Start the stand-ins, and return the project."""
        return Project(self.path / "project")

    def _argv(self, words):
        return [SWEEPER, *words]

    def is_laptop(self, word):
        """Say whether a run left this word on the machine where the commands are typed."""
        raise NotImplementedError

    def in_use(self):
        """Return the machines or jobs that the sweep holds, by the stand-in's own account."""
        raise NotImplementedError

    def lose_machine(self):
        """End a machine that holds a run, with no warning, and return that run's x."""
        raise NotImplementedError

    def start_sweep(self, *words):
        self.run("--detach", *words).ends()

    def interrupt(self, command):
        command.process.send_signal(signal.SIGINT)

    def restart_laptop(self):
        self.project.end()

    # What the user does.

    def grid(self, *xs):
        self.project.config({"x": 0}, grid={"x": list(xs)}, **self.settings)
        (self.project.path / "s.yaml").rename(self.project.path / f"{self.name}.yaml")

    def sweeper(self, *words, under=(), env=None):
        """Start a command, with the program `under` in front of it."""
        log = self.path / f"command-{len(self.commands)}"
        options = {"cwd": self.project.path, "env": self.project.env | (env or {})}
        self.commands.append(Command(words, [*under, *self._argv(words)], log, **options))
        return self.commands[-1]

    def run(self, *words):
        return self.sweeper("run", f"{self.name}.yaml", *self.flags, *words)

    def status(self):
        return self.sweeper("status", self.name, "--json").json()

    def runs(self, key):
        """Return one field of each run in `status`, by its x."""
        return {run["params"]["x"]: run[key] for run in self.status()["runs"]}

    # What the runs wait for, and what they say.

    def let_go(self, *xs):
        for gate in self._gates("go", xs):
            gate.touch()

    def spoil(self, *xs):
        for gate in self._gates("broken", xs):
            gate.touch()

    def mend(self, *xs):
        for gate in self._gates("broken", xs):
            gate.unlink()

    def _gates(self, kind, xs):
        return [folder / f"{kind}-{x}" for folder in self.gates for x in xs]

    def words(self, event, x="*"):
        """Return what the attempts have said as they `began` or were `held`, oldest first."""
        paths = (path for folder in self.gates for path in folder.glob(f"{event}-*-{x}.word"))
        return [json.loads(path.read_text()) for path in sorted(paths, key=lambda path: path.name)]

    def wait_until_held(self, *xs, times=1):
        def are_held():
            return all(len(self.words("held", x)) >= times for x in xs)

        wait_for(are_held, PATIENCE_S, f"runs {xs} to be held {times} times")

    def wait_until(self, x, state):
        wait_for(lambda: self.runs("state")[x] == state, PATIENCE_S, f"run {x} to be {state}", pause=0.5)

    def assert_released(self):
        wait_for(lambda: not self.in_use(), self.lingers_s, f"{self.in_use()} to be released")


class Local(Place):
    flags = ("--local",)
    per_gpu = 2

    def is_laptop(self, word):
        return True

    def in_use(self):
        return ["this machine"] if self.project.processes() else []

    def lose_machine(self):
        self.restart_laptop()
        return self.words("held")[-1]["x"]


class SharedFolder(Place):
    """Two workers that joined. A plain `run` watches and steers them."""

    def is_laptop(self, word):
        return not word["worker"]

    def join(self, worker, *words):
        return self.sweeper("run", f"{self.name}.yaml", "--join", *words, env={"WORKER": worker})

    def start_sweep(self, *words):
        for worker in [self.join(name, "--detach", *words) for name in ("w1", "w2")]:
            worker.ends()

    def _processes(self):
        for process in self.project.processes():
            with suppress(psutil.Error):
                if worker := process.environ().get("WORKER"):
                    yield worker, process

    def in_use(self):
        return sorted({worker for worker, _ in self._processes()})

    def lose_machine(self):
        word = self.words("held")[-1]
        while doomed := [process for worker, process in self._processes() if worker == word["worker"]]:
            for process in doomed:
                with suppress(psutil.Error):
                    process.kill()
        return word["x"]


class Slurm(Place):
    flags = ("--slurm",)
    lingers_s = 0

    def _set_up(self):
        self.cluster = self.enter_context(Cluster(self.path / "slurm"))
        self.settings["slurm"] = {"jobs": 2, "gpus": 0, "cpus": 2, "memory_gib": 9}  # a node holds only one
        return Project(self.path / "project", **self.cluster.env)

    def is_laptop(self, word):
        return word["host"] == "login"

    def in_use(self):
        return sorted(self.cluster.queue())

    def lose_machine(self):
        word = self.words("held")[-1]
        self.cluster.power_off(word["host"])
        # Slurm does the same by itself, after five minutes.
        self.cluster.run("scontrol", "update", f"nodename={word['host']}", "state=down", "reason=dead")
        return word["x"]


class Hosts(Place):
    flags = ("--hosts", "lab1,lab2")

    def _set_up(self):
        self._lab = self._request.getfixturevalue("lab")
        self._laptop = self._lab.laptop.machine
        self._laptop.env["GATES"] = "/tmp"
        hosts = [self._lab.add(name, env={"GATES": "/tmp"}) for name in ("lab1", "lab2")]
        self.gates = [machine.disk / "tmp" for machine in (self._laptop, *hosts)]
        self._lab.write("job.py", "")  # so that the project is the user's
        return Project(self._laptop.file("project"))

    def _argv(self, words):
        return self._laptop.command("sweeper", *words, cwd="project")

    def interrupt(self, command):
        [inside] = psutil.Process(command.process.pid).children()
        inside.send_signal(signal.SIGINT)

    def restart_laptop(self):
        self._lab.laptop.switch_off()
        self._lab.laptop.switch_on()

    def is_laptop(self, word):
        return word["host"] == self._laptop.name

    def in_use(self):
        from tests.standins.lab.lab import processes

        return [name for name, host in self._lab.hosts.items() if host.is_up() and processes(host)]

    def lose_machine(self):
        head = self._lab.hosts["lab1"]
        head.power_off()
        return [word["x"] for word in self.words("held") if word["host"] == head.name][-1]


class Lease(Place):
    flags = ("--cloud", "--yes")
    per_gpu = 2
    lingers_s = 0
    max_leases = 1

    def _set_up(self):
        self.rig = Rig(self.path)
        self.callback(self.rig.close)
        cloud = {"max_leases": self.max_leases, "mirror_checkpoints_every": "2s"}
        self.settings["cloud"] = self.rig.cloud | cloud
        return Project(self.rig.project, **self.rig.env)

    def _argv(self, words):
        return [sys.executable, "-m", "tests.fleet.rig", *words]

    def is_laptop(self, word):
        return word["home"] == self.rig.env["HOME"]

    def in_use(self):
        return [home.name for home in self.rig.billing]

    def lose_machine(self):
        word = self.words("held")[-1]
        power_off(Path(word["home"]))
        return word["x"]


class Fleet(Lease):
    per_gpu = 1
    max_leases = 2

    def lose_machine(self):
        x = super().lose_machine()
        [other] = self.rig.billing  # until it has noticed, it would leave with its last run
        wait_for(lambda: [one.id for one in self.rig.there(other).working] == [other.name], PATIENCE_S)
        return x
