"""A process that starts a child and ends must not hide it, from the clean-up or from the tests' own check."""

import os
import subprocess

import psutil
import pytest

from sweeper import process_tree
from sweeper.engine.ray import cleanup
from tests.project import wait_for


@pytest.fixture
def heir(project, monkeypatch):
    """Just after the first listing of processes, one of them starts a child and ends. Holds the child's id."""
    script = "read go; sleep 600 > /dev/null & echo $!"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    parent, born = subprocess.Popen(["sh", "-c", script], env=project.env, **pipes), []
    pids = psutil.pids

    def list_then_hand_over():
        listed = pids()
        if not born:
            born.append(int(parent.communicate(b"\n")[0]))
        return listed

    monkeypatch.setattr(psutil, "pids", list_then_hand_over)
    return born


def test_the_check_for_leftovers_sees_the_child(project, heir):
    with pytest.raises(AssertionError, match="sleep 600"):
        project.assert_nothing_is_left(seconds=0)
    project.end()
    project.assert_nothing_is_left(seconds=0)


def test_the_cleanup_sees_the_child(heir, monkeypatch):
    getsid = os.getsid
    # The session is shared with the test runner, whose other processes would end the search at once.
    monkeypatch.setattr(os, "getsid", lambda pid: getsid(pid) if pid in (0, *heir) else -1)
    assert not cleanup._end_others()
    wait_for(
        lambda: not process_tree.is_alive(psutil.Process(heir[0])) if psutil.pid_exists(heir[0]) else True
    )


def test_a_command_killed_while_its_controller_starts_leaves_nothing(project):
    project.code("def main(cfg): pass")
    project.config()
    command = project.start("run", "s.yaml")
    wait_for(lambda: project.processes("sweeper.programs controller"))
    command.kill()
    command.communicate()
    project.assert_nothing_is_left()
    assert project.results().runs[0].state == "waiting"
