"""What readers and commands make of workers on other machines, whose locks and clocks are not ours."""

import errno
import fcntl
import os
import subprocess
import time

import pytest

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.backends.local import starting
from sweeper.engine.claiming import Member, Proposals
from sweeper.engine.ledger import Ledger
from sweeper.errors import SweeperError
from sweeper.store import grids, lock
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Journal
from sweeper.store.jsonl import Appender, write_json
from sweeper.store.results import Results
from sweeper.store.sharing import presence, starts
from sweeper.store.sharing.claims import Series
from sweeper.store.storage import Disk
from sweeper.worker import searching
from tests.folders import Writer

HOUR = 3600


@pytest.fixture
def folder(tmp_path):
    return Writer(tmp_path / "s", [{"x": 1}, {"x": 2}]).finish(outcome="stopped")


def worker(folder, ahead_s=0, silent_s=0, run=None, left_s=None, **about):
    """Write the files of a worker that began 100 s ago on another machine, and return its journal."""
    journal, now = Journal(folder), time.time() + ahead_s
    where = {"host": "far", "pid": 1, "pid_space": "far", "start": "a", "clock_ahead_s": ahead_s}
    journal.write("start", t=now - 100, usd_per_hour=HOUR, timeout_s=60, **where | about)
    live = {"t": now, "doing": None, "stopping": False, "gpus": [], "attempts": {}, "seconds_left": left_s}
    if run is not None:
        name = f"1-{journal.session[5:]}"
        journal.write(
            "attempt", t=now, run_id=f"{run:012x}", name=name, machine="", gpus=[], claim=1, redos=0
        )
        live["attempts"][f"{run:012x}"] = {"name": name, "step": 7 + run, "metrics": {}}
    live |= {"seconds_left_range": [left_s, left_s], "waiting": 5, "running_s": 10}
    write_json(folder.live(journal.session), live)
    for path in (folder.live(journal.session), folder.journal(journal.session)):
        os.utime(path, (time.time() - silent_s,) * 2)
    journal.close()
    return journal


def test_workers_are_added_up_whatever_their_clocks_say(folder):
    worker(folder, ahead_s=-HOUR, run=0, left_s=110)
    worker(folder, ahead_s=HOUR, run=1, left_s=110)
    results = Results(folder)
    assert [(run.state, run.step) for run in results.runs] == [("running", 7), ("running", 8)]
    assert results.history.elapsed(results.session) == pytest.approx(100, abs=10)
    assert results.cost.usd == pytest.approx(200), "each machine costs a dollar a second"
    assert results.live["seconds_left"] == pytest.approx(60), "two do in 50 s what one does in 100"


def test_a_silent_worker_is_dead_though_its_clock_is_ahead(folder):
    worker(folder, ahead_s=HOUR, silent_s=61, run=0)
    assert (Results(folder).state, Results(folder).runs[0].state) == ("stopped", "waiting")


def test_a_worker_is_known_to_be_dead_before_its_heartbeat_times_out(folder):
    (ended := subprocess.Popen(["true"])).wait()
    worker(folder, pid=ended.pid, pid_space=presence.pid_space())
    worker(folder, job="slurm:7", job_restarts=0)
    requeued, cancelled = worker(folder, job="slurm:7", job_restarts=1), worker(folder, job="slurm:8")
    presence.mark_gone(folder, cancelled.session)
    assert [one.name for one in Results(folder).alive] == [requeued.session]
    write_json(path := folder.live(cancelled.session), Results(folder).alive[0].live | {"t": time.time() + 1})
    assert path.exists() and len(Results(folder).alive) == 2, "it has beaten since, so the mark was wrong"


def test_a_scheduler_is_asked_only_about_a_silent_worker(folder):
    name, asked, now = worker(folder, job="slurm:7").session, [], 0
    watch = presence.Presence(
        Disk(folder.path), History(folder), lambda one: not asked.append(one.job), lambda: now
    )
    assert watch.is_alive(name) and not asked
    now = 6
    assert not watch.is_alive(name) and asked == ["slurm:7"] and not Results(folder).running


