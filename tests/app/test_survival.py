"""Stopping, killing and resuming, end to end."""

import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from sweeper.formatting import duration
from sweeper.store import checkpoints
from tests.project import CHECKOUT, SWEEPER, wait_for

pytestmark = pytest.mark.slow

STEPPER = """
    import os, subprocess, time, sweeper
    def main(cfg):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        state = {"total": 0}
        for step in sweeper.steps(cfg.epochs, state=state):
            open(f"steps{cfg.x}", "a").write(f"{step} ")
            state["total"] += step
            sweeper.log(total=state["total"])
            time.sleep(0 if os.path.exists("hurry") else 600 if os.path.exists("hang") else 0.05)
"""


def under_way(project, *words):
    sessions = len(list(project.folder.journals.glob("*.jsonl")))
    process = project.start("run", "s.yaml", *words)

    def stepping(results):
        live = results.live.get("attempts", {}).values()
        return len(results.history.sessions) > sessions and sum(bool(one["finished"]) for one in live) == 2

    project.wait_until(stepping)
    return process


def assert_whole(project, epochs):
    results = project.results()
    for run in results.runs:
        assert [row["total"] for row in results.curve(run).values()] == [
            n * (n + 1) // 2 for n in range(epochs)
        ]


def test_every_polite_stop_saves_and_no_step_is_done_twice(project):
    project.code(STEPPER)
    settings = {
        "grid": {"x": [1, 2]},
        "retries": 0,
        "identity": {"extend": "epochs"},
        "resources": {"per_gpu": 2},
    }
    project.config({"x": 0, "epochs": 5000}, **settings)
    for stop in (signal.SIGINT, signal.SIGTERM, None):
        process = under_way(project)
        process.send_signal(stop) if stop else project.sweeper("stop", "s")
        assert "To resume it: sweeper run s\n" in process.communicate()[0]
        assert process.returncode == 130
        assert [run.state for run in project.results().runs] == ["waiting"] * 2
        project.assert_nothing_is_left()
    (project.path / "hurry").touch()
    project.run()
    project.code(STEPPER + "    # edited\n")
    assert "Mixed code" in project.run("epochs=5100")
    assert "Nothing is left to run" in project.run("epochs=10")
    assert_whole(project, 10)  # runs are compared at the length that was asked for
    assert "Nothing is left to run" in project.run("epochs=5100")
    assert (project.path / "steps1").read_text().split() == [str(step) for step in range(5100)]
    assert_whole(project, 5100)


