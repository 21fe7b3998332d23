"""`sweeper run` and `doctor --cloud`, from the catalog to the summary, on a provider whose machines are folders."""

import errno
import io
import json
import os
import shutil
import sys
import tarfile
import threading
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import yaml

from sweeper.app import driver, trial_rental
from sweeper.app.request import Request
from sweeper.backends.cloud import backend, lease_guard, renting
from sweeper.backends.cloud import trial as trials
from sweeper.backends.local.backend import LocalBackend
from sweeper.backends.remote import follow, node_paths, payload, readiness, release
from sweeper.cli import run as cli
from sweeper.cli import steer, stop
from sweeper.cli.doctor import doctor
from sweeper.cli.show import show
from sweeper.errors import SweeperError
from sweeper.model import State
from sweeper.project import requirements
from sweeper.store import grids, leases, lock
from sweeper.store.journal import History
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.results import Results
from tests.cloud.folder_provider import FolderProvider, Work
from tests.cloud.markets import row, sell, sign_up
from tests.project import wait_for
from tests.standins.inbox import TOKEN, Inbox

PACK_SWEEP = payload.pack_sweep


class Spot(FolderProvider):
    """Each machine finishes the next run that waits. Unless that was the last, it then vanishes."""

    def __init__(self, path):
        super().__init__(path)
        self.tasks, self.vanishes = [], True

    def launch(self, lease, task):
        self.tasks.append(task)
        super().launch(lease, task)

    def work(self, there, lease):
        work, history = Work(there, lease.id), History(there)
        waiting = [run.id for run in grids.load(there).runs if history.state(run) is not State.DONE]
        work.start(waiting[0])
        work.finish(waiting[0])
        if len(waiting) == 1:
            work.journal.write("finish", outcome="finished", message="")
            self.stop(lease.id)
        return work

    def pulled(self, lease):
        if self.vanishes and not leases.get(lease.id, lease.folder).machine.waiting:
            del self.billing[lease.id]


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    settings = {"command": ["python", "job.py"], "grid": {"x": [1, 2]}, "wandb": {"mode": "disabled"}}
    settings["cloud"] = {"budget_usd": 5, "clouds": ["paperspace"], "spot": True, "results": "laptop"}
    Path("s.yaml").write_text(yaml.safe_dump({"x": 1, "sweeper": settings}))
    Path("job.py").touch()
    sell("paperspace", row("A10", 0.75), row("A10", 0.75, region="west"), row("H100", 3.0))
    sign_up("paperspace")
    provider = Spot(tmp_path / "machines")
    monkeypatch.setattr(backend, "clouds", lambda: provider)
    monkeypatch.setattr(backend.CloudBackend, "write_report", lambda _: None)
    monkeypatch.setattr(payload, "pack_sweep", lambda path, *_: path.touch())
    monkeypatch.setattr(requirements, "needs", lambda *_: requirements.Requirements([], [], []))
    monkeypatch.setattr(release, "PAUSES_S", ())
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    for module, name in (
        (readiness, "POLL_S"),
        (follow, "ROUND_S"),
        (follow, "RECONNECT_S"),
        (trials, "POLL_S"),
        (renting, "TICK_S"),
        (driver, "TICK_S"),
    ):
        monkeypatch.setattr(module, name, 0.01)
    return provider


def run(*overrides, local=False, **flags):
    given = {"retry_failed": False, "detach": False, "yes": True, "partial": False, "json": False} | flags
    return cli.run(Request("s.yaml", list(overrides), local=local), cli.RunFlags(**given))


def run_and_close_the_lid(monkeypatch, run):
    """Interrupt the command once its machine is set up or taken up, before anything is mirrored."""
    returned = threading.Event()

    def poll(self, results, poll=backend.CloudBackend.poll):
        job = poll(self, results)
        if job and self.renting._is_announced:
            raise KeyboardInterrupt
        return job

    with monkeypatch.context() as patch:
        patch.setattr(follow, "follow", lambda *_: returned.wait())
        patch.setattr(backend.CloudBackend, "poll", poll)
        try:
            assert run() == 130
        finally:
            returned.set()


def leave_it_open(cloud, monkeypatch, *overrides):
    before, cloud.vanishes = cloud.vanishes, False
    run_and_close_the_lid(monkeypatch, lambda: run(*overrides))
    cloud.vanishes = before


def test_a_lost_spot_machine_is_replaced_elsewhere(cloud, capsys):
    assert run("sweeper.cloud.cards=A10") == 0
    assert cloud.rented == ["us-east-1", "west"] and not cloud.billing
    said = capsys.readouterr().out
    assert said.count("Offer ") == 1 and "went away" in said and "finished" in said


