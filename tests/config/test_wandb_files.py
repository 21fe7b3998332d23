import math
import statistics
from pathlib import Path

import pytest

from sweeper.worker.searching import with_known_runs

SAMPLES = Path(__file__).parents[3] / "shared" / "data" / "wandb"


def sweep_file(here, parameters, method="grid", more=""):
    here.write("s.yaml", f"program: job.py\nmethod: {method}\nparameters: {parameters}\n{more}")


@pytest.mark.parametrize(
    ("form", "values"),
    [
        (
            "{values: [1, 1.0, true, 1e-5, '${x}', [1], {a: 1}, null]}",
            [1, True, 1e-5, "${x}", [1], {"a": 1}, None],
        ),
        ("{min: 10, max: 12}", [10, 11, 12]),
        ("{distribution: q_uniform, min: 16, max: 64, q: 16}", [16, 32, 48]),
        ("{distribution: q_uniform, min: 0.1, max: 0.4, q: 0.1}", [0.1, 0.2, 0.3]),
        ("{values: [{a: 1}, {b: 2}]}", [{"a": 1}, {"b": 2}]),
        ("{value: '???'}", ["???"]),
    ],
)
def test_grid_values(here, form, values):
    sweep_file(here, f"{{x: {form}}}")
    assert repr([run.config["x"] for run in here.load().runs]) == repr(values)


def test_names_are_sorted_nested_and_may_hold_dots(here):
    sweep_file(here, "{z.a: {values: [1, 2]}, opt: {parameters: {lr: {values: [3, 4]}}}, z: {value: 0}}")
    sweep = here.load()
    assert [run.params for run in sweep.runs[:2]] == [{"opt.lr": 3, "z.a": 1}, {"opt.lr": 3, "z.a": 2}]
    assert sweep.runs[0].config == {"opt": {"lr": 3}, "z": 0, "z.a": 1}
    assert sweep.runs[0].argv == ("/usr/bin/env", "python", "job.py", "--opt={'lr': 3}", "--z=0", "--z.a=1")
    assert here.one("z.a=7", "opt.lr=8").config == {"opt": {"lr": 8}, "z": 0, "z.a": 7}


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("${args}", ["--a=True", "--b=False", "--c=1", "--d=None"]),
        ("${args_no_hyphens}", ["a=True", "b=False", "c=1", "d=None"]),
        ("${args_no_boolean_flags}", ["--a", "--c=1", "--d=None"]),
        ("${args_no_equals}", ["--a", "True", "--b", "False", "--c", "1", "--d", "None"]),
        ("${args_append_hydra}", ["+a=True", "+b=False", "+c=1", "+d=None"]),
        ("${args_override_hydra}", ["++a=True", "++b=False", "++c=1", "++d=None"]),
        ("${args_json}", ['{"a": true, "b": false, "c": 1, "d": null}']),
        ("${args_json_file}", ["<sweeper:config_file>"]),
        ("--who=${envvar:WHO}", ["--who=me"]),
        ("--who=${WHO}", ["--who=${WHO}"]),
    ],
)
def test_macros(here, monkeypatch, macro, words):
    monkeypatch.setenv("WHO", "me")
    parameters = "{a: {value: true}, b: {value: false}, c: {value: 1}, d: {value: null}}"
    sweep_file(here, parameters, more=f"command: ['${{interpreter}}', '${{program}}', '{macro}']")
    assert list(here.one().argv) == ["python", "job.py", *words]


def test_settings(here):
    more = """
name: my/sweep
project: p
run_cap: 2
controller: {type: local}
metric: {name: acc, goal: maximize, target: 0.9}
early_terminate: {type: hyperband, max_iter: 27, s: 2, strict: false}
sweeper: {retries: 0}
"""
    sweep_file(here, "{x: {values: [1, 2, 3]}}", more=more)
    sweep = here.load("sweeper.cloud.budget_usd=5")
    settings = sweep.settings
    assert (sweep.name, settings.wandb.project, settings.retries, settings.cloud.budget_usd) == (
        "my-sweep",
        "p",
        0,
        5,
    )
    assert (settings.metric.target, settings.early_stop.rungs, settings.early_stop.compare) == (
        0.9,
        [3, 9],
        "best",
    )
    assert len(sweep.runs) == 2 and len(here.load(count=1).runs) == 1
    assert "controller is not used" in sweep.notes[0]
    assert here.load(entry="job:main").runs[0].argv is None
    assert here.one(command=["python", "job.py", "-v"], count=1).argv == ("python", "job.py", "-v", "--x=1")


LAWS = {  # the form, a function that makes it uniform or normal, and that one's mean and deviation
    "uniform": ("min: 1, max: 3.0", float, 2, 2 / 12**0.5),
    "int": ("min: 0, max: 1", float, 0.5, 0.5),
    "weighted": ("values: [0, 1], probabilities: [0.9, 0.1]", float, 0.1, 0.3),
    "q_uniform": ("min: 0, max: 100, q: 2", float, 50, 100 / 12**0.5),
    "log_uniform": ("min: -9, max: -3", math.log, -6, 6 / 12**0.5),
    "inv_log_uniform": ("min: 3, max: 9", math.log, -6, 6 / 12**0.5),
    "log_uniform_values": ("min: 1e-4, max: 1", math.log10, -2, 4 / 12**0.5),
    "inv_log_uniform_values": ("min: 1e-4, max: 1", math.log10, -2, 4 / 12**0.5),
    "q_log_uniform": ("min: 4, max: 8", math.log, 6, 4 / 12**0.5),
    "q_log_uniform_values": ("min: 100, max: 1e4, q: 2", math.log10, 3, 2 / 12**0.5),
    "normal": ("mu: 5, sigma: 2", float, 5, 2),
    "q_normal": ("q: 0.1", float, 0, 1),
    "log_normal": ("mu: 1", math.log, 1, 1),
    "q_log_normal": ("mu: 8, q: 2", math.log, 8, 1),
    "beta": ("a: 2, b: 6", float, 0.25, (12 / 576) ** 0.5),
    "q_beta": ("q: 0.01", float, 0.5, 1 / 12**0.5),
}


