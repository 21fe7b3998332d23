"""What becomes of the files of an attempt that died, and of one that was only taken for dead."""

import os
import subprocess
import sys

import pytest

import sweeper
from sweeper.app.show import describe
from sweeper.store import leftovers
from sweeper.store.folder import Folder
from tests.project import CHECKOUT
from tests.standins.pool import control

# It saves after each epoch, and its first attempt is killed while it writes the files named in TORN.
SAVES = """
    import glob, json, os, pathlib, sys
    out, torn = pathlib.Path(os.environ["SWEEPER_RUN_DIR"]), os.environ["TORN"].split()
    first_try = not os.path.exists("tried")
    os.makedirs("tried", exist_ok=True)
    assert first_try or "BROKEN" not in os.environ
    saved = sys.argv[2:] or sorted(glob.glob(f"{out}/*.json")) * ("FINDS" in os.environ)
    first = json.load(open(saved[-1])) + 1 if saved else 0
    for epoch in range(first, 5):
        print(f"epoch: {epoch} loss: 1 began: {first}")
        name = "last.json" if "last.json" in torn else f"epoch_{epoch}.json"
        (out / name).write_text(str(epoch))
        os.utime(out / name, (epoch, epoch))
        if first_try and epoch == 2:
            for name in torn:
                os.truncate(out / name, 0)
                os.utime(out / name, (9, 9))
            os._exit(1)
"""


def saves(project, torn, **env):
    project.code(SAVES)
    project.env |= {"TORN": torn, **env}
    asked = {"resume_args": ["--resume", "${sweeper:run_dir}/*.json"], "resume_if": "*.json"}
    project.config(command=["python", "job.py"], args="none", retries=1, **{} if "FINDS" in env else asked)
    said = control(project)[1]
    (run,) = project.results().runs
    return run, said, sorted(path.name for path in project.folder.run(run.id).glob("*/unusable/files/*"))


@pytest.mark.parametrize("env", [{}, {"FINDS": "1"}], ids=["resume_args", "by itself"])
@pytest.mark.parametrize(
    ("torn", "began", "aside"),
    [
        ("epoch_2.json", 2, ["epoch_2.json"]),
        ("epoch_1.json epoch_2.json", 0, ["epoch_0.json", "epoch_1.json", "epoch_2.json"]),
        ("last.json", 0, ["last.json"]),
    ],
)
def test_a_resume_falls_back_on_the_checkpoint_before_and_then_starts_afresh(
    project, env, torn, began, aside
):
    run, said, kept = saves(project, torn, **env)
    assert (run.state, run.metrics["began"], kept) == ("done", began, aside), said
    assert list(project.results().curve(run)) == [0, 1, 2, 3, 4]


def test_checkpoints_come_back_if_a_fresh_start_fails_too(project):
    run, _, kept = saves(project, "", BROKEN="1")
    assert (run.state, kept, len(run.attempts)) == ("failed", [], 4)
    assert sorted(os.listdir(project.folder.run_dir(run.id))) == [f"epoch_{n}.json" for n in range(3)]


@pytest.mark.parametrize(("refused", "began"), [("n == 3", 2), ("True", 0)])
def test_a_checkpoint_of_steps_that_cannot_be_restored_is_passed_over(project, refused, began):
    project.code(f"""
        import os, time, sweeper
        class Model:
            n = began = 0
            def state_dict(self):
                return {{"n": self.n}}
            def load_state_dict(self, state):
                self.n = self.began = n = state["n"]
                assert not ({refused})
        def main(cfg):
            model = Model()
            for step in sweeper.steps(5, model=model):
                if step == 3 and not os.path.exists("tried"):
                    os.mkdir("tried")
                    raise RuntimeError
                model.n += 1
                sweeper.log(n=model.n)
            return {{"began": model.began}}
    """)
    project.config(checkpoint_every="0s", retries=1)
    said = control(project)[1]
    (run,) = project.results().runs
    assert (run.state, run.metrics) == ("done", {"n": 5, "began": began}), said


NUMBERED = """
    import os
    root = os.environ["SWEEPER_RUN_DIR"]
    tries = len(os.listdir(root)) + 1
    os.mkdir(f"{root}/exp_{tries}")
    for epoch in range(3):
        open(f"{root}/exp_{tries}/best.bin", "w").write(str(epoch))
        print(f"epoch: {epoch} loss: 1" if os.environ["LOGS"] else "")
        assert tries > 1
    print("loss: 1")
"""


@pytest.mark.parametrize("logs", ["1", ""])
def test_a_dead_attempts_files_never_pass_for_the_results(project, logs):
    project.code(NUMBERED)
    project.env["LOGS"] = logs
    project.config(command=["python", "job.py"], metric={"name": "loss"})
    control(project)
    (best,), results = sweeper.load(project.folder.path).best(), project.results()
    if logs:
        assert os.listdir(best.dir) == ["exp_2"]
        assert [path.read_text() for path in best.dir.parent.glob("2-*/left-files/exp_1/best.bin")] == ["0"]
    else:  # it may as well have skipped work that it found done, so the files stay
        with pytest.warns(UserWarning, match="an attempt that did not finish.*exp_1/best.bin"):
            assert len(os.listdir(best.dir)) == 2
        assert "exp_1/best.bin" in describe(results, results.runs[0])["files_note"]


WAKES = """
import sys
from sweeper.store import fence
folder, attempt, model = sys.argv[1:]
fence.guard_attempt(folder, attempt) if attempt else fence.guard_sweep(folder)
held = open(model, "w")
input("paused\\n")
held.write("old"), held.close()
open(model, "w")
"""


def paused(folder, attempt, model):
    command = [sys.executable, "-c", WAKES, folder.path, attempt, model]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(command, cwd=CHECKOUT, text=True, **pipes)
    assert process.stdout.readline() == "paused\n"
    return process


def test_a_superseded_attempt_can_change_nothing_not_even_a_file_that_it_has_open(tmp_path):
    folder = Folder(tmp_path)
    attempt, run_dir = folder.attempt("r", "1-a"), folder.run_dir("r")
    for path in (attempt.path, run_dir):
        path.mkdir(parents=True)
    attempt.config.touch()
    old = paused(folder, attempt.path, run_dir / "model.pt")
    leftovers.supersede(attempt, run_dir)
    (run_dir / "model.pt").write_text("new")
    assert "another worker has taken over" in old.communicate("\n")[1]
    assert (run_dir / "model.pt").read_text() == "new"


def test_a_worker_leaves_a_new_folder_of_the_same_name_alone(tmp_path):
    (folder := Folder(tmp_path / "s")).create()
    old = paused(folder, "", folder.path / "file")
    folder.path.rename(tmp_path / "deleted")
    folder.create()
    assert "the sweep was deleted" in old.communicate("\n")[1] and not (folder.path / "file").exists()


def test_a_bug_after_training_is_not_blamed_on_the_checkpoint(project):
    project.code(SAVES.replace("if first_try and epoch == 2", "if False") + "    raise KeyError('test set')")
    project.env |= {"TORN": "", "FINDS": "1"}
    project.config(command=["python", "job.py"], args="none")
    control(project)
    (run,) = project.results().runs
    assert [attempt.step for attempt in run.attempts] == [4, None, None]


def test_a_program_may_delete_its_working_directory(project):
    project.code("""
        import os, pathlib, tempfile
        def main(cfg):
            for _ in range(2):
                with tempfile.TemporaryDirectory() as folder:
                    pathlib.Path(folder, "file").touch()
                    _ or os.chdir(folder)
    """)
    project.config(retries=0)
    assert control(project)[1].strip() == ""