def test_a_lone_controller_elsewhere_is_seen_on_a_disk_without_locks(project, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.chdir(project.path)
    project.code("def main(cfg): pass")
    project.config({"x": 0})
    plan = make_plan(Request("s.yaml"), to_run=True)
    plan.folder.create()
    grids.save(plan.folder, plan.sweep)
    worker(plan.folder, start=None)
    assert project.results().running
    with pytest.raises(lock.AlreadyRunning):
        starting.start(plan.launch)


def test_a_claim_that_nfs_sent_twice_is_ours(folder, monkeypatch):
    def twice(source, target, link=os.link):
        link(source, target)
        link(source, target)

    monkeypatch.setattr(os, "link", twice)
    first, second = Series(Disk(folder.path), "run"), Series(Disk(folder.path), "run")
    assert first.append({"session": "a"}) and not second.append({"session": "b"})
    assert second.read() == [{"session": "a"}] and os.listdir(folder.path / "claims" / "run") == ["1"]


def test_a_disk_without_links_serves_one_controller_and_refuses_workers(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    (folder := Folder(tmp_path / "s")).create()
    with pytest.raises(SweeperError, match="has no hard links"):
        starts.save(folder, starts.SweepStart("a", None, []))
    assert folder.header()["format"] == 1 and not folder.is_shared()


@pytest.mark.parametrize("text", ["", "[]", "\0\0\0", '{"session": 3}', '{"session": "b", "event": "end"}'])
def test_a_damaged_claim_blocks_no_run(folder, text):
    run = Results(folder).runs[0].run
    (folder.path / "claims" / run.id).mkdir(parents=True)
    (folder.path / "claims" / run.id / "1").write_text(text)
    assert member(folder).claim(run)


def member(folder):
    ledger, disk = Ledger(folder, "s", 0), Disk(folder.path)
    ledger.open(False, start="a")
    watch = presence.Presence(disk, ledger.history)
    ledger.share(
        Member(ledger.session, disk, ledger.history, watch, ledger.record), starts.SweepStart("a", None, [])
    )
    return ledger


@pytest.fixture
def guides(project, monkeypatch):
    """Return a function that makes two workers' ledgers and guides, for a sweep with these settings."""

    def make(**settings):
        monkeypatch.chdir(project.path)
        project.code("def main(cfg): pass")
        project.config({"x": 0}, metric={"name": "loss"}, **settings)
        plan = make_plan(Request("s.yaml"))
        plan.folder.create()
        grids.save(plan.folder, plan.sweep)
        sweep, ledgers = grids.load(plan.folder), [member(plan.folder) for _ in range(2)]
        return [
            (one, searching.guide(sweep, plan.folder, one.proposed, one.warn, one.proposals))
            for one in ledgers
        ]

    return make


def test_workers_that_draw_at_once_make_as_many_runs_as_one(guides, monkeypatch):
    search = {"runs": 5, "method": "tpe", "startup_runs": 1}
    (_, first), (_, second) = guides(grid={"x": "interval(0,1)"}, search=search)
    drawn, claim = [], Proposals.claim

    def overtaken(self, *proposal):
        monkeypatch.setattr(Proposals, "claim", claim)
        drawn.append(second.propose())
        return claim(self, *proposal)

    for _ in range(2):
        monkeypatch.setattr(Proposals, "claim", overtaken)
        drawn.append(first.propose())
    assert (first.propose(), second.propose()) == (None, None)
    assert len({run.id for run, _ in drawn}) == 4


def test_a_run_is_judged_against_one_that_another_worker_is_running(guides, project):
    workers = guides(grid={"x": [1, 2]}, early_stop={"rungs": [1]})
    for (ledger, _), result in zip(workers, project.results().runs, strict=True):
        ledger.history.refresh()
        assert ledger.claim(result.run)
        name, _ = ledger.begin(result.run, machine="m", gpus=[])
        log = Appender(project.folder.attempt(result.id, name).metrics)
        log.append({"t": 0, "step": 0, "values": {"loss": result.run.params["x"]}})
        log.close()
        ledger.write_live(t=1, attempts={result.id: {"name": name, "step": 0}})
    assert not workers[1][1].keep(result.id, 0)
