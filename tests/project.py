"""A user's project in a folder of its own, driven through the real `sweeper` command."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from sweeper.store import lock
from sweeper.store.folder import Folder
from sweeper.store.results import Results

CHECKOUT = Path(__file__).parent.parent
SWEEPER = str(Path(sys.executable).with_name("sweeper"))


def wait_for(condition, seconds=90, what="", pause=0.05):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what or condition}"
        time.sleep(pause)
    return value


def assert_sums(results, xs, steps):
    """Each of these runs of a job that adds up x times the step is done, with every step once and the right sums."""
    for x in xs:
        [run] = [run for run in results.runs if run.run.params["x"] == x]
        totals = [x * step * (step + 1) // 2 for step in range(steps)]
        assert run.state == "done"
        assert results.curve(run) == {step: {"total": total} for step, total in enumerate(totals)}
        assert (results.folder.run_dir(run.id) / "answer.txt").read_text() == str(totals[-1])


class Project:
    def __init__(self, path, **env):
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        # Every process that the sweep starts inherits this, which is how `processes` finds them.
        self.env = {**os.environ, "PYTHONPATH": str(CHECKOUT), "TEST_PROJECT": str(path), **env}
        self.env["SPT_NOENV"] = "1"  # or Ray's agents would write their new titles over it
        self.env.pop("OMP_NUM_THREADS", None)
        self.folder = Folder(path / "sweeps" / "s")

    def code(self, source, name="job.py"):
        (self.path / name).write_text(textwrap.dedent(source))

    def config(self, values=None, **settings):
        quiet = {"dashboard": False, "wandb": {"mode": "disabled"}}
        entry = {} if "command" in settings else {"entry": "job:main"}
        document = {**(values or {}), "sweeper": entry | quiet | settings}
        (self.path / "s.yaml").write_text(yaml.safe_dump(document, sort_keys=False))

    def start(self, *words, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([SWEEPER, *words], cwd=self.path, env=self.env, text=True, **pipes | options)

    def sweeper(self, *words, status=0):
        process = self.start(*words)
        output = process.communicate()[0]
        assert process.returncode == status, output
        return output

    def run(self, *words, status=0):
        return self.sweeper("run", "s.yaml", *words, status=status)

    def json(self, *words, status=0):
        process = self.start(*words, "--json", stderr=subprocess.PIPE)
        output, errors = process.communicate()
        assert process.returncode == status, errors
        return json.loads(output)

    def results(self, all=False):
        return Results(self.folder, all)

    def by(self, key):
        return {run.run.params[key]: run for run in self.results().runs}

    def wait_until(self, condition, seconds=90):
        """Wait for something to be true of the sweep's results."""
        return wait_for(
            lambda: any(self.folder.journals.glob("*.jsonl")) and condition(self.results()), seconds
        )

    def controller(self):
        return psutil.Process(lock.holder(self.folder))

    def processes(self, running=""):
        """The project's processes with `running` in their command line. Any may be gone a moment later."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_PROJECT") == str(self.path) and running in _title(process):
                    found.append(process)
        return found

    def actors(self):
        return [process for process in self.processes("ray::") if "Agent" not in _title(process)]

    def _leftovers(self):
        """Yields what is running, until nothing is.

        One look is not enough. It misses both a process that ends during it and the child that this has just
        started, and a process has no environment while it execs.
        """
        empty_looks = 0
        while empty_looks < 3:
            if left := self.processes():
                yield left
            empty_looks = 0 if left else empty_looks + 1
            time.sleep(0.03)

    def assert_nothing_is_left(self, seconds=20):
        give_up = time.monotonic() + seconds
        for left in self._leftovers():
            assert time.monotonic() < give_up, [_title(process)[:200] for process in left]

    def end(self):
        for left in self._leftovers():
            for process in left:
                with suppress(psutil.Error):
                    process.kill()


def _title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
