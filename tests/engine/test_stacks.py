"""Stacks, with real runs on the in-process pool."""

import os
import random
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sweeper.config import load_sweep
from sweeper.errors import SweeperError
from sweeper.store import steering
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results
from tests import manual
from tests.project import assert_sums, wait_for
from tests.standins.pool import control

# It serves with `stack` and without. A file named `hold` keeps it before its step 3.
ADDER = """
    import os, time, sweeper
    def train(cfgs, stacked):
        one = (lambda items: items) if stacked else (lambda items: items[0])
        sums = [{"total": 0} for _ in cfgs]
        open("calls", "a").write(f"{[cfg.x for cfg in cfgs]}\\n")
        for step in sweeper.steps(cfgs[0].epochs, sums=one(sums)):
            for cfg, own in zip(cfgs, sums):
                if cfg.x == cfg.bad and step == 2:
                    raise KeyError("bad member")
                own["total"] += cfg.x * step
            if len(cfgs) > cfgs[0].fit:
                raise MemoryError
            print("printed_loss", step)
            sweeper.log(total=one([own["total"] for own in sums]))
            time.sleep(0.1 if step >= 3 and os.path.exists("slow") else 0)
        for i, own in enumerate(sums):
            (sweeper.run_dir(i) / "answer.txt").write_text(str(own["total"]))
        return one([{"x_again": cfg.x} for cfg in cfgs])
    def main(cfg):
        return train(cfg, True) if isinstance(cfg, list) else train([cfg], False)
"""


def adder(project, xs, epochs=6, values=None, **settings):
    project.code(ADDER)
    usual = {"stack": ["x"], "resources": {"per_gpu": 1}, "retries": 0}
    config = {"x": 0, "epochs": epochs, "bad": -1, "fit": 99, "width": 1} | (values or {})
    project.config(config, **usual | {"grid": {"x": xs}} | settings)


def calls(project):
    return (project.path / "calls").read_text().splitlines()


def reasons(project):
    return {x: [one.reason for one in run.attempts] for x, run in project.by("x").items()}


def test_each_member_is_an_ordinary_run(project):
    adder(project, [1, 2, 3], usd_per_hour=1)
    assert control(project)[0] == "finished"
    results = project.results()
    assert calls(project) == ["[1, 2, 3]"]
    assert_sums(results, [1, 2, 3], 6)
    assert [run.metrics for run in results.runs] == [{"total": 15 * x, "x_again": x} for x in (1, 2, 3)]
    assert len({run.attempts[0].used for run in results.runs}) == 1
    assert all(
        "printed_loss 5" in results.attempt_dir(run.attempts[0]).output.read_text() for run in results.runs
    )
    shares = [results.cost.run_usd(run.id) for run in results.runs]
    assert shares == pytest.approx([results.cost.line_usd("runs") / 3] * 3, rel=0.2)


def test_what_a_stack_printed_is_no_members_metric_when_it_is_read_again(project):
    adder(project, [1, 2])
    control(project)
    adder(project, [1, 2], stack=[], patterns=[r"printed_loss (?P<printed>\d+)"])
    control(project)
    assert [set(run.metrics) for run in project.results().runs] == [{"total", "x_again"}] * 2


def test_only_runs_that_differ_in_the_stacks_keys_share_a_call(project):
    adder(project, [], stack=["x", "epochs"], grid={"x": [1, 2], "width": [1, 2], "epochs": [2, 3]})
    control(project)
    assert calls(project) == ["[1, 2]"] * 4
    assert all(run.step + 1 == run.run.params["epochs"] for run in project.results().runs)


def test_a_member_that_crashes_fails_alone(project):
    adder(project, [1, 2, 3], values={"bad": 2})
    assert "its members go on singly: KeyError: 'bad member'" in control(project)[1]
    assert reasons(project) == {1: ["paused", "done"], 2: ["paused", "crashed"], 3: ["paused", "done"]}
    assert_sums(project.results(), [1, 3], 6)


def test_running_out_of_memory_halves_a_stack(project):
    adder(project, [1, 2, 3, 4], values={"fit": 2})
    control(project)
    assert calls(project)[:2] == ["[1, 2, 3, 4]", "[1, 2]"]
    assert_sums(project.results(), [1, 2, 3, 4], 6)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (
            "sweeper.log(loss=0.5)",
            "loss needs a value for each member. This stack has 1, and loss is a single float",
        ),
        ("sweeper.log(val={'loss': [1, 2, 3]})", "This stack has 1, and val.loss has 3"),
        ("list(sweeper.steps(2, nets=[{}, {}, {}]))", "This stack has 1, and nets has 3"),
        ("list(sweeper.steps(2, best={'loss': 1.0}))", "best['loss'] is a float"),
        ("return 0.5", "the result is a single float"),
        ("sweeper.run_dir()", "Write sweeper.run_dir(i)"),
    ],
)
def test_a_value_or_state_of_the_wrong_length_is_never_a_result(project, line, error):
    adder(project, [1, 2])
    project.code(f"import sweeper\ndef main(cfgs):\n    {line}")
    control(project)
    for run in project.results().runs:
        assert (run.state, run.metrics) == ("failed", {}) and error in run.attempts[-1].message


