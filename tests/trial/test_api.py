"""steps, log and run_dir, in real processes started as the engine starts them."""

import json
import math
import os
import random
import subprocess
import sys
import textwrap
import time

import pytest

from sweeper.store import checkpoints
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import Folder
from sweeper.store.series import curves

DIE = """
def die():
    import threading
    for thread in threading.enumerate()[1:]:  # the last checkpoint is being written behind us
        thread.join()
    os._exit(9)
"""


class OneRun:
    def __init__(self, path):
        self.path, self.folder, self.names = path, Folder(path / "sweep"), []

    def code(self, source):
        (self.path / "job.py").write_text("import os, sweeper\n" + textwrap.dedent(source) + DIE)

    def attempt(self, every=0.0, metric=None, env=None, **config):
        self.dir = self.folder.attempt("r", f"{len(self.names) + 1}-abcdef")
        self.dir.path.mkdir(parents=True)
        self.dir.config.write_text(json.dumps(config))
        stop_file = self.path / f"stop{len(self.names)}"
        self.context = AttemptContext(
            *(
                str(self.dir.path),
                str(self.folder.run_dir("r")),
                str(self.path),
                "job:main",
                list(self.names),
            ),
            *(time.time(), every, str(stop_file), metric, list(env or ()), "cpu"),
        )
        self.names.append(self.dir.path.name)
        variables = os.environ | self.context.environment() | {"STOP": str(stop_file)} | (env or {})
        self.process = subprocess.run(
            [sys.executable, "-B", "-m", "sweeper.trial.child"], env=variables, capture_output=True, text=True
        )
        return curves.progress(self.dir)

    def curve(self, name=None):
        curve = curves.table(self.folder, "r", self.names).rows()
        return curve if name is None else [row[name] for row in curve.values()]

    def saved(self):
        return [checkpoint.step for checkpoint in checkpoints.committed(self.context.lineage)]


@pytest.fixture
def run(tmp_path):
    return OneRun(tmp_path)


COUNTER = """
    import random
    def main(cfg):
        random.seed(1)
        state = {"sum": 0.0}
        sweeper.log(sum=-1, before=True)
        for step in sweeper.steps(cfg.n, state=state):
            state["sum"] += random.random()
            sweeper.log(sum=state["sum"])
            if step == cfg.get("die"):
                die()
            if step == cfg.get("stop"):
                open(os.environ["STOP"], "w").close()
        if cfg.get("die") == "after":
            os._exit(9)
        return {"last": step}
"""


def unbroken(n):
    generator, total = random.Random(1), 0.0
    return [total := total + generator.random() for _ in range(n)]


def test_a_killed_run_resumes_with_its_state_and_generators_and_each_step_counts_once(run):
    run.code(COUNTER)
    run.attempt(n=8, die=3)
    assert run.attempt(n=8, die=6).first_step == 3
    assert run.saved() == [6, 5]
    progress = run.attempt(n=8)
    assert (progress.first_step, progress.returned, progress.latest["before"]) == (6, True, True)
    assert run.curve("sum") == unbroken(8)


def test_a_stop_request_saves_at_the_end_of_the_step(run):
    run.code(COUNTER)
    progress = run.attempt(every=1e9, n=8, stop=4)
    assert (progress.stopped, progress.returned, run.saved()) == (True, False, [5])
    assert run.process.stderr == ""


def test_a_run_that_swallows_the_stop_is_not_done(run):
    run.code("""
        def main(cfg):
            try:
                for step in sweeper.steps(5, state={}):
                    open(os.environ["STOP"], "w").close()
            except BaseException:
                return {"error": 0.9}
    """)
    progress = run.attempt()
    assert (progress.stopped, progress.returned, run.saved()) == (True, False, [1])


def test_containers_that_gain_and_lose_objects_come_back_as_they_were(run):
    run.code("""
        import random
        def main(cfg):
            first = random.Random(0)
            empty, grown, named = [], [first], {"first": first, "gone": 1}
            for step in sweeper.steps(3, empty=empty, grown=grown, named=named):
                if step == 0:
                    empty.append(random.Random(1)); grown.append(random.Random(2))
                    named["late"] = random.Random(3); del named["gone"]
                if step == 2 and cfg.die:
                    die()
                assert grown[0] is named["first"] is first and list(named) == ["first", "late"]
                sweeper.log(drawn=[one.random() for one in (first, *empty, *grown[1:], named["late"])])
    """)
    run.attempt(die=True)
    assert run.attempt(die=False).first_step == 2
    generators = [random.Random(seed) for seed in range(4)]
    assert run.curve("drawn") == [[one.random() for one in generators] for _ in range(3)]


def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_damaged(run):
    run.code(COUNTER)
    run.attempt(n=8, die=5)
    newest = run.dir.checkpoint(5)
    newest.unlink()
    newest.symlink_to(run.path)  # reading it fails, even for root
    assert run.attempt(n=8).raised["kind"] == "IsADirectoryError"
    assert newest.exists()


def test_the_last_checkpoint_counts_only_once_main_has_returned(run):
    run.code(COUNTER)
    run.attempt(n=4, die="after")
    assert run.saved() == [3, 2]
    assert run.attempt(n=4).latest["last"] == 3
    assert run.saved()[0] == 4
    assert run.attempt(n=7).first_step == 4  # as when `extend` is raised
    assert run.curve("sum") == unbroken(7)


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:9] + b"?" + data[10:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, damage):
    run.code(COUNTER)
    run.attempt(n=8, die=5)
    newest = run.dir.checkpoint(5)
    newest.write_bytes(damage(newest.read_bytes()))
    assert run.attempt(n=8).first_step == 4
    assert "damaged" in run.process.stderr
    assert run.curve("sum") == unbroken(8)


