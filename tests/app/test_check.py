"""`sweeper check`, through the command line."""

import shlex
import signal

import pytest

from sweeper.app import check_files, check_resume
from sweeper.store.folder import Folder
from tests.project import wait_for
from tests.standins import nvml
from tests.standins.pool import control, planned

TABLE = """
    import os, sys
    from pathlib import Path
    print("disk read: 812 MB/s")
    out = Path(os.environ["SWEEPER_RUN_DIR"])
    (out / "results.csv").write_text("epoch,train_loss,val_acc\\n1,0.9,0.5\\n2,0.4,0.75\\n")
"""
ENDLESS = """
    import signal, subprocess, sys, time, sweeper
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    sweeper.log(loss=2)
    open(".ready", "w").close()
    time.sleep(600)
"""


def check(project, *words, status=0):
    return project.json("check", "s.yaml", *words, status=status)


def lines(document):
    return [line for problem in document["problems"] for line in problem["add"]]


def script(project, source, **settings):
    project.code(source)
    project.config({"x": 0}, command=["python", "job.py"], grid={"x": [3, 7]}, **settings)


@pytest.mark.parametrize("flags", [["--cloud", "-y", "--detach"], ["--slurm"], ["--hosts", "lab1"]])
def test_it_shows_what_a_sweep_would_read_and_leaves_nothing(project, flags):
    script(project, TABLE)
    scratch = project.path.parent / "tmp"
    scratch.mkdir()
    project.env["TMPDIR"] = str(scratch)
    seen = check(project, *flags)
    assert seen["metrics"][0] == {"name": "val_acc", "source": "results.csv", "last": 0.75}
    assert (seen["ranked_by"], seen["goal"], seen["step"]) == ("val_acc", "maximize", 2)
    assert (seen["params"], seen["files"]) == ({"x": 3}, ["${sweeper:run_dir}/results.csv"])
    assert sorted(path.name for path in project.path.iterdir()) == ["job.py", "s.yaml"]
    assert not any(scratch.iterdir())


def test_the_line_that_it_gives_settles_the_ranking(project):
    script(project, "print('set_0-auc:0.9 set_1-auc:0.7')")
    seen = check(project)
    assert seen["ranked_by"] is None and seen["goal"] is None
    seen = check(project, *shlex.split(lines(seen)[1]))
    assert (seen["ranked_by"], seen["goal"], seen["guessed"]) == ("set_1-auc", "maximize", False)


def test_a_misnamed_metric_gets_the_right_name_and_goal(project):
    script(project, "print('val_loss: 0.5')", metric={"name": "valid_los", "goal": "maximize"})
    assert "sweeper.metric.name=val_loss sweeper.metric.goal=minimize" in lines(check(project))


def test_a_goal_that_run_refuses_for_is_a_problem_and_the_point_still_runs(project):
    project.code("def main(cfg): return {'wobble': cfg.x}")
    project.config({"x": 0}, search={"runs": 4}, grid={"x": [1, 2, 3]}, metric={"name": "wobble"})
    seen = check(project)
    assert seen["metrics"][0]["last"] == seen["params"]["x"]
    (problem,) = (one["text"] for one in seen["problems"] if "goal" in str(one))
    assert "would refuse" in problem and "sweeper.metric.goal=maximize" in problem


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_every_process_and_shows_what_there_is(project, number):
    script(project, ENDLESS, metric={"name": "loss"})
    process = project.start("check", "s.yaml", "--for", "10m")
    wait_for((project.path / ".ready").exists)
    process.send_signal(number)
    said = process.communicate()[0]
    assert process.returncode == 130 and not project.processes("sleep") and not project.processes("job.py")
    assert "loss, lower is better" in said and "may be too short" in said and "named loss" not in said


def test_too_short_a_time_is_said_to_be_that(project):
    script(project, "import time; time.sleep(600)")
    seen = check(project, "--for", "1s")
    assert (seen["ending"], seen["resumes"], lines(seen)[0]) == ("stopped", None, "--for 1m")
    assert not project.processes("job.py")


def test_the_time_limit_holds_for_prepare(project):
    project.code("import time\ndef fetch(configs): time.sleep(600)\ndef main(cfg): return 1")
    project.config({"x": 0}, prepare="job:fetch")
    assert "prepare took all the time" in check(project, "--for", "1s")["problems"][0]["text"]


def test_a_crash_shows_its_last_lines(project):
    script(project, "print('loading data')\nraise KeyError('labels')")
    said = project.sweeper("check", "s.yaml", status=1)
    assert "loading data" in said and "KeyError: 'labels'" in said.splitlines()[-1]