def test_a_member_with_nan_is_dropped_and_the_others_finish(project):
    adder(project, [1, 2, 3], metric={"name": "loss", "nan": "prune"})
    project.code("""
        import os, time, sweeper
        def main(cfgs):
            dropped = sweeper.trial.recorder.current().context.dropped_file
            sweeper.log(loss=[float("nan"), 2, 3])
            while not os.path.exists(dropped):
                time.sleep(0.05)
            for step in range(5):
                sweeper.log(loss=[float("nan"), 2, 3])
    """)
    control(project)
    assert reasons(project) == {1: ["pruned"], 2: ["done"], 3: ["done"]}
    assert [run.step for run in project.results().runs] == [1, 5, 5]


def test_stopping_one_member_forms_the_stack_anew_without_it(project):
    adder(project, [1, 2, 3], epochs=600)
    (project.path / "slow").touch()
    with ThreadPoolExecutor() as threads:
        ending = threads.submit(control, project)
        project.wait_until(lambda results: all(run.metrics for run in results.runs))
        write_json(*steering.draft(project.folder, "stop", [project.by("x")[1].id], []))
        wait_for(lambda: len(calls(project)) == 2)
        (project.path / "slow").unlink()
        assert ending.result()[0] == "finished"
    assert reasons(project) == {1: ["pruned"], 2: ["paused", "done"], 3: ["paused", "done"]}
    assert_sums(project.results(), [2, 3], 600)


def test_runs_resume_and_extend_with_stacking_turned_on_or_off(project):
    identity = {"extend": "epochs"}
    for epochs, stack in ((3, []), (6, ["x"]), (9, [])):
        adder(project, [1, 2], epochs, stack=stack, identity=identity)
        control(project)
        assert_sums(project.results(), [1, 2], epochs)
    assert calls(project) == ["[1]", "[2]", "[1, 2]", "[1]", "[2]"]
    assert all([one.resumed for one in run.attempts] == [False, True, True] for run in project.results().runs)


# Each is right as it stands: how the state begins, and what a step does to it. A member's loss is its `w`.
CHANGING_STATES = {
    "one start for all": (
        "s = [zeros(1)] * n",
        "s[:] = [one + own for one, own in zip(s, x)]; w = sum(np.array(s).T)",
    ),
    "a start that is read later": (
        "s = list(first := [zeros(1) for _ in x])",
        "s[:] = [one + own for one, own in zip(s, x)]; w = (np.array(s) - first)[:, 0]",
    ),
    "a dict's start that is read later": (
        "s = {'w': (first := zeros(n))}",
        "s['w'] = s['w'] + x; w = s['w'] - first",
    ),
    "one array under two keys, at first": (
        "s = dict.fromkeys('mv', zeros(n))",
        "s.update(m=s['m'] + x, v=s['v'] + 9); w = s['m']",
    ),
    "one array under two keys, for good": ("s = dict.fromkeys('mv', zeros(n))", "s['m'] += x; w = s['v']"),
    "an array that is also used by name": ("s = {'w': (w := zeros(n))}", "w += x"),
    "a None that is filled": ("s = {'w': None}", "w = s['w'] = x if s['w'] is None else s['w'] + x"),
    "a key that is added": ("s = {}", "w = s['w'] = s.get('w', 0) + x"),
    "a list that grows": ("s = {'all': []}", "s['all'].append(x + 0); w = sum(s['all'])"),
    "whole numbers that become fractions": ("s = {'w': zeros(n, int)}", "w = s['w'] = s['w'] + x"),
    "an array that grows": ("s = {'w': zeros((n, 0))}", "s['w'] = np.c_[s['w'], x]; w = s['w'].sum(1)"),
    "a tensor that is replaced": (
        "import torch; s = {'w': torch.zeros(n, requires_grad=True)}",
        "(s['w'] @ torch.tensor(x).float()).backward();"
        "w = s['w'] = (s['w'] + s['w'].grad).detach().requires_grad_()",
    ),
}


