"""Several workers on one sweep, with real runs and no Ray. Each worker has room for one run."""

import threading
from pathlib import Path

import pytest

from sweeper import notify
from sweeper.app import steer
from sweeper.app.regrid import regrid
from sweeper.app.show import describe
from sweeper.backends.base import Status
from sweeper.cli.status import document
from sweeper.errors import Stopped, SweeperError
from sweeper.model import NOTIFY_VARIABLE, Outcome
from sweeper.report.figures.timeline import timeline
from sweeper.store import lock, schema, steering
from sweeper.store.journal import Journal
from sweeper.store.jsonl import write_json
from sweeper.store.sharing import presence
from sweeper.worker import stopping, workers
from sweeper.worker.options import WorkerOptions
from tests.project import wait_for
from tests.standins.inbox import Inbox
from tests.standins.wandb_server import WandbServer
from tests.workers.rig import Team

# A run goes on until the test makes the file `go`, or `go-X` for that run alone.
HELD = """
    import os, time, sweeper
    def main(cfg):
        state = {"count": 0}
        for step in sweeper.steps(10**6, state=state):
            state["count"] += 1
            sweeper.log(count=state["count"])
            if os.path.exists("go") or os.path.exists(f"go-{cfg.x}"):
                assert not os.path.exists(f"fail-{cfg.x}")
                return
            time.sleep(0.02)
    def prepare(configs):
        first = not os.path.exists("data")
        with open("prepared", "a") as file:
            time.sleep(0.3 * first)
            print(first, file=file)
        open("data", "w").close()
"""
ONE_EACH = {"resources": {"cpus": 1, "per_gpu": 1, "gpus": 0}}


class Listener:
    def __init__(self):
        self.said = []
        self.say = self.warn = self.said.append


@pytest.fixture
def team(project, monkeypatch):
    project.code(HELD)
    yield (made := Team(project, monkeypatch))
    made.close()


def running(project, count):
    def values(results):
        found = [run.run.params["x"] for run in results.runs if run.state == "running" and run.step]
        return len(found) == count and found

    return project.wait_until(values)


def touch(project, *names):
    for name in names:
        (project.path / name).touch()


def test_a_lone_controller_is_joined_and_steered_from_afar(project, team):
    project.config({"x": 0}, grid={"x": [1, 2, 3, 4]}, **ONE_EACH)
    first = team.alone()
    assert running(project, 1) == [1] and not project.folder.is_shared()
    assert project.folder.header()["format"] == 1
    second = team.add(team.prepare())
    assert running(project, 2) == [1, 2] and project.folder.header()["format"] == 2
    assert [one["runs"] for one in document(project.results(), Status())["workers"]] == [
        [project.by("x")[x].id] for x in (1, 2)
    ]
    results = project.results()
    assert describe(results, results.runs[0])["attempts"][0]["ending"] == "running"

    steer.stop(project.results(), [project.by("x")[1]], Listener())
    assert project.by("x")[1].state == "pruned" and running(project, 2) == [2, 3]
    steer.redo(project.results(), [project.by("x")[2]], Listener())
    assert project.by("x")[2].attempts == [] and running(project, 2) == [3, 4]
    regrid(team.plan("x=1,2,3,4,5"), listener := Listener())
    assert "1 run set aside" in listener.said[0] and "1 run added" in listener.said[1]
    touch(project, "go")

    assert (first.result(), second.result(), len(team.reports)) == (Outcome.FINISHED, Outcome.FINISHED, 1)
    states = {x: (run.state, len(run.attempts)) for x, run in project.by("x").items()}
    assert states == {1: ("pruned", 1), 2: ("waiting", 0), 3: ("done", 1), 4: ("done", 1), 5: ("done", 1)}
    assert not project.results().present and timeline(project.results()).restarts == []
    assert team.add(team.prepare()).result() is Outcome.FINISHED, "a new start takes what was set aside"
    assert project.results().state == "finished"


