"""The user's computer: a stand-in machine with this checkout's sweeper, which a test can switch off."""

import itertools
import json
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import sweeper
from tests.standins.cloud.image import RARE_COLLECTIONS
from tests.standins.cloud.machine import Hardware
from tests.standins.cloud.world import wait_for

PROJECT = "project"
_SITE = ".site/sitecustomize.py"
_WHEELS = ".sweeper/skypilot/.sky/wheels"


class Command:
    """A `sweeper` command that is running."""

    def __init__(self, laptop, args, log, cwd):
        self._laptop, self._log = laptop, log
        # The shell leaves its process id and becomes the command, so that a test can signal just that.
        script = f'echo $$ >/tmp/{log.stem}.pid; exec sweeper "$@"'
        argv = laptop.machine.command("env", "--default-signal", "bash", "-c", script, "-", *args, cwd=cwd)
        with open(log.with_suffix(".out"), "w") as out, open(log.with_suffix(".err"), "w") as err:
            self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=out, stderr=err)

    @property
    def stdout(self):
        return self._log.with_suffix(".out").read_text()

    @property
    def text(self):
        """Both streams, on one line, so that wrapping does not matter."""
        return " ".join((self.stdout + self._log.with_suffix(".err").read_text()).split())

    def signal(self, name):
        self._laptop.machine.run(f"kill -{name} $(cat /tmp/{self._log.stem}.pid)").check_returncode()

    def until(self, condition, what, seconds=600):
        def holds():
            over = self.process.poll() is not None
            value = condition()
            assert value or not over, f"sweeper ended before {what}: {self.text}"
            return value

        return wait_for(holds, what, seconds)

    def ends(self, status=0):
        assert self.process.wait(900) == status, self.text
        assert "Traceback" not in self.text or status, self.text
        return self


class Laptop:
    def __init__(self, world, files, env=None):
        """Make it after the APIs, whose names it must know. `files` go under its home."""
        checkout, packages = Path(sweeper.__file__).parents[1], world.image.laptop_packages
        env = {"PYTHONPATH": f"{packages}:{checkout}", "COLUMNS": "200", **(env or {})}
        self.machine = world.machine(Hardware(), mounts=[checkout, sys.prefix, packages], env=env)
        self.machine.env["PATH"] += f":{packages}/bin"
        # Each of SkyPilot's processes gets this variable from sweeper.
        self.machine.write(_SITE, f"import os\nif 'SKY_RUNTIME_DIR' in os.environ: {RARE_COLLECTIONS}")
        self.machine.env["PYTHONPATH"] += f":{self.machine.home}/{Path(_SITE).parent}"
        # SkyPilot builds its wheel again, unless that is newer than the package and was made from it.
        for built in world.image.path.glob("laptop/.sky/wheels/*/*.whl"):
            source = metadata.distribution("skypilot").locate_file("sky").resolve()
            self.machine.write(f"{_WHEELS}/{built.parent.name}/.source_path", str(source))
            shutil.copy(built, self.machine.file(f"{_WHEELS}/{built.parent.name}"))
        for path, text in files.items():
            self.machine.write(path, text)
        self._numbers = itertools.count(1)
        self.switch_on()

    def switch_on(self):
        self.machine.boot()
        wait_for(self.machine.is_up, "the laptop to boot")

    def switch_off(self):
        self.machine.power_off()

    def start(self, *args, cwd=PROJECT) -> Command:
        return Command(self, args, self.machine.world.path / f"command-{next(self._numbers)}", cwd)

    def sweeper(self, *args, status=0, cwd=PROJECT) -> Command:
        return self.start(*args, cwd=cwd).ends(status)

    def json(self, *args, status=0):
        return json.loads(self.sweeper(*args, "--json", status=status).stdout)
