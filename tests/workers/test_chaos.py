"""Real workers with their own Ray, which are paused, killed and terminated. The manual's commands run here too.

CHAOS_ROUNDS sets how many rounds there are; a round's number is its seed.
"""

import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from sweeper.store.series import curves
from sweeper.worker import workers
from sweeper.worker.options import WorkerOptions
from tests import manual
from tests.project import wait_for
from tests.standins.inbox import Inbox

STEPS = 30
# No run ends before the test makes the file `go`, so that every blow falls on runs in flight.
JOB = f"""
    import os, random, time, sweeper
    def main(cfg):
        random.seed(cfg.seed)
        state = {{"walk": 0.0}}
        for step in sweeper.steps({STEPS}, state=state):
            state["walk"] += random.random()
            sweeper.log(walk=state["walk"])
            time.sleep(0.04)
        while not os.path.exists("go"):
            time.sleep(0.05)
"""


def expected(seed):
    generator, walk = random.Random(seed), 0.0
    return [{"walk": (walk := walk + generator.random())} for _ in range(STEPS)]


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def family(session):
    return [root := psutil.Process(session.pid), *root.children(recursive=True)]


def is_running(process):
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def at_work(results):
    return [
        one for one in results.alive if any(live["step"] for live in one.live.get("attempts", {}).values())
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_ROUNDS", 1))))
def test_chaos(project, seed):
    project.code(JOB)
    settings = {"checkpoint_every": "0.15s", "heartbeat_timeout": "5s", "retries": 0, "usd_per_hour": 3600}
    project.config({"seed": 0}, grid={"seed": "range(6)"}, resources={"cpus": os.cpu_count()}, **settings)
    chance, commands = random.Random(seed), [project.start("run", "s.yaml", "--join") for _ in range(3)]
    killed, paused, _ = chance.sample(project.wait_until(lambda r: len(at_work(r)) == 3 and at_work(r)), 3)
    (taken,) = paused.live["attempts"]
    time.sleep(chance.uniform(0, 1))
    (dying := family(killed))[0].kill()
    wait_for(lambda: not any(map(is_running, dying)))
    # Either the whole machine is suspended, or only its controller is and its run goes on.
    frozen = family(paused)[: chance.choice([1, None])]
    signal_all(frozen, signal.SIGSTOP)
    (project.path / "go").touch()
    project.wait_until(lambda results: results.history.attempts[taken][0].ended)
    signal_all(frozen, signal.SIGCONT)
    outputs = [command.communicate(timeout=180)[0] for command in commands]
    project.assert_nothing_is_left()

    results = project.results()
    assert results.state == "finished" and (project.folder.report / "index.html").exists(), outputs
    assert [one.outcome for one in results.history.sessions.values()].count("finished") == 2, outputs
    for run in results.runs:
        assert [one.state for one in run.attempts].count("done") == 1 and run.state == "done"
        assert list(results.curve(run).values()) == expected(run.run.params["seed"])
        assert run.metrics == expected(run.run.params["seed"])[-1]
        assert all(one.ended for one in results.history.attempts[run.id])
    (lost,) = killed.live["attempts"]
    first, second = (curves.progress(results.attempt_dir(one)) for one in results.history.attempts[lost][:2])
    assert second.first_step == (first.saved_step or 0), "more than a checkpoint was lost"
    assert sum(results.cost.lines.values()) == results.cost.bill and min(results.cost.lines.values()) >= 0


@pytest.mark.slow
def test_the_manual_and_a_preempted_job(project):
    _, run, join, status, stop = manual.commands("where/local.md")
    project.code(JOB.replace(f"steps({STEPS}", "steps(10**6"))
    with Inbox() as inbox:
        settings = {"retries": 0, "resources": {"cpus": os.cpu_count()}, "notify": "${oc.env:NOTIFY_URL}"}
        project.config({"seed": 0}, grid={"seed": "range(3)"}, **settings)
        project.env["NOTIFY_URL"] = inbox.url
        (project.path / "s.yaml").rename(project.path / "demo.yaml")
        project.folder = type(project.folder)(project.path / "sweeps" / "demo")
        commands = [project.start(*run)]
        project.wait_until(lambda results: results.running)
        commands.append(project.start(*join))
        start = workers.start_of(project.results().history, project.wait_until(lambda r: r.alive[1:])[0])
        words = WorkerOptions(
            project.folder.path, join=start.name, code=start.code, job="test:1", cores=1000
        ).command()
        job = subprocess.Popen(words, env=project.env, start_new_session=True)
        busy = project.wait_until(lambda results: len(at_work(results)) == 3 and at_work(results))
        assert project.sweeper(*status).count("Worker on") == 3

        preempted = next(one for one in busy if one.job)
        signal_all(reversed(family(preempted)), signal.SIGTERM)  # as Slurm does
        assert job.wait(60) == workers.WorkerExit.WORK_LEFT
        (attempt,) = (
            one for one in project.results().history.all_attempts() if one.session == preempted.name
        )
        assert attempt.state == "waiting" and attempt.ended

        assert "Stopped demo: 0 done, 3 waiting" in project.sweeper(*stop)
        for command in commands:
            assert "To resume it: sweeper run demo\n" in command.communicate(timeout=60)[0]
            assert command.returncode == 130
        wait_for(lambda: inbox.messages)
        project.assert_nothing_is_left()
        assert [title.partition(" after")[0] for title, _ in inbox.messages] == ["demo was stopped"]