@pytest.mark.slow
def test_a_run_moves_to_another_worker_and_a_stop_reaches_them_all(project, team):
    project.config({"x": 0}, grid={"x": [1, 2]}, prepare="job:prepare", **ONE_EACH)
    start, leave = team.prepare(), threading.Event()
    leaving, staying = team.add(start, leave, job="a:1"), team.add(start)
    running(project, 2)
    assert (project.path / "prepared").read_text().split() == ["True", "False"]
    assert team.add(start).result() is Outcome.FINISHED, "there is nothing to claim"
    assert len(list(project.results().history.all_attempts())) == 2
    leave.set()
    assert leaving.result() is Outcome.STOPPED and workers.made_progress(project.folder, "a:1", 0)
    assert not workers.made_progress(project.folder, "a:1", 1)
    moved = next(run for run in project.results().runs if run.state == "waiting")
    touch(project, f"go-{3 - moved.run.params['x']}")
    project.wait_until(lambda results: (results.result(moved.run).step or 0) > moved.step)

    assert stopping.stop(project.folder) and staying.result() is Outcome.STOPPED
    results = project.results()
    counts = [row["count"] for row in results.curve(results.result(moved.run)).values()]
    assert counts == list(range(1, len(counts) + 1)) and results.exit_status == 130
    assert team.add(start).result() is Outcome.STOPPED and workers.is_stopped(project.folder, start.name)
    assert len(results.result(moved.run).attempts) == len(project.results().result(moved.run).attempts) == 2


def test_retries_are_spent_once_for_all_workers(project, team):
    project.config({"x": 0}, grid={"x": [1]}, retries=1, **ONE_EACH)
    touch(project, "go", "fail-1")
    for retry_failed, attempts in ((False, 2), (True, 4)):
        if retry_failed:
            write_json(*steering.draft_retry(project.results()))
        start = team.prepare()
        assert {one.result() for one in [team.add(start), team.add(start)]} == {Outcome.FINISHED}
        assert team.add(start).result() is Outcome.FINISHED
        assert (project.by("x")[1].state, len(project.by("x")[1].attempts)) == ("failed", attempts)
    assert team.prepare() is None


@pytest.mark.parametrize("joined", [False, True])
def test_a_live_sweep_gives_a_failed_run_all_its_retries_again_and_only_once(project, team, joined):
    project.config({"x": 0}, grid={"x": [1, 2]}, retries=1, resources={"cpus": 0.5, "per_gpu": 2, "gpus": 0})
    touch(project, "go-1", "fail-1")
    worker = team.add(team.prepare()) if joined else team.alone()
    project.wait_until(lambda results: results.runs[0].state == "failed")
    write_json(*steering.draft_retry(project.results()))
    project.wait_until(lambda results: results.runs[0].state == "failed")
    touch(project, "go")
    assert worker.result() is Outcome.FINISHED
    assert [(run.state, len(run.attempts)) for run in project.results().runs] == [("failed", 4), ("done", 1)]


def test_a_queued_job_does_not_restart_a_stopped_sweep_and_the_user_can(project, team):
    project.config({"x": 0}, grid={"x": [1, 2]}, **ONE_EACH)

    def stop():
        path, record = steering.draft(project.folder, "stop_sweep", (), project.results().history.sessions)
        write_json(path, record)
        return path

    first = team.prepare()
    stop()
    assert team.add(first).result() is Outcome.STOPPED, "a session that only leaves resumes nothing"
    project.config({"x": 0}, grid={"x": [1, 2, 3]}, **ONE_EACH)
    with pytest.raises(Stopped, match=r"rm .*requests/0001") as refusal:
        team.prepare()
    assert refusal.value.exit_status == 130 and len(project.results().runs) == 2

    assert team.prepare(resume=True) == team.prepare(), "jobs join what the user has resumed"
    request = stop()
    with pytest.raises(Stopped, match=f"rm [^ ]*{request.name}$"):
        team.prepare()
    request.unlink()
    assert team.prepare()

    stop()
    alone = team.alone()
    running(project, 1)
    team.stop.set()
    assert alone.result() is Outcome.STOPPED and team.prepare(), "a plain run has resumed it"


