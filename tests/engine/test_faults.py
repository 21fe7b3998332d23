"""Faults around a sweep: clocks, disks, other people's processes, and runs that get in each other's way."""

import errno
import os
import shutil
import subprocess
import sys
import time

import pytest

from sweeper import clock
from sweeper.backends.local import starting
from sweeper.engine import disks
from sweeper.errors import Unfinished
from tests.project import wait_for
from tests.standins import nvml
from tests.standins.pool import control

WAITER = """
    import os, time, sweeper
    def main(cfg):
        for step in sweeper.steps(10_000, state={}):
            open("began", "a").close()
            time.sleep(0.02)
            if os.path.exists("end"):
                break
"""


def test_a_wall_clock_that_steps_changes_no_duration_or_cost(project, monkeypatch):
    project.code(WAITER)
    project.config(usd_per_hour=3600)
    real, steps = time.time, [-86_400, 86_400, -86_400]

    def step_the_clock():
        if not steps:
            (project.path / "end").touch()
        elif (project.path / "began").exists():
            by = steps.pop()
            monkeypatch.setattr(time, "time", lambda: real() + by)

    began = time.monotonic()
    assert control(project, on_beat=step_the_clock)[0] == "finished"
    assert 1 < project.results().cost.usd < time.monotonic() - began


@pytest.mark.parametrize(("by", "left"), [(-500, 100), (40, 60)])
def test_a_deadline_comes_by_the_clock_that_is_ahead(monkeypatch, by, left):
    deadline = clock.now() + 100
    monkeypatch.setattr(time, "time", lambda: clock.now() + by)
    assert clock.deadline(deadline) - clock.now() == pytest.approx(left, abs=5)


def test_another_disk_that_is_full_fails_that_run_alone(project):
    project.code("""
        def main(cfg):
            if cfg.x == 0:
                open("/dev/full", "wb", buffering=0).write(b"cache")
    """)
    project.config({"x": 0}, grid={"x": [0, 1, 2]}, retries=0, resources={"per_gpu": 1})
    outcome, said = control(project)
    assert outcome == "finished" and "a disk that it writes to is full" in said
    assert [run.state for run in project.results().runs] == ["failed", "done", "done"]


def test_a_sweep_whose_folder_is_deleted_stops_and_says_so(project):
    project.code(WAITER)
    project.config()

    def delete():
        if (project.path / "began").exists():
            shutil.rmtree(project.folder.path, ignore_errors=True)

    assert "was deleted or moved while the sweep ran" in control(project, on_beat=delete)[1]
    with pytest.raises(Unfinished, match="was deleted"):
        starting.check_folder(project.folder, salt=None)


def test_a_folder_that_cannot_be_written_stops_the_sweep_and_fails_no_run(project, monkeypatch):
    def refuse(path, value):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    project.code(WAITER)
    project.config(retries=0)
    monkeypatch.setattr("sweeper.engine.device.runner.write_json", refuse)
    said = control(project)[1]
    assert f"Cannot write to {project.folder.path}" in said and "Read-only file system" in said
    assert (project.results().runs[0].state, project.results().exit_status) == ("waiting", 3)


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(disks.tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(Unfinished, match=r"temporary folder .*No space left.*set TMPDIR"):
        starting.check_temp_dir()


def test_a_run_waits_when_someone_else_has_taken_its_gpu(project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml", [nvml.A100])
    hold = "from tests.standins.nvml import claim; import time; claim(20, 0); time.sleep(600)"
    other = subprocess.Popen([sys.executable, "-c", hold], env=project.env)
    wait_for((tmp_path / "nvml" / "claims").read_text)
    project.code("from tests.standins.nvml import claim\ndef main(cfg):\n    claim(30)")
    project.config(retries=0)

    def leave_once_it_waits():
        if "Waiting for GPU memory" in (project.results().live.get("doing") or ""):
            other.kill()
            other.wait()

    said = control(project, gpus=1, on_beat=leave_once_it_waits)[1]
    assert "while other processes held 20" in said
    assert [one.reason for one in project.results().runs[0].attempts] == ["crowded", "done"]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"command": ["python", "job.py", "--out", "out"]}, "Set --out to ${sweeper:run_dir}."),
        ({}, "Give the program ${sweeper:run_dir} as its output folder"),
        ({"command": ["python", "job.py", "--out", "${sweeper:run_dir}"]}, None),
    ],
)
def test_runs_that_write_the_same_file_get_one_warning(project, settings, warning):
    project.code("""
        import os, sys
        def main(cfg, out="out"):
            os.makedirs(out, exist_ok=True)
            open("results.csv", "a").close(), open(os.devnull, "w").close(), open(f"{os.getpid()}", "w").close()
            open(f"{out}/ckpt", "w").close()
        if __name__ == "__main__":
            main(None, sys.argv[2])
    """)
    project.config({"lr": 0}, grid={"lr": [1, 2, 3]}, **settings)
    said = control(project)[1]
    assert said.count("both write") == bool(warning)
    assert not warning or ("both write out/ckpt" in said and warning in said)
