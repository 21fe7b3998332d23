"""Unmodified scripts that call wandb themselves, started as the engine starts a `command`."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import pytest

import sweeper.trial
from sweeper import tracking
from sweeper.model import Reason
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results
from tests.folders import Writer

SITE = Path(sweeper.trial.__file__).parent / "site"


@pytest.fixture
def writer(tmp_path):
    return Writer(tmp_path / "s", [{"lr": 0.5, "net.width": 4}])


def attempt(writer, script, config=None, reason=Reason.DONE, arguments=(), **env):
    (run,), folder = writer.runs, writer.folder
    earlier = [one.name for one in Results(folder).runs[0].attempts]
    directory = writer.attempt(run, [], reason=reason)
    write_json(directory.config, config or run.config)
    root = folder.path.parent
    given = {"attempt_dir": str(directory.path), "run_dir": str(folder.run_dir(run.id)), "root": str(root)}
    rest = {"entry": None, "metric": None, "stop_file": str(root / "stop"), "device": "cpu"}
    context = AttemptContext(
        **given, **rest, earlier=earlier, started=time.time(), checkpoint_every_s=0, secrets=["PIN"]
    )
    env = os.environ | context.environment() | tracking.run_environment(folder, writer.sweep, run) | env
    (root / "train.py").write_text(textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, "train.py", *arguments],
        cwd=root,
        env=env | {"PYTHONPATH": str(SITE)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "sweeper:" in done.stderr) == (0, False), done.stderr
    return done.stdout


def curve(writer):
    results = Results(writer.folder)
    return results.curve(results.runs[0])


def test_a_script_gets_the_runs_config_and_becomes_its_one_wandb_run(server, writer):
    output = attempt(
        writer,
        """
        import argparse, json, pathlib, numpy, psutil
        from wandb import init
        import wandb

        assert wandb.login()
        defaults = {"lr": 9, "epochs": 2, "net": {"width": 1, "depth": 3}}
        run = init(project="mine", id="fixed", name="mine", mode="online", config=defaults, tags=["a"])
        assert isinstance(run, wandb.sdk.wandb_run.Run) and init() is run is wandb.run
        wandb.config.update(argparse.Namespace(lr=7, note="pin " + wandb.config.pin))
        print(json.dumps([run.id, run.group, run.name, dict(wandb.config)]))
        wandb.define_metric("val.*", step_metric="epoch")
        wandb.log({"loss": numpy.float32(1)}, commit=False)
        wandb.log({"val": {"loss": 2}})
        run.log({"loss": 3, "picture": wandb.Image(numpy.zeros((2, 2)))})
        run.log({"loss": 4}, step=10)
        run.log({"table": wandb.Table(["x"], [[1]]), "spread": numpy.arange(99.0)}, step=10)
        run.summary["best"] = run.summary["loss"]
        pathlib.Path("model.pt").write_text("early")
        wandb.save("model.pt")
        wandb.log_artifact("model.pt", "model", "model").wait()
        pathlib.Path("model.pt").write_text("late")
        assert not psutil.Process().children()
        wandb.finish()
        pathlib.Path("model.pt").unlink()
        """,
        config=writer.runs[0].config | {"pin": "<secret:PIN>"},
        PIN="hunter22",
    )
    assert not server.calls
    id, group, name, config = json.loads(output)
    assert (group, name) == ("s", "lr=0.5 width=4")
    expected = {"lr": 0.5, "epochs": 2, "net": {"width": 4, "depth": 3}}
    assert config == expected | {"pin": "hunter22", "note": "pin hunter22"}
    assert curve(writer) == {0: {"loss": 1, "val.loss": 2}, 1: {"loss": 3}, 10: {"loss": 4, "best": 4}}
    assert not [
        path for path in writer.folder.path.rglob("*") if path.is_file() and b"hunter22" in path.read_bytes()
    ]

    tracking.sync(writer.finish(), print)
    assert len(server.runs) == 2  # with the summary run
    run = server.runs[id]
    assert run.config.items() >= (expected | {"note": "pin <secret:PIN>"}).items()
    assert (run.steps, run.about["tags"]) == ([0, 1, 10], ["a"])
    assert run.files[run.history[1]["picture"]["path"]].startswith(b"\x89PNG")
    assert json.loads(run.files[run.history[2]["table"]["path"]])["data"] == [[1]]
    assert "artifact_path" not in run.history[2]["table"]
    assert run.history[2]["spread"]["_type"] == "histogram"
    assert run.files["model.pt"] == b"late"
    assert server.versions("model")[0].files["model.pt"] == b"early"


def test_a_script_that_resumes_by_itself_keeps_its_curve(writer):
    script = """
        import os, wandb
        run = wandb.init(resume="allow")
        for step in eval(os.environ["STEPS"]):
            run.log({"try": int(os.environ["TRY"]), "trainer/global_step": step})
            run.log({"between": 1})
        """
    attempt(writer, script, reason=Reason.NODE_LOST, STEPS="[9, 19, 29]", TRY="1")
    attempt(writer, script, reason=Reason.NODE_LOST, STEPS="[29, 39]", TRY="2")
    assert {step: row["try"] for step, row in curve(writer).items()} == {9: 1, 19: 1, 29: 2, 39: 2}
    attempt(writer, script, STEPS="[9]", TRY="3")
    assert {step: row["try"] for step, row in curve(writer).items()} == {9: 3}


def test_a_logged_iter_is_the_step_and_a_defined_summary_is_kept(server, writer):
    script = """
        import os, wandb
        run = wandb.init()
        run.define_metric("val/*", summary="max")
        for step, acc in eval(os.environ["ROWS"]).items():
            run.log({"iter": step, "val/acc": acc})
        """
    attempt(writer, script, reason=Reason.NODE_LOST, ROWS="{0: 0.5, 250: 0.9, 500: 1.0}")
    attempt(writer, script, ROWS="{500: 0.7, 750: 0.6}")
    assert {step: row["val/acc"] for step, row in curve(writer).items()} == {
        0: 0.5,
        250: 0.9,
        500: 0.7,
        750: 0.6,
    }
    tracking.sync(writer.finish(), print)
    assert [run.summary["val/acc.max"] for run in server.runs.values() if "val/acc.max" in run.summary] == [
        0.9
    ]


def test_unnumbered_steps_carry_on_only_with_something_to_resume_from(writer):
    script = """
        import os, pathlib, wandb
        run = wandb.init(resume=True)
        wandb.log({"resumed": run.resumed})
        if os.environ["SAVE"]:
            pathlib.Path(run.dir, "state").write_text("")
        """
    for save in ("", "yes", ""):
        attempt(writer, script, reason=Reason.NODE_LOST, SAVE=save)
    assert curve(writer) == {0: {"resumed": False}, 1: {"resumed": True}}


def test_folds_steps_and_spawned_workers_with_wandb_disabled(writer):
    writer.sweep = replace(
        writer.sweep, settings=writer.sweep.settings.model_validate({"wandb": {"mode": "disabled"}})
    )
    attempt(
        writer,
        """
        import multiprocessing, sweeper, wandb

        def work(run):
            run.log({"worker": run.config.lr}, step=9)

        if __name__ == "__main__":
            with wandb.init(mode="disabled"):
                for epoch in sweeper.steps(2):
                    wandb.log({"a": epoch})
                    wandb.log({"b": epoch})
            assert wandb.run is None
            with wandb.init() as run:
                run.log({"fold": 2}, step=0)
                worker = multiprocessing.get_context("spawn").Process(target=work, args=[run])
                worker.start()
                worker.join()
        """,
    )
    assert curve(writer) == {0: {"a": 0, "b": 0}, 1: {"a": 1, "b": 1}, 2: {"fold": 2}, 9: {"worker": 0.5}}


def test_startup_is_light_chains_and_needs_no_sweeper_installed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    script = (
        "import site, sys; site.execsitecustomize(); import sitecustomize; assert sitecustomize.MINE\n"
        "assert not {'sweeper', 'wandb', 'json'} & set(sys.modules)\n"
        "import importlib.util, sweeper; assert not importlib.util.find_spec('wandb')"
    )
    env = os.environ | {"PYTHONPATH": f"{SITE}{os.pathsep}{tmp_path}", "SWEEPER_BRIEF": "{}"}
    done = subprocess.run([sys.executable, "-SPc", script], cwd=tmp_path, env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
