"""What the commands do, wherever a sweep runs.

These tests type commands. They read exit statuses, `status --json`, the sweep folder and what the stand-ins and the
runs themselves say. A start takes seconds, so each sweep goes through many steps, and a step that the later ones do not
need is a subtest.
"""

import json
import os
import shutil
import signal
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

import sweeper
from tests.backends.job import HELD_AT, STEPS
from tests.backends.places import PATIENCE_S, Fleet, Hosts, Lease, Local, SharedFolder, Slurm
from tests.project import wait_for

pytestmark = pytest.mark.timeout(600)

MARKS = {
    Local: [pytest.mark.slow],
    SharedFolder: [pytest.mark.slow],
    Slurm: [pytest.mark.slurm],
    Hosts: [pytest.mark.hosts, pytest.mark.ci],
    Lease: [pytest.mark.slow],
    Fleet: [pytest.mark.slow],
}


def on(*places, in_ci=MARKS):
    """Run a test on these places. To keep CI within its hour, some are left to `make test-scenarios`."""
    scenario = {Slurm: MARKS[Slurm], Hosts: [pytest.mark.hosts]}
    marks = {
        place: MARKS[place] if place in in_ci else scenario.get(place, [pytest.mark.cloud])
        for place in places
    }
    chosen = [pytest.param(place, marks=marks[place], id=place.__name__) for place in places]
    return pytest.mark.parametrize("place", chosen, indirect=True)


everywhere = on(*MARKS)


def tries(place):
    """Return how often each run has begun, by its own account."""
    return Counter(word["x"] for word in place.words("began"))


