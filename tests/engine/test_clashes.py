"""Runs that write the same file outside their own folders never report each other's numbers."""

from itertools import pairwise

import pytest

from sweeper.engine.ledger import Ledger
from sweeper.model import Outcome
from sweeper.store import grids
from tests.standins.pool import control

# `meet` waits until so many attempts have got to a place. Appends and hidden files are no clash.
HELPERS = """
import os, time, sweeper
from pathlib import Path
def meet(place, count):
    with open(f".{place}", "a") as file:
        file.write(".")
    while os.path.getsize(f".{place}") < count:
        time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def one_gpu(project, tmp_path):
    (tmp_path / "claims").touch()
    project.env["STANDIN_NVML"] = str(tmp_path)
    project.code(HELPERS, "helpers.py")


def sweep(project, xs=(1, 2, 3, 4), per_gpu=2, outcome=Outcome.FINISHED, stop_when=lambda: False):
    project.config({"x": 0}, grid={"x": list(xs)}, retries=0, resources={"cpus": 0.1, "per_gpu": per_gpu})
    ended, said = control(project, gpus=1, stop_when=stop_when)
    assert ended is outcome, said
    return said


def results(project):
    return {x: run.metrics["result"] for x, run in project.by("x").items()}


def attempts(project):
    return sorted(
        (one for run in project.results().runs for one in run.attempts), key=lambda one: one.started
    )


def copies(project, name):
    paths = {x: project.folder.run_dir(run.id) / "written" / name for x, run in project.by("x").items()}
    return {x: path.read_text() for x, path in paths.items() if path.exists()}


@pytest.mark.parametrize(
    ("save", "load"),
    [
        ("Path('best').write_text(str(total))", "int(Path('best').read_text())"),
        (
            "Path(f'.{cfg.x}').write_text(str(total)); os.replace(f'.{cfg.x}', 'best')",
            "int(open('best').read())",
        ),
        ("import torch; torch.save(total, 'best')", "torch.load('best')"),
    ],
    ids=["in place", "renamed", "torch"],
)
def test_runs_that_read_back_a_shared_file_are_redone_afresh_one_at_a_time(project, save, load):
    project.code(f"""
        from helpers import *
        def main(cfg):
            assert not os.listdir(sweeper.run_dir())
            (sweeper.run_dir() / "own").touch()
            state = {{"total": 0}}
            for step in sweeper.steps(2, state=state):
                total = state["total"] = state["total"] + cfg.x
                {save}
            meet("saved", 2)
            return {load}
    """)
    said = sweep(project, xs=(1, 2, 3))
    assert results(project) == {1: 2, 2: 4, 3: 6}
    assert [one.state for one in attempts(project)] == ["waiting"] * 2 + ["done"] * 3
    assert all(
        first.ended <= then.started
        for first, then in pairwise(attempts(project)[1:])
        if first.state == "done"
    )
    assert "Runs go one at a time" in said and "starts afresh" in said
    assert "torch" in save or copies(project, "best") == {1: "2", 2: "4", 3: "6"}


def test_runs_in_turn_keep_their_results_and_their_files(project):
    project.code("""
        from helpers import *
        def main(cfg):
            for name in ("model", f"only-{cfg.x}", "id_rsa", "args.json"):
                Path(name).write_text(str(cfg.x))
            return int(Path("model").read_text())
    """)
    sweep(project, xs=(1, 2, 3), per_gpu=1)
    assert len(attempts(project)) == 3 and copies(project, "model") == {1: "1", 2: "2", 3: "3"}
    assert not any(copies(project, name) for name in ("only-3", "id_rsa", "args.json"))


@pytest.mark.parametrize(
    "use",
    [
        "cfg.x == 1 and Path('cache').write_text('7'); meet('filled', 2); Path('cache').read_text()",
        "open('log', 'a').write('line'); open('log').read()",
        "Path('last').write_text(str(cfg.x))",
    ],
    ids=["a cache", "a log", "never read"],
)
def test_harmless_sharing_slows_nothing(project, use):
    project.code(f"""
        from helpers import *
        def main(cfg):
            {use}
            meet(f"pair{{(cfg.x - 1) // 2}}", 2)
            return cfg.x
    """)
    assert "one at a time" not in sweep(project) and len(attempts(project)) == 4
    assert all(text == str(x) for x, text in copies(project, "last").items())


def test_runs_that_raced_to_fill_a_cache_go_side_by_side_again(project):
    project.code("""
        from helpers import *
        def main(cfg):
            if not os.path.exists("cache"):
                meet("missed", 2)
                Path("cache").write_text("7")
                meet("filled", 2)
            value = int(Path("cache").read_text())
            meet("read", 2 if "/1-" in os.environ["SWEEPER_ATTEMPT_DIR"] else 4)
            return value * cfg.x
    """)
    sweep(project, xs=(1, 2))
    assert results(project) == {1: 7, 2: 14}


def test_a_run_that_is_bound_to_be_spoilt_does_not_train_to_its_end(project):
    project.code("""
        from helpers import *
        def main(cfg):
            Path("best").write_text(str(cfg.x))
            meet("saved", 2)
            while cfg.x == 2 and "/1-" in os.environ["SWEEPER_ATTEMPT_DIR"]:
                sweeper.log(loss=1)
                time.sleep(0.05)
            return int(Path("best").read_text())
    """)
    sweep(project, xs=(1, 2))
    assert results(project) == {1: 1, 2: 2}


def test_a_resumed_run_does_not_take_the_file_that_another_wrote_meanwhile(project):
    project.code("""
        from helpers import *
        def main(cfg):
            for step in sweeper.steps(10_000, state={}):
                if step == 0:
                    Path("best").write_text(str(cfg.x))
                if os.path.exists(".go"):
                    break
                Path(".waits").touch()
                time.sleep(0.05)
            return int(Path("best").read_text())
    """)
    sweep(project, xs=[1], outcome=Outcome.STOPPED, stop_when=(project.path / ".waits").exists)
    (project.path / ".go").touch()
    sweep(project, xs=[2])
    sweep(project, xs=[1, 2])
    assert results(project) == {1: 1, 2: 2}
    assert [one.reason for one in project.by("x")[1].attempts] == ["stopped", "paused", "done"]


def test_a_spoilt_attempt_does_not_count_when_its_controller_was_killed(project):
    project.code("""
        from helpers import *
        def main(cfg):
            Path("best").write_text(str(cfg.x))
            meet("saved", 2)
            value = int(Path("best").read_text())
            meet("read", 2)
            return value
    """)
    sweep(project, xs=(1, 2))
    (journal,) = project.folder.journals.glob("*.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[: next(n for n, line in enumerate(lines) if '"reason"' in line)]))
    for attempt in project.folder.path.glob("runs/*/2-*"):
        attempt.rename(project.path / attempt.parent.name)
    Ledger(project.folder, "s", 0, grids.load(project.folder)).recover()
    assert [one.state for one in attempts(project)] == ["waiting"] * 2
