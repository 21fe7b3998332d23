"""Runs under MPS, on the in-process pool, with stand-ins for NVIDIA's daemon and driver."""

import pytest

from sweeper.engine import hardware
from tests.project import wait_for
from tests.standins import mps, nvml
from tests.standins.pool import control

# Each run keeps its GPU busy. Run 0 does `cfg.then` once the other has begun, and the other works until that is over.
JOB = """
    import os, signal, sys, time, sweeper
    from tests.standins.mps import launch

    def work_until(name):
        while launch() or not os.path.exists(name):
            time.sleep(0.02)

    def main(cfg):
        first = not os.path.exists(f"began{cfg.x}")
        launch()
        open(f"began{cfg.x}", "w").close()
        if cfg.x == 0:
            work_until("began1")
            exec(cfg.then)
        elif first:
            try:
                work_until("over")
            except RuntimeError:
                exec(cfg.caught)
        return {"sees": os.environ["CUDA_VISIBLE_DEVICES"], "pipes": os.getenv("CUDA_MPS_PIPE_DIRECTORY", "")}
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    return folder, nvml.build(folder) | mps.build(folder)


@pytest.fixture
def log(project, driver):
    """Give the project the stand-ins, and return a function that reads what the daemons have seen."""
    folder, variables = driver
    project.env |= variables
    (folder / "mps.log").write_text("")
    return lambda: (folder / "mps.log").read_text().splitlines()


def sweep(project, then="pass", caught="raise", gpus=1, stop_when=lambda: False, **settings):
    """Run the two runs to their end, and return what was said and why each of their attempts ended."""
    project.code(JOB)
    resources = {"sharing": "mps", "per_gpu": 2 // gpus}
    values = {"x": 0, "then": then, "caught": caught}
    project.config(values, grid={"x": [0, 1]}, resources=resources, **{"retries": 0} | settings)

    def tell_when_over():
        if project.by("x")[0].state in ("done", "failed"):
            (project.path / "over").touch()

    said = control(project, gpus, stop_when, on_beat=tell_when_over)[1]
    project.assert_nothing_is_left()
    assert not list(project.path.parent.glob("signals/mps-*"))
    return said, [[one.reason for one in run.attempts] for run in project.results().runs]


def test_each_gpu_has_a_private_daemon_and_the_measurements_say_so(project, log):
    assert sweep(project, gpus=2) == ("", [["done"], ["done"]])
    results = project.results()
    assert {run.metrics["sees"][:12] for run in results.runs} == {"GPU-00000000", "GPU-00000001"}
    assert len({run.metrics["pipes"] for run in results.runs}) == 2
    assert {one.sharing_mode for one in results.history.measurements.values()} == {"mps"}
    assert sorted(log()) == ["quit", "quit", "started", "started", "terminated", "terminated"]  # the probes


@pytest.mark.parametrize(
    ("trouble", "why"),
    [
        slow("no-program", "is not on PATH"),
        slow("no-daemon", "its daemon ended at once: Cannot start the control daemon"),
        ("no-server", "a test client failed: CUDA error 805"),
        slow("other-pids", "its server did not list a test client"),
        slow("no-terminate", "terminate_client answered 'Invalid command'"),
    ],
)
def test_runs_take_turns_with_one_note_where_it_does_not_work(project, log, monkeypatch, trouble, why):
    project.env["STANDIN_MPS"] = trouble
    if trouble == "no-program":
        monkeypatch.setattr(hardware, "MPS_CONTROL", "no-such-program")
    said, reasons = sweep(project)
    assert reasons == [["done"], ["done"]] and said.count(f"{why}. Runs take turns on the GPU instead.") == 1
    results = project.results()
    assert {(run.metrics["sees"], run.metrics["pipes"]) for run in results.runs} == {("0", "")}
    assert {one.sharing_mode for one in results.history.measurements.values()} == {"time"}


@pytest.mark.slow
def test_a_run_that_raises_with_work_in_flight_fails_alone(project, log):
    assert sweep(project, "1 / 0")[1] == [["crashed"], ["done"]]
    assert log() == ["started", "terminated", "quit"]


@pytest.mark.parametrize(("caught", "trouble"), [slow("raise", ""), slow("pass", ""), ("pass", "no-status")])
def test_a_fault_costs_only_the_run_that_caused_it_a_retry(project, log, caught, trouble):
    project.env["STANDIN_MPS"] = trouble
    said, reasons = sweep(project, "launch(faulty=True)", caught)
    assert reasons == [["node_lost", "crashed"], ["node_lost", "done"]]
    assert "Run x=1 was ended by a fault under MPS" in said and project.by("x")[1].metrics["pipes"] == ""


def test_when_a_busy_client_is_killed_the_others_start_again(project, log):
    assert sweep(project, "os.kill(os.getpid(), signal.SIGUSR1)")[1] == [["crashed"], ["node_lost", "done"]]
    assert log()[2:] == ["a busy client died", "quit"]


@pytest.mark.parametrize(
    ("then", "terminated"),
    [
        ("pass", 2),
        slow("signal.signal(signal.SIGTERM, signal.SIG_IGN)", 2),  # so it is killed
        slow("signal.signal(signal.SIGTERM, lambda *_: (launch(), open('saved', 'w'), sys.exit(1)))", 1),
    ],
)
def test_a_client_is_terminated_before_a_signal_that_would_kill_it(project, log, then, terminated):
    then += "\nopen('ready', 'w'); work_until('never')"
    grace = "0.3s" if "SIG_IGN" in then else "30s"
    _, reasons = sweep(project, then, "pass", stop_when=(project.path / "ready").exists, stop_grace=grace)
    assert reasons == [["stopped"], ["stopped"]]
    assert log() == ["started", *["terminated"] * (1 + terminated), "quit"]
    assert (project.path / "saved").exists() == (terminated == 1)


@pytest.mark.slow
def test_a_command_waits_for_its_gpu_at_exit_and_a_dead_daemon_is_replaced(project, log):
    project.code("""
        import os, sys, time, psutil
        from tests.standins.mps import launch
        launch()
        if not os.path.exists("killed"):
            open("killed", "w").close()
            next(one for one in psutil.Process().parent().children() if "-f" in one.cmdline()).kill()
            while not launch():
                time.sleep(0.02)
    """)
    resources = {"sharing": "mps", "per_gpu": 1}
    project.config({"x": 0}, command=["python", "job.py"], grid={"x": [0, 1]}, resources=resources, retries=0)
    control(project, gpus=1)
    reasons = [[one.reason for one in run.attempts] for run in project.results().runs]
    assert reasons == [["node_lost", "done"], ["done"]]
    assert log() == ["started", "terminated", "started", "terminated", "quit"]


@pytest.mark.slow
def test_no_daemon_outlives_a_sweep_that_ends_or_is_killed(project, log):
    project.env["CUDA_VISIBLE_DEVICES"] = "1"
    project.code(JOB)
    values = {"x": 0, "then": "work_until('over')", "caught": "raise"}
    project.config(values, grid={"x": [0, 1]}, resources={"sharing": "mps", "per_gpu": 2})
    command = project.start("run", "s.yaml")
    wait_for(lambda: len(list(project.path.glob("began*"))) == 2)
    assert project.processes("mps_control.py -f")
    project.controller().kill()
    command.communicate()
    project.assert_nothing_is_left()
    (project.path / "over").touch()
    project.run()
    project.assert_nothing_is_left()
    assert log()[-3:] == ["started", "terminated", "quit"]
    assert {run.metrics["sees"][:12] for run in project.results().runs} == {"GPU-00000001"}