@pytest.mark.parametrize("protocol", [None, schema.PROTOCOL + 1])
def test_no_worker_joins_a_live_sweep_of_another_version(project, team, protocol):
    project.config({"x": 0}, **ONE_EACH)
    team.prepare()
    journal = Journal(project.folder)
    journal.write("start", protocol=protocol, **presence.this_process())
    with lock.held(project.folder), pytest.raises(SweeperError, match=r"another version.*sweeper stop"):
        team.prepare()
    journal.write("finish", outcome="stopped", message="")
    journal.close()
    assert team.prepare()


def test_a_workers_options_survive_its_command_line():
    given = {
        "root": Path("-a b"),
        "deadline": 1.5e9,
        "usd_per_hour": 0.0,
        "lock": 0,
        "apple": True,
        "job": "1:2",
    }
    options = WorkerOptions(Path("s"), **given)
    words = options.command()
    assert WorkerOptions.parse(words[words.index("controller") + 1 :]) == options
    assert words[-2:] == ["--usd-per-hour=0.0", "--lock=0"]


def test_a_job_that_is_too_small_for_the_runs_says_so_and_leaves(project, team):
    project.config({"x": 0}, resources={"cpus": 2, "gpus": 0})
    assert team.add(team.prepare(), cores=1).result() is Outcome.ERROR
    assert "sweeper.resources.cpus" in project.results().session.message


@pytest.mark.slow
def test_a_search_is_shared_and_each_run_is_judged_against_all(project, team):
    project.code("""
        import os, time, sweeper
        def main(cfg):
            open(f"began-{os.getppid()}", "w").close()
            while len([name for name in os.listdir() if name.startswith("began-")]) < 3:
                time.sleep(0.02)
            for step in sweeper.steps(12):
                sweeper.log(loss=cfg.x)
                time.sleep(0.07)
    """)
    search = {"search": {"method": "tpe", "runs": 12, "startup_runs": 2}, "metric": {"name": "loss"}}
    project.config({"x": 0}, grid={"x": "interval(0,1)"}, early_stop={"rungs": [2]}, **search, **ONE_EACH)
    start = team.prepare()
    assert {one.result() for one in [team.add(start) for _ in range(3)]} == {Outcome.FINISHED}
    results = project.results()
    assert results.state == "finished" and [len(run.attempts) for run in results.runs] == [1] * 12
    assert len({run.attempts[0].session for run in results.runs}) == 3 and len(team.reports) == 1
    assert "pruned" in [run.state for run in results.runs]
    assert min(results.runs, key=lambda run: run.run.params["x"]).state == "done"


@pytest.mark.slow
def test_wandb_gets_each_step_once_and_the_user_one_message(project, team, monkeypatch):
    with WandbServer() as server, Inbox() as inbox:
        for name, value in (server.environment | {f"{NOTIFY_VARIABLE}1": inbox.url}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(notify, "start", lambda *words, start=notify.start, **options: (
            None if words[0] == "notifier" else start(*words, **options)  # it would follow the test's own process
        ))  # fmt: skip
        project.config({"x": 0}, grid={"x": [1, 2]}, wandb={"mode": "online"}, **ONE_EACH)
        first = team.add(start := team.prepare())
        running(project, 1)
        second = team.add(start)
        wait_for(lambda: len(server.runs) == 2)
        touch(project, "go-1")  # the worker that sends to W&B leaves first
        assert first.result() is Outcome.FINISHED and not inbox.messages
        touch(project, "go")
        assert second.result() is Outcome.FINISHED
        for x, run in project.by("x").items():
            sent = server.named(f"x={x}")
            assert (sent.steps, sent.summary["sweeper/state"]) == (list(range(run.step + 1)), "done")
        assert server.named("s summary") and [title[:10] for title, _ in inbox.messages] == ["s finished"]