def test_a_state_that_changes_its_form_is_resumed_as_it_was_saved(project):
    project.code(f"""
        import numpy as np, sweeper
        def main(cfgs):
            start, step = {CHANGING_STATES}[cfgs[0].case]
            names = {{"np": np, "zeros": np.zeros, "n": len(cfgs), "x": np.array([cfg.x for cfg in cfgs])}}
            exec(start, names)
            for _ in sweeper.steps(cfgs[0].epochs, s=names["s"]):
                exec(step, names)
                sweeper.log(loss=names["w"])
    """)
    usual = {"stack": ["x"], "identity": {"extend": "epochs"}, "resources": {"per_gpu": 1}}
    for epochs in (2, 4):
        grid = {"case": list(CHANGING_STATES), "x": [0.25, 2.5]}
        project.config({"x": 0, "case": "", "epochs": epochs}, grid=grid, **usual)
        control(project)
    results = project.results()
    curves = {
        tuple(run.run.params.values()): [row["loss"] for row in results.curve(run).values()]
        for run in results.runs
    }
    assert curves == {(case, x): [x, 2 * x, 3 * x, 4 * x] for case in CHANGING_STATES for x in (0.25, 2.5)}
    assert all(len(run.attempts) == 2 and run.attempts[1].resumed for run in results.runs)
    assert sum(run.attempts[1].stacked == 2 for run in results.runs) >= len(results.runs) - 2


def test_runs_that_differ_in_a_derived_value_share_no_call(project):
    adder(project, [2, 3], values={"epochs": "${x}"})
    control(project)
    assert [run.step + 1 for run in project.results().runs] == [2, 3]
    assert "Runs that differ in epochs share no stack" in project.sweeper("plan", "s.yaml")


def test_members_that_each_keep_a_file_in_the_project_do_not_clash(project):
    adder(project, [1, 2, 3, 4], stack_size=2)
    project.code("""
        def main(cfgs):
            for cfg in cfgs:
                with open(f"best_{cfg.x}.bin", "w") as file:
                    file.write(str(cfg.x))
            return [{"read": int(open(f"best_{cfg.x}.bin").read())} for cfg in cfgs]
    """)
    assert "both write" not in control(project)[1]
    assert reasons(project) == {x: ["done"] for x in (1, 2, 3, 4)}
    assert not list(project.folder.path.glob("runs/*/files/written/*"))


def test_members_save_when_all_of_them_are_pruned(project):
    grid, search = {"width": [1, 2], "x": [1, 2]}, {"early_stop": {"rungs": [2], "eta": 3}, "repeat": "x"}
    adder(project, [], 40, grid=grid, metric={"name": "loss"}, **search)
    project.code("""
        import time, sweeper
        def main(cfgs):
            for _ in sweeper.steps(cfgs[0].epochs, s=[{} for _ in cfgs]):
                sweeper.log(loss=[cfg.width for cfg in cfgs])
                time.sleep(0.1 if cfgs[0].width > 1 else 0)
    """)
    control(project)
    pruned = [run for run in project.results().runs if run.state == "pruned"]
    assert [run.attempts[-1].stacked for run in pruned] == [2, 2]
    assert all(list(project.folder.run(run.id).glob("*/checkpoints/*.ckpt")) for run in pruned)


def test_a_search_proposes_a_stack_at_a_time_and_prunes_members(project):
    search = {"method": "tpe", "runs": 12, "startup_runs": 4}
    metric, grid = {"name": "total"}, {"x": "int(interval(1, 1000))"}
    adder(project, [], 12, grid=grid, search=search, metric=metric, stack_size=4, early_stop={"rungs": [4]})
    (project.path / "slow").touch()
    control(project)
    runs = project.results().runs
    assert len(runs) == 12 and {run.state for run in runs} == {"done", "pruned"}
    assert max(run.attempts[0].stacked for run in runs[4:]) == 4
    assert_sums(project.results(), [run.run.params["x"] for run in runs if run.state == "done"], 12)


# Every kind of state, and noise of each member's own. It kills itself at the steps that the file `kills` lists.
WALKER = """
    import os, signal, numpy as np, sweeper
    def main(cfgs):
        noise = [np.random.default_rng(cfg.x) for cfg in cfgs]
        arrays = {"w": np.zeros((len(cfgs), 3)), "pair": (np.ones(len(cfgs)), None)}
        best, replaced = [0.0] * len(cfgs), [np.zeros(2) for _ in cfgs]
        for step in sweeper.steps(12, noise=noise, arrays=arrays, best=best, replaced=replaced):
            arrays["w"] += [one.normal(size=3) for one in noise]
            arrays["pair"] = arrays["pair"][0] * 0.9 + arrays["w"][:, 0], None
            for i in range(len(cfgs)):
                best[i] = max(best[i], float(arrays["w"][i].sum()))
                replaced[i] = replaced[i] + best[i]
            sweeper.log(loss=arrays["pair"][0], best=best, sum=[one.sum() for one in replaced])
            for cfg in cfgs:
                if os.path.exists(kill := f"kill-{cfg.x}-{step}"):
                    number = int(open(kill).read())
                    os.unlink(kill)
                    os.kill(os.getpid(), number)
"""


