"""The contract of a pool, which the real one on Ray and the in-process one must both keep."""

import os
import resource
import shutil
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from sweeper.engine import pool
from sweeper.engine.messages import Assignment
from sweeper.engine.ray import cluster
from sweeper.model import Reason
from sweeper.store import checkpoints
from sweeper.store.series import curves
from tests.standins.pool import ThreadPool, control, planned

JOB = """
    import os, subprocess, time, sweeper
    def prepare(configs):
        print(f"fetching {len(configs)}")  # in one write, or a poll could see half of it
        while not os.path.exists("fetched"):
            time.sleep(0.05)
    def refuse(configs):
        raise OSError("no data")
    def main(cfg):
        if cfg.how == "crash":
            raise ValueError("no good")
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        for step in sweeper.steps(3 if cfg.how == "quick" else 10_000, state={}):
            sweeper.log(step=step)
            time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def ray():
    """Start one Ray for all these tests. It changes the environment, which is put back afterwards."""
    private = cluster.private_dir()
    with patch.dict(os.environ), cluster.local(private, [], dashboard=False):
        import ray

        yield ray
    shutil.rmtree(private, ignore_errors=True)


class Rig:
    def __init__(self, project, ray):
        self.project, self._ray, self._passed = project, ray, []
        project.code(JOB)

    def open(self, **settings):
        self.project.config({"how": ""}, grid={"how": ["quick", "crash", "long"]}, **settings)
        sweep, setup = planned(self.project)
        self._runs = {run.params["how"]: run for run in sweep.runs}
        if self._ray:
            from sweeper.engine.ray.ray_pool import RayPool

            self.pool = RayPool(sweep, self.project.folder, setup, own_cluster=True, send_project=False)
        else:
            self.pool = ThreadPool(sweep, setup)

    def next(self, kind, where=lambda event: True):
        """Return the oldest such event that has not been returned yet."""
        while not (found := [one for one in self._passed if isinstance(one, kind) and where(one)]):
            if isinstance(event := self.pool.events.get(timeout=90), BaseException):
                raise event
            self._passed.append(event)
        self._passed.remove(found[0])
        return found[0]

    def unclaimed(self):
        return {type(event) for event in self._passed}

    def launch(self, actor, how, name="1-a"):
        self.pool.launch(actor, assignment := Assignment(self._runs[how], name))
        return assignment

    def under_way(self, actor, name="1-a"):
        assignment = self.launch(actor, "long", name)

        def stepping(event):
            status = event.reading.attempts.get(assignment.run.id)
            return status and status.name == name and status.step

        self.next(pool.Read, stepping)
        return assignment

    def kill(self, actor):
        self._ray.kill(actor.handle) if self._ray else self.pool.kill(actor)


@pytest.fixture(params=["threads", "ray"])
def rig(request, project):
    made = Rig(project, request.getfixturevalue("ray") if request.param == "ray" else None)
    yield made
    assert made.pool.close() == []
    project.assert_nothing_is_left()


def test_each_attempt_ends_once_with_its_reason_and_its_files_in_the_folder(rig):
    rig.open()
    actor = rig.next(pool.Up).actor
    assert rig.next(pool.Joined).actor is actor and rig.pool.nodes == {actor.node.id: actor.node}

    quick = rig.launch(actor, "quick")
    ended = rig.next(pool.Ended)
    assert (ended.assignment, ended.ending.reason, ended.ending.status.step) == (quick, Reason.DONE, 2)
    assert curves.progress(rig.project.folder.attempt(quick.run.id, quick.name)).returned

    rig.launch(actor, "crash")
    ending = rig.next(pool.Ended).ending
    assert (ending.reason, ending.message) == (Reason.CRASHED, "ValueError: no good")

    long = rig.under_way(actor)
    rig.pool.stop(actor, long, Reason.PAUSED, 60)
    ending = rig.next(pool.Ended).ending
    [saved] = checkpoints.committed([rig.project.folder.attempt(long.run.id, long.name)])
    assert (ending.reason, saved.step) == (Reason.PAUSED, ending.status.step + 1)

    rig.pool.stop(actor, Assignment(long.run, "2-a"), Reason.STOPPED, 0)  # a stop may overtake its launch
    rig.launch(actor, "long", "2-a")
    assert rig.next(pool.Ended).ending.reason is Reason.STOPPED

    rig.under_way(actor, "3-a")  # closing the pool must end this one
    assert rig.unclaimed() <= {pool.Read}


def test_a_dead_actor_loses_its_attempts_and_is_replaced_without_preparing_again(rig):
    rig.open(prepare="job:prepare")
    assert rig.next(pool.Preparing, lambda event: event.activity.last_line).activity.last_line == "fetching 3"
    assert pool.Up not in rig.unclaimed()
    (rig.project.path / "fetched").touch()
    first = rig.next(pool.Up).actor
    (rig.project.path / "fetched").unlink()
    rig.under_way(first)
    rig.kill(first)
    assert rig.next(pool.Ended).ending is Reason.NODE_LOST
    assert rig.next(pool.Down).actor is first
    second = rig.next(pool.Up).actor
    assert second is not first and second.node is first.node
    rig.launch(second, "quick")
    assert rig.next(pool.Ended).ending.reason is Reason.DONE


def test_a_machine_whose_prepare_fails_is_unusable(rig):
    rig.open(prepare="job:refuse")
    why = rig.next(pool.Unusable).why
    assert "sweeper.prepare (job:refuse) failed" in why and "OSError: no data" in why
    assert pool.Up not in rig.unclaimed()


def test_runs_start_from_a_process_that_has_over_a_thousand_files_open(project):
    project.code("def main(cfg): return 1")
    project.config({"x": 0})
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as held:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
        held.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(1024):  # select() takes no higher number
            held.enter_context(open(os.devnull))
        control(project)
    assert [run.state for run in project.results().runs] == ["done"]
