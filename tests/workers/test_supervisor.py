"""The supervisor's rules, which hold for every back end, and the ending of a tree of processes."""

import math
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from sweeper import process_tree
from sweeper.store.journal import Journal
from sweeper.store.jsonl import write_json
from sweeper.store.sharing.presence import pid_space
from sweeper.worker import supervisor
from sweeper.worker.supervisor import ControllerProcess, Stop
from tests.cloud.folder_provider import new_sweep
from tests.project import wait_for


class Scripted:
    """Is a job and its controller, on a clock that each tick moves on by a second."""

    def __init__(self, stops=(), ends_at=math.inf, beats=lambda t: t, suspended=(), lives=1):
        self.stops, self.ends_at, self.beats, self.suspended = dict(stops), ends_at, beats, dict(suspended)
        self.now, self.lives, self.signals, self.exits = 0, lives, [], []
        supervisor.supervise(self, lambda: self.now)

    def start(self):
        return self

    def should_stop(self):
        return next((self.stops[t] for t in sorted(self.stops, reverse=True) if t <= self.now), None)

    def tick(self):
        self.now += self.suspended.get(self.now, 1)

    def after(self, exit):
        self.exits.append(exit)
        return "again" if len(self.exits) < self.lives else "done"

    def poll(self):
        return 3 if self.now >= self.ends_at else None

    def send_signal(self, number):
        self.signals.append((self.now, number))

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def last_heartbeat(self):
        return self.beats(self.now)


def test_each_signal_is_sent_once_and_the_earliest_kill_counts():
    job = Scripted(
        {5: Stop(signal.SIGUSR1, math.inf), 9: Stop(signal.SIGTERM, 12), 11: Stop(signal.SIGTERM, 99)}
    )
    assert job.signals == [(5, signal.SIGUSR1), (9, signal.SIGTERM), (21, signal.SIGKILL)]
    assert job.exits == [(-signal.SIGKILL, True, False)]


def test_a_controller_is_killed_after_ten_silent_minutes():
    job = Scripted(beats=lambda t: min(t, 1000))
    assert 1600 <= job.now <= 1630 and job.exits[0].was_hung


def test_time_in_which_the_whole_job_was_suspended_is_no_silence():
    job = Scripted(ends_at=9000, suspended={100: 7200}, beats=lambda t: 90 if 90 < t < 7310 else t, lives=2)
    assert not job.signals and job.exits == [(3, False, False)] * 2


@pytest.fixture
def tree():
    """Yield a process, its child, and a grandchild that has a session of its own."""
    root = psutil.Popen(["sh", "-c", "sh -c 'setsid sleep 300 & wait' & wait"], stdin=subprocess.DEVNULL)
    wait_for(lambda: [one.name() for one in process_tree.descendants(root)] == ["sh", "sleep"])
    yield (family := [root, *process_tree.descendants(root)])
    process_tree.kill(family)
    with suppress(psutil.Error):
        root.wait()


def test_a_killed_controller_leaves_no_descendant(tree, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_CLEAN_UP_S", 0.01)
    controller = ControllerProcess(tree[0], new_sweep(tmp_path / "sweep"))
    controller.kill()
    assert controller.poll() == -signal.SIGKILL and not any(map(process_tree.is_alive, tree))


def test_another_workers_heartbeat_is_not_the_controllers(tree, tmp_path):
    folder = new_sweep(tmp_path / "sweep")
    for t, pid, space in (
        (3e9, tree[0].pid, pid_space()),
        (4e9, 1, pid_space()),
        (5e9, tree[0].pid, "other"),
    ):
        (journal := Journal(folder)).write("start", pid=pid, pid_space=space)
        write_json(folder.live(journal.session), {"t": t})
    assert ControllerProcess(tree[0], folder).last_heartbeat() == 3e9
