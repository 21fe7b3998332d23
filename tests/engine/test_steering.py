"""A live controller follows the user's requests and a changed grid. Its runs are real, on the in-process pool."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from sweeper.app.plan import make_plan
from sweeper.app.regrid import APPLIED, regrid
from sweeper.app.request import Request
from sweeper.app.show import describe
from sweeper.cli import steer
from sweeper.cli.live import view
from sweeper.engine import silence
from sweeper.engine.messages import Status
from sweeper.errors import SweeperError
from sweeper.model import Usage
from sweeper.settings import Settings
from sweeper.settings.base import Section
from sweeper.store import steering
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results
from tests.folders import Writer
from tests.standins.pool import control, planned

# A run ends once there is a file of its name, or `go`.
WAITER = """
    import os, time, sweeper
    def main(cfg):
        found = os.listdir(sweeper.run_dir())
        (sweeper.run_dir() / "model").write_text("1")
        sweeper.log(loss=cfg.x)
        while not os.path.exists(f"go{cfg.x}") and not os.path.exists("go"):
            time.sleep(0.05)
        return {"found": len(found), "version": 1}
    def fetch(configs):
        open("fetched", "a").write(f"{[one.x for one in configs]}")
"""


@pytest.fixture(autouse=True)
def in_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


@contextmanager
def live(project, logged=1, **hooks):
    """Run the sweep in the background, from when this many runs have logged, and let it finish afterwards."""
    with ThreadPoolExecutor() as threads:
        ending = threads.submit(control, project, **hooks)
        try:
            project.wait_until(lambda results: sum(bool(run.metrics) for run in results.runs) >= logged)
            yield
        finally:
            (project.path / "go").touch()
        assert ending.result()[0] == "finished"


def waiter(project, xs, at_once=1, **settings):
    project.code(WAITER)
    in_order = {"tflop": "${sub:9,${x}}", "resources": {"per_gpu": at_once}}
    project.config({"x": 0, "epochs": 1}, grid={"x": xs}, **in_order | settings)


def states(project, all=False):
    return {run.run.params["x"]: run.state for run in project.results(all).runs}


def changed(*overrides):
    said = []
    regrid(make_plan(Request("s.yaml", list(overrides))), SimpleNamespace(say=said.append, warn=said.append))
    return "\n".join(said)


def test_stopping_runs_frees_their_places_and_lasts(project, capsys):
    waiter(project, [1, 2, 3])
    with live(project):
        steer.stop_runs("s", ["x=1,2"])
        assert [states(project)[x] for x in (1, 2)] == ["pruned", "pruned"]
        project.wait_until(lambda results: results.runs[2].state == "running")
    assert "Pruned 2 runs" in capsys.readouterr().out
    assert [len(run.attempts) for run in project.results().runs] == [1, 0, 1]
    assert project.results().remaining(retry_failed=True).is_over and project.results().exit_status == 0

    steer.redo("s", ["pruned"], old_code=False)
    assert states(project) == {1: "waiting", 2: "waiting", 3: "done"}


@pytest.mark.parametrize(("nan", "state"), [("prune", "pruned"), ("keep", "done")])
def test_a_run_that_diverges_is_pruned_if_asked(project, nan, state):
    project.code(f"""
        import time, sweeper
        def main(cfg):
            sweeper.log(loss=float(cfg.x), other=float("nan"))
            time.sleep(60 if cfg.x != "1" and {nan == "prune"} else 0.5)
    """)
    project.config({"x": ""}, grid={"x": ["1", "nan", "inf"]}, metric={"name": "loss", "nan": nan})
    said = control(project)[1]
    assert states(project) == {"1": "done", "nan": state, "inf": state}
    assert ("Ending run x=nan: loss is NaN at step 0" in said) is (nan == "prune")
    assert math.isnan(project.by("x")["nan"].metrics["loss"])


@pytest.mark.parametrize("first", [None, "json://127.0.0.1:9/first"])
def test_an_attach_warns_of_notify_only_if_it_has_changed(project, first):
    waiter(project, [1], notify=first)
    other = "sweeper.notify=json://127.0.0.1:9/other"
    with live(project):
        assert changed() == changed("sweeper.notify=null") == ""
        assert "keeps the sweeper.notify" in changed(other, "x=1,2")
        assert "keeps the sweeper.notify" in changed(other, "x=1,2")
        assert changed("x=1,2") == ""


def test_a_changed_grid_adds_and_drops_waiting_runs_and_leaves_the_running_one(project):
    waiter(project, [1, 2, 3], prepare="job:fetch", metric={"name": "loss", "target": -1})
    with live(project):
        assert changed() == ""
        said = changed("x=3,4,5", "sweeper.stop_grace=7s")
        assert "2 runs added, 1 waiting run dropped. Left to finish, outside the grid: 1 running run" in said
        assert "keeps the sweeper.stop_grace" in said and project.results().settings["stop_grace"] == "30.0s"
        with pytest.raises(SweeperError, match=r"need a new start: sweeper\.identity"):
            changed("x=6", "sweeper.identity.version=2")
        project.code(WAITER.replace('"version": 1', '"version": 2'))
        assert "without your changes to job.py" in changed("x=3,4,5,6")
    assert states(project, all=True) == dict.fromkeys([3, 4, 5, 6, 1], "done")
    assert {len(run.attempts) for run in project.results(all=True).runs} == {1}
    assert len(project.results().history.attempts) == 5
    assert project.by("x")[6].metrics["version"] == 1
    assert (project.path / "fetched").read_text() == "[1, 2, 3][4, 5][6]"


def setting_keys(section=Settings, prefix=()):
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from setting_keys(type(field.default), (*prefix, name))
        else:
            yield (*prefix, name)


def with_other(section, path):
    value = getattr(section, path[0])
    other = with_other(value, path[1:]) if path[1:] else OTHER.get(path[0], 7)
    return section.model_copy(update={path[0]: other})


OTHER = {"command": ["other"], "resume_args": ["--again"], "ignore": ["y"]}


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("path", list(setting_keys()), ids=".".join)
def test_no_changed_setting_is_passed_over(tmp_path, monkeypatch, path):
    writer, said, sent = Writer(tmp_path / "s", [{"x": 1}]), [], []
    monkeypatch.setattr("sweeper.app.regrid._hand_over", lambda plan, *_: sent.append(plan))
    mark = "3f" if path[0] == "notify" else ""
    sweep = replace(writer.sweep, settings=with_other(writer.sweep.settings, path), notify_mark=mark)
    try:
        regrid(
            SimpleNamespace(sweep=sweep, folder=writer.folder, states={}), SimpleNamespace(warn=said.append)
        )
    except SweeperError as error:
        said.append(str(error))
    if sent:
        assert {path[0], ".".join(path)} & APPLIED and not said
    else:
        assert f"sweeper.{path[0]}" in said[0] and "sweeper stop" in said[0]


@pytest.mark.parametrize("search", [False, True])
def test_a_live_sweep_takes_a_new_timeout_retries_and_per_gpu(project, search):
    more = (
        {"search": {"method": "tpe", "runs": 3, "startup_runs": 1}, "metric": {"name": "loss"}}
        if search
        else {}
    )
    waiter(project, "interval(0,1)" if search else [1, 2, 3], resources={"per_gpu": 1, "cpus": 0.1}, **more)

    def failures(count):
        return lambda results: (
            [len(run.attempts) for run in results.runs[1:] if run.state == "failed"] == [count] * 2
        )

    with live(project):
        before = sorted(project.folder.grids.iterdir())
        with pytest.raises(SweeperError, match=r"sweeper.resources.bf16\. .*sweeper stop s"):
            changed("sweeper.timeout=1s", "sweeper.resources.bf16=true")
        assert sorted(project.folder.grids.iterdir()) == before
        said = changed("sweeper.timeout=0.5s", "sweeper.retries=0", "sweeper.resources.per_gpu=3")
        assert "Changed its sweeper.resources.per_gpu, sweeper.retries, sweeper.timeout." in said
        project.wait_until(failures(1))
        changed("sweeper.retries=0", "sweeper.resources.per_gpu=3", "sweeper.timeout=0.6s")
        write_json(*steering.draft_retry(project.results()))
        project.wait_until(failures(2))
    first, *others = project.results().runs
    assert first.state == "done" and {run.attempts[-1].message for run in others} == {
        "ran past sweeper.timeout (0.6s)"
    }


def test_a_live_sweep_takes_a_new_early_stop(project):
    project.code("""
        import os, time, sweeper
        def main(cfg):
            while not os.path.exists("go"):
                sweeper.log(loss=cfg.x)
                time.sleep(0.01 if cfg.x == 1 else 0.05)  # the first to reach a rung is kept
    """)
    project.config(
        {"x": 0}, grid={"x": [1, 2]}, metric={"name": "loss"}, resources={"per_gpu": 2, "cpus": 0.1}
    )
    with live(project, logged=2):
        assert "Changed its sweeper.early_stop" in changed("sweeper.early_stop.min_steps=2")
        project.wait_until(lambda results: results.runs[1].state == "pruned")
    assert states(project) == {1: "done", 2: "pruned"}


@pytest.mark.slow
def test_a_live_hydra_app_takes_a_new_grid_only_while_the_rest_of_its_yaml_is_the_same(project):
    waiter(project, [1], command=["python", "job.py"])
    app = "import hydra\n    @hydra.main(config_path='.', config_name='s', version_base='1.3')\n    def main"
    project.code(WAITER.replace("def main", app) + "    main()")
    with live(project):
        path = project.path / "s.yaml"
        path.write_text(path.read_text().replace("    - 1\n", "    - 1\n    - 2\n"))
        assert changed() == "Changed its grid: 1 run added, 0 waiting runs dropped."
        path.write_text(path.read_text().replace("epochs: 1", "epochs: 2"))
        with pytest.raises(SweeperError, match=r"need a new start: s\.yaml"):
            changed()
    assert [(run.run.config["epochs"], run.state) for run in project.results().runs] == [(1, "done")] * 2


def test_a_live_sweep_extends_finished_and_running_runs(project):
    waiter(project, [1, 2], identity={"extend": "epochs"})
    (project.path / "go1").touch()
    with live(project, logged=2):
        changed("epochs=2")
    assert [[one.extent for one in run.attempts] for run in project.results().runs] == [[1, 2], [1, 2]]


def test_runs_that_are_set_aside_in_a_live_sweep_wait_for_a_start_with_the_new_code(project, capsys):
    waiter(project, [1, 2, 3], at_once=2)
    (project.path / "go1").touch()
    with live(project, logged=3):
        steer.redo("s", ["x=1", "x=2"], old_code=False)
        assert "2 runs set aside since it was started will wait" in changed()
    assert states(project) == {1: "waiting", 2: "waiting", 3: "done"}
    assert len(list(project.folder.path.glob("set-aside/*/*/files/model"))) == 2

    with pytest.raises(SweeperError, match="other code than today's"):
        steer.redo("s", [], old_code=True)
    project.code(WAITER.replace('"version": 1', '"version": 2.0'))
    control(project)
    steer.redo("s", [], old_code=True)
    assert "Today's code differs in job.py." in capsys.readouterr().out
    assert states(project) == {1: "done", 2: "done", 3: "waiting"}
    control(project)
    for run in project.results().runs:
        assert (run.metrics["version"], run.metrics["found"], len(run.attempts)) == (2, 0, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="a fork's command line is rewritten only on Linux")
@pytest.mark.parametrize("how", [{}, {"fork": False}, {"command": ["python", "job.py"]}])
def test_a_run_carries_its_name_in_ps(project, how):
    project.code("""
        import psutil, sweeper, sys
        def main():
            me = psutil.Process()
            sweeper.log(line=" ".join(me.cmdline()), name=me.name(), argv=" ".join(sys.argv[1:]))
        if __name__ == "__main__":
            main()
    """)
    project.config({"x": ""}, grid={"x": ["a b"]}, **how)
    control(project)
    (run,) = project.results().runs
    assert f"sweeper s [{run.id[:8]}] x=a b" in run.metrics["line"] and run.metrics["name"] == "x=a b"
    if "command" in how:
        assert run.metrics["argv"] == "--x=a b"
        assert describe(project.results(), run)["argv"] == ["python", "job.py", "--x=a b"]


@pytest.mark.parametrize("how", [{}, {"command": ["python", "job.py"]}])
def test_debug_stops_at_a_breakpoint_and_records_nothing(project, how):
    project.code("""
        import sweeper, sys
        def fetch(configs):
            print("fetched", [one.x for one in configs])
        def main(cfg):
            x = cfg.x if cfg else int(sys.argv[1][4:])
            (sweeper.run_dir() / "model").touch()
            sweeper.log(loss=x / 2)
            breakpoint()
            raise KeyError(x)
        if __name__ == "__main__":
            main(None)
    """)
    project.config({"x": 0}, grid={"x": [3, 7]}, prepare="job:fetch", **how)
    planned(project)
    before = sorted(project.folder.path.rglob("*"))
    process = project.start("debug", "s", "x=7", stdin=subprocess.PIPE)
    said = process.communicate("p x * 6\nc\n")[0]
    for text in ("fetched [7]", "(Pdb) 42", "KeyError: 7", "status 1: loss=3.5"):
        assert text in said
    assert process.returncode == 1 and sorted(project.folder.path.rglob("*")) == before


def test_a_silent_run_is_flagged_in_the_live_view(project, monkeypatch):
    from rich.console import Console

    monkeypatch.setattr(silence, "_LEAST_S", 0.3)
    monkeypatch.setattr(silence, "_TIMES_THE_LONGEST", 0)
    waiter(project, [1])
    with live(project):
        project.wait_until(lambda results: results.history.notes)
        project.wait_until(lambda results: "silent_s" in results.live["attempts"][results.runs[0].id])
        results, out = Results(project.folder), Console(width=80)
        with out.capture() as shown:
            out.print(view(results, 80, 24))
    assert "silent for" in shown.get()
    assert f"To end it: sweeper stop s {results.runs[0].id}" in results.history.notes[0].text


@pytest.mark.parametrize(
    ("sign", "gpu_use", "shares", "is_silent"),
    [
        (lambda t: {}, 0, False, True),
        (lambda t: {"metrics": {"loss": float("nan")}}, 0, False, True),
        (lambda t: {"output_bytes": t}, 0, False, False),
        (lambda t: {"step": t}, 0, False, False),
        (lambda t: {}, 0.9, False, False),
        (lambda t: {}, 0.9, True, True),
        (lambda t: {"usage": Usage(cpu_seconds=t)}, 0.9, True, False),
    ],
)
def test_what_counts_as_a_sign_of_life(sign, gpu_use, shares, is_silent):
    watch = silence.Silence()
    watch.start(0, "a")
    for now in range(1, 700):
        watch.observe(now, "a", Status("1", **sign(now)), gpu_use, shares)
    assert bool(watch.silent(700)) is is_silent


def test_silence_is_judged_by_the_pauses_of_the_other_runs():
    watch = silence.Silence()
    watch.start(0, "quiet")
    watch.start(0, "hung")
    watch.end(500, "quiet", finished=True)
    assert (watch.silent(2400), watch.silent(2600)) == ({}, {"hung": 2600})


@pytest.mark.parametrize(
    ("sign", "is_hung"),
    [
        (lambda t: {}, True),
        (lambda t: {"usage": Usage(cpu_seconds=t / 200), "io_bytes": t * 1000}, True),  # a thread that polls
        (lambda t: {"usage": Usage(cpu_seconds=t / 10)}, False),
        (lambda t: {"io_bytes": t * 70_000}, False),
        (lambda t: {"output_bytes": t // 500}, False),
    ],
)
def test_a_quiet_run_is_hung_only_if_it_does_no_work(sign, is_hung):
    watch, found = silence.Silence(), set()
    watch.start(0, "a")
    for now in range(1, 7200):
        watch.observe(now, "a", Status("1", **sign(now)), 0, False)
        found.update(watch.hung())
    assert bool(found) is is_hung


def test_a_run_that_was_suspended_with_its_controller_is_not_hung():
    watch = silence.Silence()
    watch.start(0, "a")
    watch.observe(7200, "a", Status("1"), 0, False)
    assert not watch.hung()


@pytest.mark.parametrize(
    "how", [{}, {"command": ["python", "-c", "import job; job.main(0)"], "args": "none"}]
)
def test_a_hung_run_logs_its_stacks_and_resumes_at_the_cost_of_a_retry(project, monkeypatch, how):
    monkeypatch.setattr(silence, "_LEAST_HUNG_S", 1)
    monkeypatch.setattr(silence, "_TIMES_THE_LONGEST", 0)
    hung = silence.Silence.hung  # a slow start on a busy machine must not pass for the hang
    attempts = partial(project.folder.path.glob, "runs/*/[0-9]-*")
    is_stuck = lambda: (project.path / "stuck").exists() and len(list(attempts())) == 1  # noqa: E731
    monkeypatch.setattr(silence.Silence, "hung", lambda self: hung(self) * is_stuck())
    project.code("""
        import os, threading, sweeper
        def deadlock():
            open("stuck", "w").close()
            threading.Event().wait()
        def main(cfg):
            if resumed := os.path.exists("stuck"):
                os.unlink("stuck")
            for step in sweeper.steps(4, state={}):
                if step == 3 and not resumed:
                    deadlock()
                sweeper.log(resumed=int(resumed))
    """)
    project.config(checkpoint_every="0s", stop_grace="0.5s", **how)
    assert "failed and will be tried again: hung" in control(project)[1]
    results = project.results()
    [run] = results.runs
    assert "in deadlock" in results.attempt_dir(run.attempts[0]).output.read_text()
    assert [row["resumed"] for row in results.curve(run).values()] == [0, 0, 0, 1]
