"""`sweeper.run`."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

import sweeper
from sweeper.app import notebook
from sweeper.model import Reason
from sweeper.store.results import Results
from tests.folders import Writer
from tests.project import wait_for

SCRIPT = """
import signal, sweeper

handler = signal.getsignal(signal.SIGINT)
try:
    sweeper.run("s.yaml", "lr=1,2")
except KeyboardInterrupt:
    print("INTERRUPTED", list(sweeper.load("s").runs().state))
open("hurry", "w").close()
runs = sweeper.run("s.yaml", "lr=1,2", quiet=True).runs()
print("DONE", list(runs.loss), signal.getsignal(signal.SIGINT) is handler)
"""


def test_bad_input_is_an_ordinary_exception(project, monkeypatch):
    monkeypatch.chdir(project.path)
    with pytest.raises(sweeper.SweeperError, match=r"There is no file s\.yaml"):
        sweeper.run("s.yaml")
    with pytest.raises(sweeper.SweeperError, match="--cloud is not an override"):
        sweeper.run("s.yaml", "--cloud", "--yes")
    for call in ((["lr=1"], {}), ("lr=1", {"cloud": "no"})):
        with pytest.raises(TypeError):
            sweeper.run("s.yaml", call[0], **call[1])
    monkeypatch.setenv("SWEEPER_RUN_DIR", ".")
    with pytest.raises(sweeper.SweeperError, match="__main__"):
        sweeper.run("s.yaml")


@pytest.mark.slow
def test_it_stays_here_stops_on_an_interrupt_and_resumes(project):
    project.code("""
        import os, time, sweeper
        def main(cfg):
            for step in sweeper.steps(900, state={}):
                open(f"steps{cfg.lr}", "a").write(f"{step} ")
                time.sleep(0 if os.path.exists("hurry") else 0.2)
            return {"loss": cfg.lr}
    """)
    project.config({"lr": 0}, cloud={"budget_usd": 5, "results": "laptop"})
    project.code(SCRIPT, "script.py")
    key = project.path.parent / "home" / ".config" / "vastai" / "vast_api_key"
    key.parent.mkdir(parents=True)
    key.write_text("made-up")  # so that the command, given no flag, would rent
    env = project.env | {"HOME": str(key.parents[2])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    script = subprocess.Popen(
        [sys.executable, "script.py"], cwd=project.path, env=env, process_group=0, **pipes
    )
    wait_for((project.path / "steps1").exists)
    os.killpg(script.pid, signal.SIGINT)
    output = script.communicate()[0]
    assert (
        "s: 2 runs (0 done, 2 new)" in output
        and "INTERRUPTED ['waiting', 'waiting']\nDONE [1, 2] True" in output
    )
    assert (project.path / "steps1").read_text().split() == [str(step) for step in range(900)]
    assert not project.results().leases
    project.assert_nothing_is_left()


def test_a_sweep_without_a_usable_result_raises_and_one_with_some_returns(tmp_path):
    def ended(name, reasons, status):
        writer = Writer(tmp_path / name, [{"x": 1}, {"x": 2}])
        for run, reason in zip(writer.runs, reasons, strict=False):
            writer.attempt(run, [], reason=reason, message="KeyError: 'typo'")
        notebook.raise_unless_usable(Results(writer.finish()), status)

    ended("some", [Reason.DONE, Reason.CRASHED], 1)
    with pytest.raises(sweeper.SweeperError, match="run x=1 failed: KeyError: 'typo'"):
        ended("none", [Reason.CRASHED] * 2, 1)
    with pytest.raises(sweeper.SweeperError, match=r"not finished\. The same call resumes it"):
        ended("stopped", [Reason.DONE], 130)


@pytest.mark.parametrize(
    ("cloud", "was_open", "stops"), [(True, False, True), (True, True, False), (False, False, False)]
)
def test_only_cloud_rents_and_an_interrupt_releases_what_this_call_rented(
    monkeypatch, cloud, was_open, stops
):
    typed, lease = [], SimpleNamespace(id="a")

    def finish(command, *flags):
        typed.append(command._words)
        command.interrupts = 1
        return 130, {"dir": os.path.abspath("sweeps/s")}

    monkeypatch.setattr(notebook._Command, "finish", finish)
    monkeypatch.setattr(notebook.leases, "open_of_user", lambda: [lease] * was_open)
    monkeypatch.setattr(notebook.leases, "unsettled", lambda folder: [lease])
    with pytest.raises(KeyboardInterrupt):
        sweeper.run("s.yaml", top=2, cloud=cloud)
    assert typed[0] == ["run", "s.yaml", "--top=2", *(["--cloud", "--yes"] if cloud else ["--local"])]
    assert typed[1:] == [["stop", os.path.abspath("sweeps/s")]] * stops