def test_a_replacement_machine_gets_the_code_that_the_first_one_got(cloud, monkeypatch):
    sent = []

    def pack(path, *arguments):
        PACK_SWEEP(path, *arguments)
        with tarfile.open(path) as tar:
            sent.append(tar.extractfile("sky_workdir/job.py").read())
        Path("job.py").write_text("half way through an edit (")

    Path("job.py").write_text("first = 1")
    monkeypatch.setattr(payload, "pack_sweep", pack)
    assert run("sweeper.cloud.cards=A10") == 0
    assert sent == [b"first = 1"] * 2


def test_nothing_is_rented_without_a_yes(cloud):
    with pytest.raises(SweeperError, match="--yes"):
        run(yes=False)
    assert not cloud.rented


def test_a_run_that_is_told_to_stay_local_never_rents(cloud, monkeypatch):
    leave_it_open(cloud, monkeypatch)
    monkeypatch.setattr(cli, "refreshed", lambda _: None)  # the machine is still there at the first look
    monkeypatch.setattr(LocalBackend, "propose", lambda *_: sys.exit(7))
    with pytest.raises(SystemExit, match="7"):
        run(local=True, yes=False)
    assert len(cloud.rented) == 1 and not cloud.billing


def test_a_changed_budget_is_not_taken_as_agreed(cloud, monkeypatch):
    leave_it_open(cloud, monkeypatch)
    monkeypatch.setattr(cli, "refreshed", lambda _: None)
    with pytest.raises(SweeperError, match="--yes"):
        run("sweeper.cloud.budget_usd=500", yes=False)
    assert len(cloud.rented) == 1


def test_a_rented_sweep_is_steered_within_its_budget(cloud, monkeypatch, capsys):
    leave_it_open(cloud, monkeypatch)
    cloud.vanishes = False
    (machine,) = cloud.billing.values()
    leave_it_open(cloud, monkeypatch, "x=1,2,3", "sweeper.cloud.budget_usd=500")
    assert "1 run added" in (said := capsys.readouterr().out) and "and so its budget" in said
    steer.stop_runs("s", ["x=2"])
    steer.redo("s", ["x=1"], old_code=False)
    for results in (Results.open("s"), Results(machine.folder)):
        assert [one.state for one in results.runs] == ["waiting", "pruned", "waiting"]
        assert results.settings["cloud"]["budget_usd"] == 5
    assert len(cloud.rented) == 1 and list(Path("sweeps/s").glob("set-aside/*/*/files/model.txt"))

    machine.work.start(third := Results.open("s").runs[2].id)
    show("s", ["running"], as_json=False)
    assert f"x=3 [{third}] is running" in capsys.readouterr().out

    cloud.reachable = False
    with pytest.raises(SweeperError, match="nothing has changed"):
        steer.stop_runs("s", ["x=3"])
    assert Results.open("s").runs[2].state == "running"


@pytest.mark.parametrize(
    ("words", "flag", "labels"),
    [
        (["+seed=7"], {"top": 1}, ["x=1 seed=None", "x=2 seed=None", "x=1 seed=7"]),
        (["sweeper.name=test"], {"from_sweep": "s"}, ["x=1"]),
    ],
)
def test_the_best_of_a_rented_sweep_are_chosen_from_what_the_machine_has_by_now(
    cloud, monkeypatch, words, flag, labels
):
    leave_it_open(cloud, monkeypatch)
    cloud.vanishes = False
    assert not Results.open("s").history.attempts
    flags = cli.RunFlags(False, False, True, False, False)
    run_and_close_the_lid(monkeypatch, lambda: cli.run(Request("s.yaml", words, **flag), flags))
    *_, machine = cloud.billing.values()
    assert [one.label for one in grids.load(machine.folder).runs] == labels


def test_a_rented_hydra_app_gets_no_point_whose_yaml_the_machine_lacks(cloud, monkeypatch, capsys):
    Path("job.py").write_text(
        "import hydra\n@hydra.main(config_path='.', config_name='s')\ndef main(cfg): pass"
    )
    Path("s.yaml").write_text("defaults: [{net: a}, _self_]\n" + Path("s.yaml").read_text())
    Path("net").mkdir()
    for name in "abc":
        Path(f"net/{name}.yaml").write_text(f"name: {name}")
    leave_it_open(cloud, monkeypatch)
    cloud.vanishes = False
    Path("net/c.yaml").write_text("name: edited after the upload")
    with pytest.raises(SweeperError, match=r"need a new start: net/c\.yaml"):
        run("net=a,c")
    leave_it_open(cloud, monkeypatch, "net=a,b")
    assert "runs added" in capsys.readouterr().out


def test_a_sweep_that_has_reached_its_target_is_not_rented_again(cloud, capsys):
    target = "sweeper.metric={name:loss,target:0.6}"
    run(target)
    assert run(target) == 0 and len(cloud.rented) == 1
    assert "Nothing is left to run" in capsys.readouterr().out