@pytest.mark.parametrize(("state", "resumes"), [(", seen=[]", True), ("", False)])
def test_steps_resume_only_with_state(project, state, resumes):
    project.code(f"import sweeper\ndef main(cfg):\n for n in sweeper.steps(3{state}): sweeper.log(loss=n)")
    project.config({"x": 0}, metric={"name": "loss"})
    seen = check(project)
    assert seen["resumes"] is resumes and bool(seen["problems"]) is not resumes


def test_state_that_cannot_be_saved_does_not_count(project):
    source = """
        import sweeper, threading, time
        state = {}
        for n in sweeper.steps(10**6, state=state):
            state["lock"] = threading.Lock()
            open(".ready", "w").close()
            time.sleep(0.01)
    """
    script(project, source)
    process = project.start("check", "s.yaml", "--for", "10m")
    wait_for((project.path / ".ready").exists)
    process.send_signal(signal.SIGINT)
    said = process.communicate()[0]
    assert "not known: it raised" in said and "cannot pickle" in said


def saving(*names):
    return f"""
    import sweeper
    for name in {names!r}:
        (sweeper.run_dir() / name).parent.mkdir(exist_ok=True)
        (sweeper.run_dir() / name).touch()
    """


@pytest.mark.parametrize(
    ("names", "given"),
    [
        (["last.pt", "best.pt", "log.txt"], "last.pt"),
        (["epoch=3-step=40.ckpt"], "epoch=3-step=40.ckpt"),
        (["checkpoint-8/model.safetensors"], "checkpoint-8"),
    ],
)
def test_the_line_for_an_unused_checkpoint_makes_it_resume(project, names, given):
    script(project, saving(*names))
    seen = check(project)
    assert seen["resumes"] is None
    line = " ".join(line for line in lines(seen) if "sweeper.resume_" in line)
    said = project.sweeper("check", "s.yaml", *shlex.split(line))
    assert f"yes: it would be given --resume ${{sweeper:run_dir}}/{given}\n" in said


@pytest.mark.parametrize("args", [["--resume"], ["--resume", "${sweeper:run_dir}/last.pt"]])
def test_resume_args_beside_only_a_log_do_not_count(project, args):
    script(project, saving("log.txt"), resume_args=args)
    seen = check(project)
    assert seen["resumes"] is False and any("sweeper.resume_if=" in line for line in lines(seen))


def test_a_glob_keeps_the_suffix():
    assert check_resume._any_number("v1/weights.12-0.53.h5") == "v*/weights.*-*.h5"


def test_files_outside_run_dir_are_named_whoever_wrote_them(project):
    project.code("import os\nopen('model.pt', 'w')\nos.system('echo 1 > shell.out')")
    project.config({"out": "model.pt"}, command=["python", "job.py"])
    seen = check(project)
    assert seen["files"] == ["model.pt", "shell.out"] and seen["resumes"] is None
    assert "overwrite" in seen["problems"][-1]["text"]
    assert "Set --out to ${sweeper:run_dir}/model.pt." in lines(seen)


@pytest.mark.parametrize(
    ("settings", "size", "note"), [({"rehearsal": ["size=1"]}, 1, "rehearsal"), ({}, 9, "Trying the CPU")]
)
def test_without_the_gpu_that_it_needs(project, settings, size, note):
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    project.code("def main(cfg): return {'loss': cfg.size}")
    project.config({"size": 9}, resources={"gpus": 1}, **settings)
    said = project.sweeper("check", "s.yaml", "--cloud")
    assert note in said and ["loss", str(size), "logged"] in map(str.split, said.splitlines())


def test_check_and_debug_keep_a_run_on_its_gpu(project, tmp_path):
    project.env |= nvml.build(tmp_path / "nvml") | {"CUDA_VISIBLE_DEVICES": "1"}
    code = "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\nprint('gpu:', os.environ['CUDA_VISIBLE_DEVICES'])"
    script(project, code, patterns=[r"gpu: (?P<gpu>\d)"])
    assert check(project)["metrics"][0]["last"] == 1
    planned(project)
    assert "gpu: 1" in project.sweeper("debug", "s", "x=3")


@pytest.mark.parametrize("limit", ["60", "0s", "soon"])
def test_a_bad_time_is_refused(project, limit):
    assert "--for: " in check(project, "--for", limit, status=2)["error"]


def test_run_suggests_it_until_the_code_has_run(project):
    project.env["PATH"] = project.env["PATH"].split(":")[0]  # so that there is no sbatch
    script(project, TABLE)
    assert "`sweeper check`" in project.run("--slurm", status=2)
    control(project)
    assert "`sweeper check`" not in project.run("--slurm", "x=9", status=2)


def test_another_sweeps_new_files_are_not_taken_for_the_checked_runs(tmp_path):
    other = Folder(tmp_path / "sweeps" / "other")
    other.create()
    (other.path / "live.txt").touch()
    (tmp_path / "model.pt").touch()
    assert list(check_files._changed_since(tmp_path, 0)) == [tmp_path / "model.pt"]