def assert_exact(place, *xs):
    """The folder has each step of these runs once, with the right sums, and their files."""
    curves = sweeper.load(place.project.folder.path).curves()
    for x in xs:
        curve, totals = curves[curves.x == x], [x * step * (step + 1) // 2 for step in range(STEPS)]
        assert (list(curve.step), list(curve.total)) == (list(range(STEPS)), totals)
        answer = place.project.folder.path / "runs" / curve.run_id.iloc[0] / "files/answer.txt"
        assert answer.read_text() == str(totals[-1])


def assert_ran_there(place, words):
    if not isinstance(place, Local):
        assert [word for word in words if place.is_laptop(word)] == []


def attach_with_grid(place, *xs):
    """Return a `run` that watches the sweep, once `status` shows the last of these points, which is new."""
    place.grid(*xs)
    watching = place.run()
    wait_for(lambda: xs[-1] in place.runs("state"), PATIENCE_S, watching, pause=0.5)
    return watching


@everywhere
def test_a_sweep_is_detached_attached_steered_and_finished(place, subtests):
    place.grid(1, 2, 3, 4, 5, 6)
    place.spoil(1, 2)
    place.start_sweep()
    place.wait_until_held(3, 4)
    place.wait_until(4, "running")
    machines = place.in_use()
    assert machines and place.status()["state"] == "running"

    with subtests.test("the same command starts nothing more"):
        place.run("--detach").ends()
        assert place.in_use() == machines and tries(place) == {1: 1, 2: 1, 3: 1, 4: 1}

    watching = attach_with_grid(place, 1, 2, 3, 4, 5, 7)
    place.sweeper("stop", "s", "x=4,5").ends()
    place.wait_until_held(7)
    place.wait_until(7, "running")
    states = {1: "failed", 2: "failed", 3: "running", 4: "pruned", 5: "pruned", 7: "running"}
    assert place.runs("state") == states

    with subtests.test("Ctrl-C ends only the watching"):
        assert watching.process.poll() is None
        place.interrupt(watching)
        watching.ends(130)
        assert place.in_use() == machines and place.runs("state") == states

    place.mend(1)
    retrying = place.run("--retry-failed", "--detach")
    retrying.wait()
    place.let_go(1, 3, 7)
    place.run().ends(1)
    place.assert_released()
    assert place.status()["state"] == "finished"
    assert_exact(place, 3, 7)
    assert_ran_there(place, place.words("began"))
    assert {x: count for x, count in tries(place).items() if x > 2} == {3: 1, 4: 1, 7: 1}

    with subtests.test("--retry-failed gave the running sweep's failed runs one more try"):
        retrying.ends()
        assert (tries(place)[1], tries(place)[2]) == (2, 2)
        assert place.runs("state") == states | {1: "done", 3: "done", 7: "done"}
        assert_exact(place, 1)

    before = tries(place)
    place.run().ends(1)
    place.assert_released()
    assert tries(place) == before


@everywhere
def test_a_sweep_outlives_a_machine_and_is_stopped_and_goes_on_elsewhere(place, subtests):
    place.grid(1, 2, 3, 4)
    place.let_go(1, 4, 5)
    place.start_sweep()
    place.wait_until_held(2, 3)
    place.wait_until(1, "done")
    place.sweeper("pull", "s").ends()

    lost = place.lose_machine()
    other = {2: 3, 3: 2}[lost]
    place.status()
    place.run("--detach").ends()
    watching = attach_with_grid(place, 1, 2, 3, 4, 5)
    place.let_go(other)
    place.wait_until_held(lost, times=2)

    place.sweeper("stop", "s").ends()
    with subtests.test("a command that watches ends with the sweep"):
        watching.ends(130)
    place.assert_released()
    assert place.status()["state"] == "stopped" and place.runs("state")[lost] == "waiting"
    assert_ran_there(place, place.words("began"))
    place.sweeper("stop", "s").ends()

    place.let_go(lost)
    place.sweeper("run", "s.yaml", "--local").ends()
    last = place.words("held", lost)[-1]
    assert place.is_laptop(last) and last["first_step"] == HELD_AT
    assert tries(place)[1] == 1 and tries(place)[lost] == 3
    assert_exact(place, 1, 2, 3, 4, 5)
    place.assert_released()


@on(*MARKS, in_ci=[Fleet])
def test_a_sweep_with_only_failed_runs_left_is_moved_there_and_retried(place):
    xs = (1, 2, 3, 4)
    place.grid(*xs)
    place.spoil(*xs)
    place.sweeper("run", "s.yaml", "--local").ends(1)
    place.mend(*xs)
    place.start_sweep("--retry-failed")
    assert place.in_use()
    place.wait_until_held(1, 2)
    place.let_go(*xs)
    place.run().ends()
    assert tries(place) == dict.fromkeys(xs, 2)
    assert_ran_there(place, place.words("held"))
    assert_exact(place, *xs)
    place.assert_released()


@on(*MARKS, in_ci=[Fleet])
def test_a_stacks_members_are_ordinary_runs_and_one_is_stopped_alone(place):
    xs = range(1, 9)
    place.settings["stack"] = ["x"]
    place.grid(*xs)
    place.start_sweep()
    place.wait_until_held(1, 2)
    place.wait_until(1, "running")
    assert "Pruned 1 run." in place.sweeper("stop", "s", "x=1").ends().text  # in the middle of a long step
    place.let_go(*xs)
    place.run().ends()
    place.assert_released()
    assert place.runs("state")[1] == "pruned"
    assert_exact(place, *xs[1:])
    assert_ran_there(place, place.words("began"))
    assert all(run.attempts[0].stacked > 1 for run in place.project.results().runs[:2])


def recorded(place, key):
    """Return a setting of the folder's current grid."""
    value = json.loads(max(place.project.folder.path.glob("grids/[0-9]*.json")).read_text())["settings"]
    for part in key.split("."):
        value = value and value[part]
    return value


@on(*MARKS, in_ci=[Local, Lease])
def test_a_running_sweep_applies_a_new_setting_or_refuses_it(place, subtests):
    xs = (1, 2, 3, 4, 0, 5, 6, 7, 8, 9)  # all score alike, except for 0
    place.grid(*xs)
    place.start_sweep()
    place.wait_until_held(1, 2)
    applied = []

    def is_applied(key, value):
        override, before = f"sweeper.{key}={value}", recorded(place, key)
        command = place.run("--detach", *applied, override)
        if command.wait() == 2:
            assert key in command.text and recorded(place, key) == before, str(command)
            return False
        command.ends()
        assert recorded(place, key) != before, f"{key} was neither applied nor refused:\n{command}"
        applied.append(override)
        return True

    with subtests.test("resources.per_gpu"):
        if is_applied("resources.per_gpu", 2 * place.per_gpu):
            place.wait_until_held(3)

    with subtests.test("early_stop"):
        if is_applied("early_stop", "{rungs:[1],eta:2}"):
            place.let_go(1, 2, 3, 4)
            place.wait_until(0, "pruned")

    assert place.status()["state"] == "running" and set(tries(place).values()) == {1}

    with subtests.test("timeout"):
        if is_applied("timeout", "5s"):
            place.let_go(*xs[:-1])
            place.wait_until(xs[-1], "failed")

    place.sweeper("stop", "s").ends()
    place.assert_released()


@contextmanager
def beating_elsewhere(folder):
    """Make a killed controller that of another machine with the same disk, which dies only when this is left."""
    [journal] = folder.glob("journal/*.jsonl")
    first, rest = journal.read_text().split("\n", 1)
    journal.write_text(f"{json.dumps(json.loads(first) | {'host': 'other', 'pid_space': 'other'})}\n{rest}")
    is_dead = threading.Event()

    def beat():
        while not is_dead.wait(0.2):
            journal.with_suffix(".live.json").touch()

    heart = threading.Thread(target=beat)
    heart.start()
    try:
        yield
    finally:
        is_dead.set()
        heart.join()


@on(Slurm, Hosts, Lease, Fleet, in_ci=[Hosts])
def test_the_laptop_does_not_take_over_from_a_controller_that_died_on_another_machine(place):
    xs = (1, 2, 3, 4)
    place.grid(*xs)
    place.sweeper("run", "s.yaml", "--local", "--detach").ends()
    place.wait_until_held(1)
    place.restart_laptop()
    before = len(place.words("began"))
    place.let_go(*xs)
    with beating_elsewhere(place.project.folder.path):
        command = place.run()
        wait_for(lambda: command.text, PATIENCE_S, "the command to begin")
    if command.wait() == 3:  # it may end with the sweep that it found, and leave the rest to the next
        command = place.run()
    command.ends()
    assert_ran_there(place, place.words("began")[before:])
    assert_exact(place, *xs)
    place.assert_released()


@contextmanager
def read_only(folder):
    if os.geteuid():
        pytest.skip("mounting needs root")
    yield ["unshare", "--mount", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', str(folder)]


@contextmanager
def a_file_for_requests(folder):
    shutil.rmtree(folder / "requests", ignore_errors=True)
    (folder / "requests").touch()
    yield []
    (folder / "requests").unlink()


@on(Lease, Fleet)
@pytest.mark.parametrize("obstacle", [read_only, a_file_for_requests])
def test_stop_releases_rented_machines_though_the_folder_cannot_be_written(place, obstacle):
    place.grid(1, 2, 3, 4)
    place.let_go(1)
    with_machines(place, held=(2, 3))
    with obstacle(place.project.folder.path) as under:
        stopping = place.sweeper("stop", "s", under=under)
        stopping.wait()
    assert not place.in_use(), str(stopping)
    place.sweeper("pull", "s").ends()
    assert place.runs("state") == {1: "done", 2: "waiting", 3: "waiting", 4: "waiting"}
    assert_exact(place, 1)


@on(Lease, Fleet)
def test_stop_says_that_machines_are_billing_if_it_leaves_any(place):
    place.grid(1, 2, 3, 4)
    with_machines(place, held=(1, 2))
    place.rig.cut_off_laptop()
    with a_file_for_requests(place.project.folder.path):
        stopping = place.sweeper("stop", "s")
        status = stopping.wait()
    assert not place.in_use() or (status and "billing" in stopping.text.lower()), str(stopping)


def with_machines(place, held):
    place.start_sweep()
    place.wait_until_held(*held)
    assert len(place.in_use()) == place.max_leases


@on(SharedFolder)
@pytest.mark.parametrize("first", [["--join"], []], ids=["joined", "alone"])
def test_a_worker_that_comes_after_stop_does_not_start_the_sweep_again(place, first, subtests):
    place.grid(1, 2)
    place.sweeper("run", "s.yaml", "--detach", *first).ends()
    place.wait_until_held(1)
    place.sweeper("stop", "s").ends()

    with subtests.test("the late worker trains nothing"):
        place.join("late", "--detach").wait()
        assert place.status()["state"] == "stopped" and tries(place) == {1: 1}

    place.sweeper("stop", "s").ends()
    place.run("--detach").ends()
    worker = place.join("welcome")
    wait_for(lambda: "welcome" in [word["worker"] for word in place.words("held")], PATIENCE_S, worker)
    place.let_go(1, 2)
    worker.ends()
    place.run().ends()
    assert_exact(place, 1, 2)


@on(SharedFolder)
def test_a_worker_takes_up_a_sweep_whose_last_worker_was_ended_by_its_scheduler(place):
    place.grid(1)
    worker = place.join("first")
    place.wait_until_held(1)
    worker.process.send_signal(signal.SIGTERM)
    worker.ends(130)
    place.let_go(1)
    place.join("second").ends()
    assert_exact(place, 1)


# A busy cluster's: it answers once a second command has called it too, or when that has had time to.
SLOW_SBATCH = """#!/bin/sh
cd "$(dirname "$0")" && touch "called-by-$PPID"
for _ in $(seq 80); do
  [ -e over ] || [ "$(ls called-by-* | wc -l)" -gt 1 ] || sleep 0.1
done
touch over && cd "$OLDPWD" && exec {sbatch} "$@"
"""


@on(Slurm)
def test_two_commands_at_once_submit_no_more_jobs_than_one(place, tmp_path):
    (slow := tmp_path / "bin" / "sbatch").parent.mkdir()
    slow.write_text(SLOW_SBATCH.format(sbatch=shutil.which("sbatch")))
    slow.chmod(0o755)
    place.project.env["PATH"] = f"{slow.parent}:{place.project.env['PATH']}"
    place.settings["slurm"]["options"] = {"hold": True}
    place.grid(*range(20))
    for command in [place.run("--detach"), place.run("--detach")]:
        command.ends()
    assert len(place.in_use()) == place.settings["slurm"]["jobs"]
    place.sweeper("stop", "s").ends()
    place.assert_released()