def test_the_laptop_may_sleep_only_once_the_machine_has_shown_that_it_can_release_itself(
    cloud, monkeypatch, capsys
):
    cloud.reachable, cloud.note = False, "It has torch 2.14.1 instead."
    monkeypatch.setattr(readiness, "_WATCHDOG_LATE_S", -1e6)
    leave_it_open(cloud, monkeypatch)
    said = capsys.readouterr()
    assert "may sleep" not in said.out and "has not shown that it can release itself" in said.err

    cloud.reachable = True
    follow.end(*leases.open_of_user(), cloud, print, discard=True)
    leave_it_open(cloud, monkeypatch)
    said = capsys.readouterr().out
    assert "may sleep" in said and cloud.note in said


@pytest.fixture
def trial(cloud, monkeypatch, capsys):
    monkeypatch.setattr(lease_guard, "guarding", nullcontext)
    monkeypatch.setattr(trials, "RELEASE_S", 0.2)

    def trial(status):
        assert doctor("Paperspace", [], yes=True) == status
        assert not cloud.billing and not leases.open_of_user()
        return " ".join(capsys.readouterr().out.partition("sweeper doctor --cloud paperspace")[2].split())

    return trial


def test_doctor_rents_the_cheapest_machine_and_says_what_worked(cloud, trial):
    table = trial(0)
    for step in (
        "Rent 1×A10",
        "Sees itself with a key for this machine alone",
        "GPU 1×NVIDIA A10",
        "Upload",
        "Self-release",
    ):
        assert f"ok {step}" in table


def test_doctor_releases_a_machine_that_does_not_release_itself_and_says_so(cloud, trial):
    cloud.releases_itself = False
    assert "fault Self-release it was still there" in trial(2)


def test_doctor_says_why_no_machine_came_up(cloud, trial):
    cloud.fates.append("failed release")
    table = trial(2)
    assert "could not have released itself" in table and "note Upload not tried" in table


@pytest.mark.parametrize(("name", "fix"), [("lamda", "Did you mean lambda"), ("runpod", "runpod config")])
def test_doctor_needs_a_cloud_that_is_set_up(cloud, name, fix):
    with pytest.raises(SweeperError, match=fix):
        doctor(name, [], yes=True)


def test_doctors_cap_pays_for_a_boot_where_only_dear_machines_are_to_be_had(cloud):
    def cap(*overrides):
        return trial_rental.propose("paperspace", list(overrides))[0].quote.budget_usd

    assert cap() == 0.5
    assert cap("sweeper.cloud.cards=H100") == pytest.approx(1.0, abs=0.02)
    assert cap("sweeper.cloud.cards=H100", "sweeper.cloud.budget_usd=0.7") == 0.7


def test_a_machine_gets_the_notify_url_and_an_unconfirmed_release_is_told(cloud, monkeypatch, capsys):
    modules = []
    monkeypatch.setattr(
        requirements, "needs", lambda _, more: modules.extend(more) or requirements.Requirements([], [], [])
    )
    cloud.vanishes, cloud.failing_terminations = False, 99
    with Inbox() as inbox:
        leave_it_open(cloud, monkeypatch, f"sweeper.notify={inbox.url}")
        [lease] = leases.open_of_user()
        with tarfile.open(leases.private_dir(lease.id) / "lease.tar") as tar:
            assert json.load(tar.extractfile(node_paths.SECRETS)) == {"SWEEPER_NOTIFY_1": inbox.url}
        assert "apprise" in modules and TOKEN not in f"{cloud.tasks}{capsys.readouterr()}"
        with pytest.raises(release.StillBilling):
            release.release(lease, cloud, "")
        [(title, body)] = wait_for(lambda: inbox.messages)
    assert title == "s: a machine may still be billing" and lease.id in body


def test_down_releases_a_machine_whose_folder_cannot_be_read(cloud, monkeypatch):
    leave_it_open(cloud, monkeypatch)
    shutil.rmtree("sweeps")
    stat = os.stat

    def stale(path, *more, **options):
        if "/sweeps/" in str(path):
            raise OSError(errno.ESTALE, "Stale file handle")
        return stat(path, *more, **options)

    monkeypatch.setattr(os, "stat", stale)
    stop.down(None, everything=True, discard=True)
    assert not cloud.billing


def test_a_command_that_watches_does_not_rent_again_after_a_stop(cloud, monkeypatch):
    leave_it_open(cloud, monkeypatch)
    cloud.vanishes, launching = False, ExitStack()

    def stopped(lease, provider, say):
        launching.enter_context(lock.held(lease.folder))  # as the command that rented it still may
        threading.Timer(1, launching.close).start()
        return follow.close(lease, provider, ReleaseReason.STOPPED)

    monkeypatch.setattr(follow, "follow", stopped)
    assert run() == 3 and len(cloud.rented) == 1
