"""The controller's decisions, with real runs on the in-process pool."""

import subprocess
import sys
import time

import pytest

from tests.project import wait_for
from tests.standins import nvml
from tests.standins.pool import control

STEPPER = """
    import os, time, sweeper
    def main(cfg):
        for step in sweeper.steps(500, state={}):
            open("steps", "a").write(f"{step} ")
            time.sleep(0 if os.path.exists("hurry") else 0.2)
"""


@pytest.fixture
def with_gpus(project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml", [nvml.A100] * 2)


def test_a_stopped_run_saves_and_resumes_without_a_retry_or_a_repeated_step(project):
    project.code(STEPPER)
    project.config(retries=0)
    assert control(project, stop_when=(project.path / "steps").exists)[0] == "stopped"
    assert project.results().exit_status == 130
    (project.path / "hurry").touch()
    assert control(project)[0] == "finished"
    assert [one.reason for one in project.results().runs[0].attempts] == ["stopped", "done"]
    assert (project.path / "steps").read_text().split() == [str(step) for step in range(500)]


def test_stopping_begins_a_grace_before_the_deadline(project):
    project.code(STEPPER)
    project.config(stop_grace="60s")
    deadline = time.time() + 63
    assert control(project, deadline=deadline)[0] == "deadline"
    assert deadline - 60 <= time.time() < deadline and project.results().runs[0].state == "waiting"


def test_the_sweep_halts_when_the_first_runs_all_fail_the_same_way(project):
    project.code("import time\ndef main(cfg):\n    time.sleep(0.2)\n    raise KeyError(f'typo {cfg.x}')")
    project.config({"x": 0}, grid={"x": "range(200)"}, resources={"per_gpu": 2})
    assert "The first 5 runs all failed the same way" in control(project)[1]
    results = project.results()
    assert results.exit_status == 1
    assert sum(run.state == "failed" for run in results.runs) == 5
    assert sum(bool(run.attempts) for run in results.runs) < 20


def test_a_change_of_code_names_the_runs_that_got_it(project):
    project.code("""
        import time
        def main(cfg):
            if cfg.x == 1:
                open("job.py", "w").write("def main(cfg): return 2")
                time.sleep(1)
            return 1
    """)
    project.config(
        {"x": 0}, grid={"x": [1, 2]}, tflop="${div:1,${x}}", resources={"per_gpu": 1}, freeze=False
    )
    said = control(project)[1]
    assert "Run x=2 is recorded with another version of job.py" in said and "Run x=1" not in said
    assert [run.metrics["result"] for run in project.results().runs] == [1, 2]


def test_out_of_memory_spends_no_retry_while_sharing_and_fails_alone(project, with_gpus):
    project.code("""
        import time, sweeper
        from tests.standins.nvml import claim
        def main(cfg):
            claimed = False
            for step in sweeper.steps(20, state={}):
                if step >= 5 and not claimed:
                    claim(cfg.gib)
                    claimed = True
                time.sleep(0.1)
    """)
    project.config({"gib": 0}, grid={"gib": [25, 26, 50]}, retries=0, resources={"per_gpu": 3})
    said = control(project, gpus=1)[1]
    runs = project.by("gib")
    assert [run.state for run in runs.values()] == ["done", "done", "failed"]
    assert "crowded" in [one.reason for gib in (25, 26) for one in runs[gib].attempts]
    assert "ran out of memory alone on NVIDIA A100-SXM4-40GB" in said and "40.0 GiB" in said
    assert project.results().exit_status == 1


def test_a_broken_gpu_is_left_alone_and_fails_no_run(project, with_gpus):
    project.code("""
        import os, time
        def main(cfg):
            if os.environ["CUDA_VISIBLE_DEVICES"] == "1" or cfg.x == 5:
                open("broke", "a").write("x")
                raise RuntimeError("No CUDA GPUs are available")
            while not os.path.exists("broke") or os.path.getsize("broke") < 3:
                time.sleep(0.05)
    """)
    settings = {"tflop": "${sub:9,${x}}", "retries": 0, "resources": {"per_gpu": 1}}
    project.config({"x": 0}, grid={"x": "range(6)"}, **settings)
    said = control(project, gpus=2)[1]  # the last run stands for the other GPU breaking too
    assert "Going on without it" in said and "GPU 0 on" in said and project.results().exit_status == 2
    assert [run.state for run in project.results().runs] == ["done"] * 5 + ["waiting"]
    assert (project.path / "broke").read_text() == "x" * 6


def test_a_rented_machine_stops_when_no_run_can_start(project, with_gpus, tmp_path):
    hold = "from tests.standins.nvml import claim; import time; claim(39, 0); time.sleep(600)"
    subprocess.Popen([sys.executable, "-c", hold], env=project.env)
    wait_for((tmp_path / "nvml" / "claims").read_text)
    project.code("def main(cfg): pass")
    project.config()
    outcome, said = control(project, gpus=1, idle_limit_s=1)
    assert "No run could start for 1 s" in said and "other processes hold 39." in said
    results = project.results()
    assert (outcome, results.exit_status, results.runs[0].state) == ("stalled", 3, "waiting")


def test_a_rented_machine_stops_when_prepare_crawls(project):
    project.code(
        "import time\ndef main(cfg): pass\ndef fetch(_):\n    while True: print('1%'); time.sleep(0.1)"
    )
    project.config(prepare="job:fetch", cloud={"setup_timeout": "2s"})
    outcome, said = control(project, idle_limit_s=600)
    assert outcome == "stalled" and "job:fetch" in said and "raise sweeper.cloud.setup_timeout" in said
    project.assert_nothing_is_left()


def test_the_live_view_shows_prepare_which_is_not_cut_off_locally(project, monkeypatch):
    monkeypatch.setattr("sweeper.engine.stalls._SHOW_EVERY_S", 0)
    monkeypatch.setattr("sweeper.engine.stalls._WARN_AFTER_S", 0.5)
    project.code("""
        import os, time
        def main(cfg): pass
        def fetch(configs):
            print("starting\\n\\x1b[32m1%\\r2%", os.environ["MY_API_KEY"], end="\\x1b[0m")
            while not os.path.exists("seen"):
                time.sleep(0.2)
    """)
    project.env["MY_API_KEY"] = "hunter2222hunter"
    project.config(prepare="job:fetch", cloud={"setup_timeout": "0.1s"})
    shown = []

    def watch():
        results = project.results()
        shown.append(results.live.get("doing") or "")
        if "2%" in shown[-1] and any("2%" in note.text for note in results.history.notes):
            (project.path / "seen").touch()

    outcome, said = control(project, on_beat=watch)
    assert outcome == "finished" and "has shown no output, CPU use or I/O" in said
    last = [doing for doing in shown if doing.startswith("Preparing (job:fetch) for ")][-1]
    assert last.endswith("s: 2% <secret:MY_API_KEY>")