def test_every_distribution_draws_its_law(here):
    named = {name: "" if name in ("int", "weighted") else f"distribution: {name}, " for name in LAWS}
    sweep_file(
        here, "{" + ", ".join(f"{name}: {{{named[name]}{LAWS[name][0]}}}" for name in LAWS) + "}", "random"
    )
    configs = [run.config for run in with_known_runs(here.load(count=400)).runs]
    for name, (_, straighten, mean, deviation) in LAWS.items():
        draws = [straighten(config[name]) for config in configs]
        assert statistics.fmean(draws) == pytest.approx(mean, abs=0.2 * deviation), name
        assert statistics.stdev(draws) == pytest.approx(deviation, rel=0.2), name
    assert all(type(config["q_uniform"]) is int and config["q_uniform"] % 2 == 0 for config in configs)
    assert all(type(config["q_log_uniform"]) is float for config in configs)  # as in W&B, when q is left out
    assert all(config["q_normal"] == round(config["q_normal"], 1) for config in configs)


@pytest.mark.parametrize(
    ("parameters", "method", "more", "says"),
    [
        ("{x: {values: [1, 2]}}", "random", "", "Pass --count 50, or set run_cap: 50 or metric.target"),
        ("{x: {values: [1, 2]}}", "bayes", "run_cap: 2", "needs a metric"),
        ("{x: {values: [1]}}", "bayse", "", "Did you mean bayes?"),
        ("{x: {values: [1]}}", "custom", "", "grid, random or bayes"),
        ("{x: {values: [1]}}", "grid", "runcap: 2", "Did you mean run_cap?"),
        ("{x: {values: [1]}}", "grid", "metric: {name: a, goal: maximise}", "Did you mean maximize?"),
        ("{x: {values: [1]}}", "grid", "early_terminate: {type: hyperband}", "min_iter"),
        ("{x: {values: [1]}}", "grid", "command: [python, '${arg}']", "Did you mean ${args}?"),
        ("{x: {values: [1]}}", "grid", "command: [python, '${envvar:NO_SUCH}']", "$NO_SUCH"),
        ("{x: 0.1}", "grid", "", "Write {value: 0.1}"),
        ("{x: }", "grid", "", "Write {value: null}"),
        ("{x: 1}", "bayesian", "", "Did you mean bayes?"),
        ("{x: {min: -1e308, max: 1e308}}", "random", "", "x.min is -1e+308"),
        ("{x: {vaules: [1]}}", "grid", "", "Did you mean values?"),
        ("{x: {values: []}}", "grid", "", "parameters.x.values is empty"),
        ("{x: {min: 0, max: 1.0}}", "grid", "", "a grid cannot list"),
        ("{x: {min: 1, max: 1}}", "random", "", "min must be below max"),
        ("{x: {distribution: log_uniform_values, min: 0, max: 1}}", "random", "", "x.min is 0"),
        ("{x: {distribution: loguniform}}", "random", "", "Did you mean log_uniform?"),
        ("{x: {values: [1, 2], probabilities: [1, 1]}}", "random", "", "add up to 1"),
        ("{x: {min: 0, max: 1000000000000}}", "grid", "", "limit"),
    ],
)
def test_mistakes(here, parameters, method, more, says):
    sweep_file(here, parameters, method, more)
    message = here.refusal()
    assert message.startswith("s.yaml") and says in message, message


def test_numbers_in_the_command_keep_their_spelling(here):
    sweep_file(here, "{x: {value: 1}}", more="command: [python, job.py, 1.10, 1e-3, true]\nname: '...'")
    sweep = here.load()
    assert (sweep.name, sweep.runs[0].argv[2:]) == ("s", ("1.10", "1e-3", "True"))


def test_bounds_that_look_like_values_get_a_warning(here):
    sweep_file(here, "{lr: {distribution: log_uniform, min: 1e-4, max: 1e-2}}", "random")
    assert "write log_uniform_values" in here.load(count=1).notes[0]


def test_a_training_config_with_such_keys_is_not_mistaken_for_one(here):
    here.config("method: grid\nparameters: {lr: 1}")
    assert here.one().config == {"method": "grid", "parameters": {"lr": 1}}


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the samples from other projects")
@pytest.mark.parametrize(("number", "runs"), [(1, 27), (2, 8), (3, 27), (5, 4), (9, 30), (11, 30), (12, 10)])
def test_files_from_other_projects(here, number, runs):
    (path,) = SAMPLES.glob(f"{number:02}_*.yaml")
    assert len(with_known_runs(here.load(config=str(path), entry="job:main", count=30)).runs) == runs