def test_a_run_without_state_restarts_and_its_old_rows_do_not_count(run):
    run.code("""
        def main(cfg):
            for step in sweeper.steps(cfg.n):
                sweeper.log(tag=cfg.tag)
            assert cfg.tag == "new"
    """)
    run.attempt(n=5, tag="old")
    assert run.attempt(n=2, tag="new").first_step == 0
    assert run.curve("tag") == ["new", "new"]


def test_logs_merge_within_a_step_and_advance_outside_steps(run):
    run.code("""
        def main(cfg):
            for step in sweeper.steps(2):
                sweeper.log(a=step)
                sweeper.log({"val/b": 1, "deep": {"c": 2}}, step=7)
            sweeper.log(after=1)
            for step in sweeper.steps(1):
                sweeper.log(second=step)
            sweeper.log(after=2)
            return 0.5
    """)
    assert run.attempt(metric="score").latest["score"] == 0.5
    extra = {"val/b": 1, "deep.c": 2, "step": 7}
    assert run.curve() == {
        0: {"a": 0, **extra},
        1: {"a": 1, **extra},
        2: {"after": 1, "second": 0},
        3: {"after": 2},
    }


def test_a_logged_epoch_is_the_step_and_joins_the_attempts_of_a_run_that_resumes_by_itself(run):
    run.code("""
        def main(cfg):
            import os
            for epoch in eval(os.environ["EPOCHS"]):
                sweeper.log(epoch=epoch, loss=10 * epoch)
                sweeper.log(acc=epoch)
    """)
    run.attempt(env={"EPOCHS": "range(1, 4)"})
    run.attempt(env={"EPOCHS": "range(3, 5)"})
    assert run.curve() == {epoch: {"epoch": epoch, "loss": 10 * epoch, "acc": epoch} for epoch in range(1, 5)}


def test_a_returned_number_never_replaces_a_logged_metric(run):
    run.code("def main(cfg):\n    sweeper.log(error=0.1)\n    return 90")
    assert run.attempt(metric="error").latest == {"error": 0.1, "result": 90}


def test_torch_and_numpy_state_and_values(run):
    run.code("""
        import numpy as np, torch
        def main(cfg):
            torch.manual_seed(0); np.random.seed(0)
            model = torch.nn.Linear(2, 1)
            loose = torch.zeros(1, requires_grad=True)
            mine, theirs, history = np.random.default_rng(1), torch.Generator().manual_seed(2), []
            nets = {"a": model, "loose": loose, "n": 0}
            state = dict(nets=nets, mine=mine, theirs=theirs, history=history, none=None)
            for step in sweeper.steps(4, **state):
                with torch.no_grad():
                    model.bias += torch.rand(1) + torch.rand(1, generator=theirs) + np.random.rand() + mine.random()
                    loose += 1
                history.append(step); state["nets"]["n"] += 1
                sweeper.log(bias=model.bias, loose=loose, seen=np.array(history * 2), n=np.int64(state["nets"]["n"]),
                            nan=torch.tensor(float("nan"), dtype=torch.bfloat16), yes=np.bool_(True))
                if step == cfg.die:
                    die()
    """)
    run.attempt(die=None)
    whole = run.curve()
    assert math.isnan(whole[3].pop("nan"))
    assert whole[3] | {"bias": 0} == {"bias": 0, "loose": 4.0, "seen": [0, 1, 2, 3] * 2, "n": 4, "yes": True}
    run.folder, run.names = Folder(run.path / "other"), []
    run.attempt(die=2)
    assert run.attempt(die=None).first_step == 2
    resumed = run.curve()[3]
    del resumed["nan"]
    assert resumed == whole[3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweeper.steps(3, best=0.5)", "cannot restore best, a float"),
        ("sweeper.steps(2.5)", "whole number"),
        ("[list(sweeper.steps(1)) for _ in sweeper.steps(1)]", "cannot be nested"),
        ("sweeper.log(model=object())", "Cannot log model"),
        ("sweeper.log(weights=[[0] * 200] * 200)", "has 40,000 elements"),
        ("raise SystemExit(0)", "called exit(0)"),
    ],
)
def test_misuse_is_named(run, line, message):
    run.code(f"def main(cfg):\n    {line}")
    progress = run.attempt()
    assert not progress.returned
    assert message in progress.raised["text"]
    assert 'job.py", line 3' in run.process.stderr.splitlines()[1]


def test_placeholders_are_filled_text_stays_text_and_secrets_do_not_come_back(run):
    run.code("""
        def main(cfg):
            assert (cfg.url, cfg.text) == ("a://hunter2222", "${not.a.key} \\\\${x}")
            assert cfg.out == f"{sweeper.run_dir()}/x" == os.environ["SWEEPER_RUN_DIR"] + "/x"
            sweeper.log(url=cfg.url)
    """)
    config = {"url": "a://<secret:DB>", "text": "${not.a.key} \\${x}", "out": "<sweeper:run_dir>/x"}
    assert run.attempt(env={"DB": "hunter2222"}, **config).latest == {"url": "a://<secret:DB>"}


def test_the_api_works_in_a_plain_script_and_imports_nothing_heavy(tmp_path):
    script = """
        import sys, sweeper
        assert list(sweeper.steps(3, state={})) == [0, 1, 2]
        sweeper.log(a=1)
        assert sweeper.run_dir().is_dir()
        heavy = {"torch", "numpy", "ray", "pydantic", "omegaconf", "wandb", "pandas", "rich"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, check=True)