@pytest.mark.parametrize("seed", range(3))
def test_every_curve_is_that_of_the_lone_run_however_stacks_are_killed_and_regrouped(project, seed):
    chance, xs = random.Random(seed), [1, 2, 3, 4, 5]
    project.code(WALKER)
    usual = {"stack": ["x"], "grid": {"x": xs}, "checkpoint_every": "0s", "retries": 9}
    project.config({"x": 0}, stack_size=1, **usual)
    control(project)
    results = project.results()
    lone = {run.id: results.curve(run) for run in results.runs}
    os.rename(project.folder.path, project.path / "lone")
    for _ in range(5):
        kill = project.path / f"kill-{chance.choice(xs)}-{chance.randrange(12)}"
        kill.write_text(str(int(chance.choice([signal.SIGKILL, signal.SIGTERM]))))
    while kills := len(list(project.path.glob("kill-*"))):
        project.config({"x": 0}, stack_size=chance.randint(2, 5), resources={"per_gpu": 1}, **usual)
        control(project, stop_when=lambda kills=kills: len(list(project.path.glob("kill-*"))) < kills)
    control(project)
    results = Results(project.folder)
    assert {run.id: results.curve(run) for run in results.runs} == lone
    assert any(one.stacked > 1 for run in results.runs for one in run.attempts)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"stack": ["sead"]}, "sweeper.stack names sead, which the config does not have. Did you mean seed?"),
        ({"stack": ["seed"], "command": ["python", "job.py"]}, "which a command cannot take"),
        ({"stack_size": 4}, "sweeper.stack_size does nothing alone"),
    ],
)
def test_a_stack_that_cannot_work_is_refused(project, monkeypatch, settings, error):
    monkeypatch.chdir(project.path)
    project.code(ADDER)
    project.config({"seed": 0}, **settings)
    with pytest.raises(SweeperError) as raised:
        load_sweep("s.yaml", [])
    assert error in str(raised.value)


@pytest.mark.parametrize(("library", "block"), [("torch", 0), ("jax", 1)])
def test_the_manuals_recipes_resume_in_another_stack_with_the_same_curves(project, library, block):
    python = os.environ.get("JAX_PYTHON") if library == "jax" else sys.executable
    if not python:
        pytest.skip("JAX_PYTHON names no Python with jax and optax")
    project.code(manual.blocks("guides/stacks.md", "python")[block][1])
    usual = {"stack": ["seed", "lr"], "grid": {"seed": [0, 1], "lr": [0.003, 0.01]}, "python": python}
    usual |= {"identity": {"extend": "epochs"}, "resources": {"per_gpu": 1}}
    curves = []
    for stages in ([(8, 4)], [(4, 3), (8, 2)]):
        shutil.rmtree(project.folder.path, ignore_errors=True)
        for epochs, size in stages:
            project.config({"lr": 0, "seed": 0, "width": 16, "epochs": epochs}, stack_size=size, **usual)
            control(project)
        results = project.results()
        curves.append([row["loss"] for run in results.runs for row in results.curve(run).values()])
    assert len(set(curves[0])) > 24 and curves[1] == pytest.approx(curves[0], rel=1e-4)
    assert all(run.attempts[-1].resumed for run in results.runs)


@pytest.mark.skipif("JAX_PYTHON" not in os.environ, reason="JAX_PYTHON names no Python with jax")
def test_jax_compiles_once_for_a_machines_runs(project):
    project.code(
        """
import jax

def main(cfg):
    events = []
    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.jit(jax.numpy.sin)(float(cfg["x"]))
    return {"misses": events.count("/jax/compilation_cache/cache_misses")}
"""
    )
    project.config({"x": 0}, grid={"x": [1, 2, 3]}, python=os.environ["JAX_PYTHON"], resources={"per_gpu": 1})
    control(project)
    assert sorted(run.metrics["misses"] for run in project.results().runs) == [0, 0, 1]


def test_check_and_debug_use_a_stack_of_one(project):
    adder(project, [1, 2])
    assert [one["name"] for one in project.json("check", "s.yaml")["metrics"]] == ["total", "x_again"]
    control(project)
    assert "total=30" in project.sweeper("debug", "s", "x=2")
    assert calls(project) == ["[1]", "[1, 2]", "[2]"]
