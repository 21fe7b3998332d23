"""What a rented machine does by itself."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import fsspec.config
import psutil
import pytest

from sweeper import notify
from sweeper.backends.cloud.machine import bootcheck, rented_machine, uploader
from sweeper.backends.cloud.machine import job as node_job
from sweeper.backends.cloud.machine.rented_machine import RentedMachine, move_deadline
from sweeper.backends.remote import node_paths
from sweeper.offer import READ_USD, Host
from sweeper.offers import budget
from sweeper.store import leases, lock
from sweeper.store.folder import Folder
from sweeper.store.journal import Journal
from sweeper.store.sharing.presence import pid_space
from sweeper.sync import stray_files
from sweeper.sync.bucket import Bucket
from sweeper.worker import supervisor
from sweeper.worker.options import WorkerOptions
from tests.cloud.folder_provider import Work, new_sweep, ordered
from tests.fleet import simulator
from tests.project import wait_for

A10 = {"card": "A10", "gpus": 2, "gpu_memory_gib": 24}
HUNG = "trap '' TERM; echo $$ >~/.pid; while sleep 0.05; do :; done"
OBEDIENT = "trap 'exit 130' TERM; echo $$ >~/.pid; while sleep 0.05; do :; done"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(node_job, "TICK_S", 0.01)
    monkeypatch.setattr(node_job, "_BALLAST_BYTES", 1000)
    monkeypatch.setattr(rented_machine, "_traffic", lambda: (0, 0))
    monkeypatch.setattr(WorkerOptions, "command", lambda _: ["sh", tmp_path / ".controller"])
    monkeypatch.setattr(uploader, "RETRY_S", 0.01)
    monkeypatch.setitem(fsspec.config.conf, "file", {"auto_mkdir": True})  # a bucket needs no folders made
    (tmp_path / node_paths.BASE).mkdir(parents=True)
    (tmp_path / node_paths.DEADLINE).touch()
    return tmp_path


class Job:
    def __init__(self, home, script, results="bucket", **terms):
        self.home, self.folder = home, new_sweep(home / node_paths.SWEEP)
        self.url = f"file://{home}/.bucket" if results == "bucket" else results
        self._lease = ordered(self.folder, results=self.url, **terms)
        self.work = Work(self.folder, self._lease.id)
        self.work.start("a")
        self.work.finish("a")
        self.machine = RentedMachine(self._lease, home)
        (home / ".controller").write_text(script)
        self.thread = threading.Thread(target=node_job.CloudJob(self.machine).run, daemon=True)

    def start(self):
        self.thread.start()
        return self

    @property
    def lease(self):
        return leases.get(self._lease.id, self.folder)

    @property
    def deadline(self):
        return (self.home / node_paths.DEADLINE).stat().st_mtime

    def controller(self):
        return psutil.Process(
            int(wait_for(lambda: (self.home / ".pid").exists() and (self.home / ".pid").read_text()))
        )

    def assert_saved_and_released(self):
        self.thread.join(60)
        assert self.deadline == 0 and not (self.home / node_paths.BALLAST).exists()
        [copy] = map(Folder, (self.home / ".bucket").iterdir())
        assert (copy.run_dir("a") / "model.txt").exists()
        assert '"left"' in copy.lease_report(self._lease.id).read_text()


@pytest.mark.parametrize(
    ("script", "why"), [("exit 0", ""), ("exit 1", ""), ("kill -9 $$", "died, of signal 9")]
)
def test_however_the_controller_ends_results_leave_and_then_the_machine(home, script, why):
    job = Job(home, script).start()
    job.assert_saved_and_released()
    assert why in job.lease.machine.why and bool(why) == bool(job.lease.machine.why)


def test_a_controller_that_outstays_the_deadline_is_killed(home):
    job = Job(home, HUNG, lasts_s=budget.RELEASE_S + budget.SAVE_S + 0.5).start()
    job.assert_saved_and_released()
    assert "hung" in job.lease.machine.why


def test_a_silent_controller_is_killed_long_before_the_budget_ends(home, monkeypatch):
    job = Job(home, HUNG).start()
    controller = job.controller()
    monkeypatch.setattr(supervisor, "CHECK_EVERY_S", 0.0)
    job.assert_saved_and_released()
    assert not controller.is_running()


def test_stop_ends_the_controller(home):
    job = Job(home, OBEDIENT).start()
    job.controller()
    (home / node_paths.STOP).touch()
    job.assert_saved_and_released()
    assert job.lease.machine.why == ""


@pytest.mark.parametrize("in_fleet", [False, True])
def test_a_job_that_starts_again_has_the_controller_of_the_dead_one_stop(home, in_fleet):
    job = Job(home, "exit 0")
    with subprocess.Popen(["sh", "-c", OBEDIENT]) as leftover, ExitStack() as stack:
        stack.callback(leftover.kill)
        pid = job.controller().pid
        if in_fleet:
            about = {"pid": pid, "pid_space": pid_space(), "timeout_s": 120.0, "start": "fleet"}
            Journal(job.folder).write("start", lease=job.lease.id, **about)
        else:
            stack.enter_context(lock.held(job.folder))
            job.folder.lock.write_text(str(pid))
        node_job.CloudJob(job.machine).run("The job died.")
        assert leftover.poll() in (0, 130)
    assert job.deadline == 0 and job.lease.machine.why == "The job died."


def test_traffic_spends_the_budget(home, monkeypatch):
    job = Job(home, OBEDIENT, usd_per_gb_out=0.1).start()  # $1 pays for an hour, or for 10 GB
    job.controller()
    monkeypatch.setattr(rented_machine, "_traffic", lambda: (9.5e9, 0))
    job.assert_saved_and_released()
    assert job.lease.machine.why == "The budget is spent." and job.lease.traffic_usd == pytest.approx(0.95)


@pytest.mark.parametrize("spent_on", ["downloads", "requests"])
def test_downloads_and_requests_spend_the_budget_too(home, monkeypatch, spent_on):
    host = Host(1, 1.0, 500.0, 1.0, 12.8, False, 100.0, 100.0, usd_per_gb_in=0.1)
    job = Job(home, OBEDIENT, host=host).start()
    job.controller()
    if spent_on == "downloads":
        monkeypatch.setattr(rented_machine, "_traffic", lambda: (0, 9.5e9))
    else:
        os.truncate(job.folder.request_meter, round(0.95 / READ_USD))
    job.assert_saved_and_released()
    assert job.lease.machine.why == "The budget is spent." and job.lease.usd(time.time()) > 0.95


def test_results_leave_while_it_runs_and_the_deadline_stays_near(home):
    job = Job(home, OBEDIENT, every_s=0.05).start()
    job.work.start("b")
    job.work.save("b", 4)

    def is_uploaded():
        with suppress(json.JSONDecodeError):  # unlike an object in a bucket, a file can be seen half written
            return any(name.endswith("4.ckpt") for name in Bucket(job.url, job.folder).have())

    wait_for(is_uploaded)
    assert time.time() < job.deadline <= time.time() + 300
    job.controller().terminate()
    job.assert_saved_and_released()


def test_a_failed_last_upload_waits_and_is_tried_again(home):
    job = Job(home, "exit 0")
    (home / ".bucket").write_text("a file where the bucket should be")
    job.start()
    assert "failed" in wait_for(lambda: job.lease.machine.waiting)
    assert job.deadline > time.time()
    (home / ".bucket").unlink()
    job.assert_saved_and_released()


def test_results_for_the_laptop_wait_until_the_cutoff_and_no_longer(home):
    job = Job(home, "exit 0", results="laptop", lasts_s=budget.RELEASE_S + 1).start()
    job.thread.join(60)
    assert wait_for(lambda: job.lease.machine.waiting) and not job.lease.machine.left
    assert (
        job.deadline == pytest.approx(job.lease.limit - budget.RELEASE_S, abs=1e-3)
        and job.deadline <= time.time()
    )


@contextmanager
def watchdog(home, cutoff):
    """Run watchdog.sh, and yield a call that waits for its next look and says whether it has fired."""
    base, fired = home / node_paths.BASE, home / "fired"
    shutil.copy(node_paths.SCRIPTS / "watchdog.sh", base)
    (base / "release.sh").write_text(f'[ "$1" = end ] && touch {fired}\n')
    with subprocess.Popen(
        ["bash", base / "watchdog.sh", "wait", str(cutoff)], start_new_session=True
    ) as script:

        def sleeps():
            with suppress(psutil.Error):
                return {one.pid for one in psutil.Process(script.pid).children() if one.name() == "sleep"}
            return set()

        def has_fired():
            for _ in range(2):  # the first may have begun to look before the files were changed
                before = sleeps()
                wait_for(lambda before=before: fired.exists() or sleeps() - before)
            return fired.exists()

        try:
            yield has_fired
        finally:
            os.killpg(script.pid, 9)


@pytest.mark.parametrize(
    ("deadline_in_s", "limit_in_s", "fires"),
    [(60, budget.RELEASE_S + 60, False), (-1, 3600, True), (3600, budget.RELEASE_S - 1, True)],
)
def test_the_watchdog_and_the_simulators_fire_at_the_deadline_or_before_the_limit(
    home, deadline_in_s, limit_in_s, fires
):
    (home / node_paths.CUTOFF).touch()
    real, later = Job(home, "").machine, time.time() + 3600
    simulated = simulator.Watchdog(time.time, later, later)
    real.release_at(later)
    real.limit = later
    with watchdog(home, cutoff=1) as has_fired:  # the first cutoff is past, and an instalment has moved it
        assert not has_fired()
        for timer in (real, simulated):
            timer.limit = time.time() + limit_in_s
            timer.release_at(time.time() + deadline_in_s)
        assert has_fired() is (simulated.fires_at <= time.time()) is fires


@pytest.mark.parametrize("is_told", [False, True])
def test_the_watchdog_fires_when_told_and_at_its_first_cutoff_if_that_file_is_gone(home, is_told):
    move_deadline(home, later := int(time.time()) + 3600)
    if is_told:
        (home / node_paths.RELEASE_NOW).touch()
    with watchdog(home, cutoff=later if is_told else 1) as has_fired:
        assert has_fired()


@pytest.mark.parametrize("has_results", [False, True])
def test_after_a_restart_the_watchdog_starts_again_and_results_get_time_to_leave(home, has_results):
    base, later = home / node_paths.BASE, int(time.time()) + 3600
    shutil.copy(node_paths.SCRIPTS / "watchdog.sh", base)
    for name in ("bin/crontab", "bin/flock", f"{node_paths.BASE}/env/bin/python"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f'#!/bin/sh\n[ "$1" = -l ] || echo "$* $(cat)" >>{home}/${{0##*/}}.log\n')
        (home / name).chmod(0o755)
    (base / "watchdog.lock").touch()
    (home / node_paths.STAGE).write_text("ready" if has_results else "install")
    env = os.environ | {"PATH": f"{home}/bin:{os.environ['PATH']}"}
    subprocess.run(["bash", base / "watchdog.sh", "start", "0", str(later), "one"], env=env, check=True)
    move_deadline(home, later)

    at_reboot = (home / "crontab.log").read_text().partition("@reboot ")[2]
    subprocess.run(at_reboot, shell=True, env=env, check=True)
    started = home / "flock.log"
    wait_for(lambda: started.exists() and started.read_text().count(f"wait {later}") == 2)
    assert ((home / node_paths.DEADLINE).stat().st_mtime > time.time()) is has_results
    if has_results:
        wait_for(lambda: (log := home / "python.log").exists() and "one --restarted" in log.read_text())


def test_files_outside_run_dir_are_collected_or_named(home, monkeypatch):
    folder, project = new_sweep(home / node_paths.SWEEP), home / node_paths.PROJECT
    (project / "out").mkdir(parents=True)
    (project / "data").mkdir()
    (project / "train.py").write_text("uploaded")
    time.sleep(0.02)
    for path, size in (
        (project / "out/plot.png", 5),
        (project / "out/model.bin", 50),
        (project / "data/best.pt", 50),
        (project / "data/images.tar", 50),
        (home / "notes", 1),
        (home / ".key", 1),
    ):
        path.write_bytes(bytes(size))
    monkeypatch.setattr(stray_files, "MOST_DATA_BYTES", 10)
    monkeypatch.setattr(stray_files, "LINKED_BYTES", 10)
    said = stray_files.collect_here(
        project, (project / "train.py").stat().st_ctime + 0.001, folder, "one", home
    )
    assert sorted(path.name for path in folder.strays("one").rglob("*") if path.is_file()) == [
        "best.pt",
        "model.bin",
        "notes",
        "plot.png",
    ]
    assert "out/plot.png" in said and "NOT collected, for lack of room: data/images.tar" in said
    assert (folder.strays("one") / "out/model.bin").samefile(project / "out/model.bin")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parents[1] / "standins/cloud/cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    return folder


@pytest.mark.parametrize(
    ("unlike", "fault"),
    [
        ({}, None),
        ({"CARD": "NVIDIA A100-SXM4-40GB"}, "its GPU is NVIDIA A100-SXM4-40GB, not A10"),
        ({"GPU_MIB": "12288"}, "its GPU has 12.0 GiB, not 24"),
        ({"GPUS": "1"}, "it has 1 of the 2 GPUs"),
        ({"GPUS": "0"}, "CUDA does not work on it: cuInit gave CUDA error 100"),
        ({"CUDA": "12040"}, None),  # the install finds a torch for it
    ],
)
def test_the_boot_check(driver, unlike, fault):
    cards = {"CARD": "NVIDIA A10", "GPUS": "2", "GPU_MIB": "22731", "CUDA": "13000"} | unlike
    env = {"LD_LIBRARY_PATH": str(driver)} | {f"STANDIN_{name}": value for name, value in cards.items()}
    found = subprocess.check_output([sys.executable, "-S", node_paths.SCRIPTS / "gpu_probe.py"], env=env)
    assert bootcheck.fault(A10, json.loads(found)) == fault


def test_a_machine_that_is_still_there_long_after_its_job_says_so_once(home, monkeypatch):
    job, sent, rounds = Job(home, "exit 0"), [], iter(range(3))
    monkeypatch.setattr(node_job, "LINGER_S", 0.001)
    monkeypatch.setattr(node_job, "OVERDUE_S", 0)
    monkeypatch.setattr(notify, "insist", lambda *message: sent.append(message))
    monkeypatch.setattr(uploader.Uploader, "push", lambda *_, **__: next(rounds))
    with pytest.raises(StopIteration):
        node_job.CloudJob(job.machine).linger()
    [(title, body)] = sent
    assert title.endswith("a machine is still billing") and job.lease.id in body


def test_a_machine_that_cannot_upload_says_so_once(home, monkeypatch):
    sent, troubles = [], iter(["403"] * 5)
    monkeypatch.setattr(notify, "insist", lambda *message: sent.append(message))
    monkeypatch.setattr(uploader.Uploader, "push", lambda *_, **__: next(troubles, None))
    Job(home, "exit 0").start().thread.join(60)
    [(_, body)] = sent
    assert "cannot upload" in body and "403" in body and "sweeper pull" in body