def test_a_second_ctrl_c_ends_at_once(project):
    project.code(STEPPER)
    project.config({"x": 0, "epochs": 5000}, grid={"x": [1, 2]}, stop_grace="10m", resources={"per_gpu": 2})
    process = under_way(project)
    (project.path / "hang").touch()
    wait_for(lambda: len(project.processes("sleep 600")) == 2)
    project.wait_until(
        lambda results: results.history.session.last_seen > (project.path / "steps1").stat().st_mtime + 1
    )
    process.send_signal(signal.SIGINT)
    assert any("Ctrl-C again" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    project.assert_nothing_is_left()


def test_a_worker_that_is_still_starting_does_not_outlive_a_killed_controller(project):
    project.code("def main(cfg): pass")
    project.config()
    process = project.start("run", "s.yaml")

    def workers():
        with suppress(psutil.Error):
            return [one for one in project.processes() if "default_worker.py" in "".join(one.cmdline()[:2])]

    worker = wait_for(workers)[0]
    worker.suspend()
    private = Path(worker.environ()["HOME"])
    project.controller().kill()
    assert process.wait() == 3
    project.assert_nothing_is_left()
    assert not private.exists()


def test_a_dead_ray_is_started_again(project):
    project.code(STEPPER)
    settings = {"checkpoint_every": "0.2s", "retries": 0, "resources": {"per_gpu": 2}}
    project.config({"x": 0, "epochs": 5000}, grid={"x": [1, 2]}, **settings)
    process = under_way(project)

    def saved_in(results, session):
        latest = [run.attempts[-1] for run in results.runs]
        return all(
            one.session == session and checkpoints.committed([results.attempt_dir(one)]) for one in latest
        )

    for n, victim in enumerate(["raylet/raylet ", "gcs/gcs_server"]):
        project.wait_until(lambda r, n=n: any(saved_in(r, name) for name in list(r.history.sessions)[n:]))
        wait_for(lambda victim=victim: project.processes(victim))[0].kill()
    project.wait_until(lambda results: len(results.history.sessions) == 3)
    assert project.controller().ppid() == process.pid
    (project.path / "hurry").touch()
    output = process.communicate()[0]
    assert process.returncode == 0 and output.count("Ray died") == 2, output
    first, *_, last = project.results().history.sessions.values()
    assert f"finished in {duration(last.last_seen - first.started)}:" in output
    assert_whole(project, 5000)
    assert (project.path / "steps1").read_text().split().count("0") == 1
    project.assert_nothing_is_left()


def test_a_killed_and_resumed_study_run_equals_an_unbroken_one_bit_for_bit(project):
    for name in ("conf", "train"):
        shutil.copytree(CHECKOUT / name, project.path / name)
    project.env["OMP_NUM_THREADS"] = "1"  # two threads that wait for each other crawl beside other tests
    words = [
        "run",
        "conf/ddd.yaml",
        "--rehearse",
        "model.width=64",
        "label_noise=0.2",
        "seed=0",
        "epochs=2000",
    ]
    words += ["sweeper.dashboard=false", "sweeper.wandb.mode=disabled"]
    process = project.start(*words, "sweeper.checkpoint_every=0.1s", "--dir", "sweeps/s")
    wait_for(lambda: len(list(project.folder.path.glob("runs/*/*/checkpoints/*.ckpt"))) > 1)
    process.kill()
    project.assert_nothing_is_left()
    project.sweeper(*words, "--dir", "sweeps/s")
    results = project.results()
    (run,) = results.runs
    assert run.attempts[0].kept_s > 0 and len(run.attempts) == 2
    broken = results.curve(run)
    shutil.rmtree(project.folder.path)
    project.sweeper(*words, "--dir", "sweeps/s")
    results = project.results()
    assert broken == results.curve(results.runs[0])


def test_a_full_disk_stops_the_sweep_and_loses_nothing(project):
    inside = ["unshare", "--user", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    project.code("""
        import os, sweeper
        def main(cfg):
            state = {"total": 0, "weights": bytes(100_000)}
            for step in sweeper.steps(30, state=state):
                if (cfg.x, step) == (2, 20) and not os.path.exists("filled"):
                    open("filled", "w").close()
                    os.system("cat /dev/zero > sweeps/filler 2> /dev/null")
                state["total"] += step
                sweeper.log(total=state["total"])
    """)
    settings = {
        "retries": 0,
        "checkpoint_every": "0.001ms",
        "resources": {"per_gpu": 1},
        "tflop": "${div:1,${x}}",
    }
    project.config({"x": 0}, grid={"x": [1, 2, 3]}, **settings)
    script = f"""
        mkdir sweeps; mount -t tmpfs -o size=32m none sweeps
        {SWEEPER} run s.yaml; echo status $?; rm sweeps/filler
        {SWEEPER} run s.yaml; echo status $?; cp -r sweeps/s kept
    """
    done = subprocess.run(
        [*inside, "sh", "-c", script], cwd=project.path, env=project.env, capture_output=True, text=True
    )
    first, _, second = done.stdout.partition("status 3\n")
    assert "The disk is full" in first and "status 0" in second, done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    shutil.copytree(project.path / "kept", project.folder.path)
    assert [len(run.attempts) for run in project.results().runs][:2] == [1, 2]
    assert_whole(project, 30)


def test_a_sweep_goes_on_when_its_output_is_no_longer_read(project):
    project.code("""
        import os, time, sweeper
        def main(cfg):
            for step in sweeper.steps(5000, state={}):
                if os.path.exists("closed"):
                    return  # which the command tries to print
                time.sleep(0.05)
    """)
    project.config({"x": 0}, grid={"x": [1, 2, 3, 4]}, resources={"per_gpu": 2})
    process = under_way(project)
    process.stdout.close()
    (project.path / "closed").touch()
    assert process.wait(60) == 0
    assert [run.state for run in project.results().runs] == ["done"] * 4


def test_a_run_is_not_started_twice_when_only_the_connection_to_its_actor_breaks(project):
    """Ray then fails the call, and the actor goes on with it."""
    project.code("""
        import fcntl, os, time, sweeper
        def main(cfg):
            alone = open(sweeper.run_dir() / "lock", "w")
            try:
                fcntl.flock(alone, fcntl.LOCK_EX | fcntl.LOCK_NB)
            finally:
                open("starts", "a").write(".")
            for step in sweeper.steps(2000):
                sweeper.log(loss=step)
                time.sleep(0 if os.path.exists("hurry") else 0.05)
    """)
    project.config({"x": 0}, grid={"x": [1, 2]}, retries=0, resources={"per_gpu": 2})
    process = under_way(project)
    [worker] = project.processes("ray::Worker")
    ports = {one.laddr.port for one in worker.net_connections() if one.status == psutil.CONN_LISTEN}
    [link] = [one for one in project.controller().net_connections() if one.raddr and one.raddr.port in ports]
    ends = ["sport", "=", str(link.laddr.port), "dport", "=", str(link.raddr.port)]
    if (
        not shutil.which("ss")
        or b"ESTAB" not in subprocess.run(["ss", "-K", *ends], capture_output=True).stdout
    ):
        pytest.skip("this system does not let us cut a connection")
    wait_for(lambda: len((project.path / "starts").read_text()) >= 4)
    (project.path / "hurry").touch()
    output = process.communicate()[0]
    assert process.returncode == 0, output
    project.assert_nothing_is_left()
