"""Projects that were written for Hydra."""

import json
import os
import sys
from pathlib import Path

import hydra
import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sweeper.config import SearchSpace
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.literals import LATER
from sweeper.trial import entry

SAMPLES = Path(__file__).parents[3] / "shared" / "data" / "hydra"
APP = """
    import hydra
    @hydra.main(version_base="1.3", config_path="configs", config_name="train")
    def main(cfg): pass
    """


@pytest.fixture
def app(here):
    here.write("app.py", APP)
    here.write(
        "configs/train.yaml",
        """
        defaults: [_self_, {model: a}, {model/act: relu}, {experiment: null}]
        seed: 0
        lr: 0.1
        sizes: [1, 2]
        opt: {name: sgd, momentum: 0.9}
        title: ${model.name}-${seed}
        """,
    )
    here.write("configs/model/a.yaml", "name: a\nwidth: 1")
    here.write("configs/model/b.yaml", "name: b\nwidth: ${seed}\ndepth: 2")
    here.write("configs/model/act/relu.yaml", "slope: 0")
    here.write("configs/model/act/leaky.yaml", "slope: 0.1")
    here.write("configs/logger/csv.yaml", "every: 5")
    here.write("configs/experiment/big.yaml", "# @package _global_\ndefaults: [{override /model: b}]\nlr: 9")
    return here


FORMS = [
    ["model=b", "model=a,b", "model=glob(*,exclude=a*)"],
    ["model/act=leaky", "model/act=choice(leaky,relu)", "~model/act"],
    ["experiment=big"],
    ["+logger=csv", "+logger@opt.log=csv", "logger=csv"],
    ["seed=range(2)", "seed=range(5,1,-3)", "seed=sort(3,1)", "seed=int(1.5,2.5)", "+seed=1", "++seed=007"],
    ["lr=1e-3,.5", "lr=range(0,1,0.5)", "lr=null", "lr='1',true", "lr=${seed}", "~lr", "~lr=0.1", "lr="],
    ["sizes=[3],[4,5]", "sizes.0=7", "sizes.5=7", "sizes=a\\,b"],
    ["opt={name:adam}", "+opt={decay:1}", "opt={decay:1}", "opt.momentum=0,1", "~opt.name"],
    ["model.width=2,3", "model.depth=4", "++model.depth=5", "+new.key=x y"],
]
overrides = st.lists(st.sampled_from(FORMS), max_size=3, unique_by=id).flatmap(
    lambda kinds: st.tuples(*map(st.sampled_from, kinds))
)


def hydras_own(folder, overrides):
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        parsed = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(
            list(overrides)
        )
        (jobs,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
        return [OmegaConf.to_container(hydra.compose("train", job), resolve=True) for job in jobs]


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(overrides)
def test_the_runs_are_those_of_hydras_multirun(app, overrides):
    options = {"config": "configs/train.yaml", "entry": "app:main"}
    try:
        expected = hydras_own(app.path / "configs", overrides)
    except HydraException:
        assert "configs/train.yaml" in app.refusal(*overrides, **options)
    else:
        assert [run.config for run in app.load(*overrides, **options).runs] == expected


def test_the_app_itself_gets_only_overrides(app):
    expected = [
        (
            *("python", "app.py", f"model={model}", "lr=1e-3"),
            *(f"hydra.job.num={number}", f"hydra.job.id={number}", "hydra.run.dir='<sweeper:run_dir>'"),
        )
        for number, model in enumerate("ab")
    ]
    named = app.load("model=a,b", "lr=1e-3", config="configs/train.yaml", command=["python", "app.py"])
    found = app.load(config=None, command=["python", "app.py", "-m", "model=a,b", "lr=1e-3"])
    assert [run.argv for run in named.runs] == expected and found.runs == named.runs
    assert "Did you mean seed?" in app.refusal("sed=1,2", config=None, command=["python", "app.py"])


@pytest.mark.parametrize("flags", ["-cn other -cp more", "--config-path=more --config-name=other.yaml"])
def test_hydras_flags_name_another_config(app, flags):
    app.write("more/other.yaml", "n: 0")
    sweep = app.load(config=None, command=["python", "app.py", *flags.split(), "-m", "n=1,2"])
    assert [run.config for run in sweep.runs] == [{"n": 1}, {"n": 2}]
    assert sweep.runs[0].argv[2:5] == ("--config-path=<sweeper:root>/more", "--config-name=other.yaml", "n=1")


def test_an_app_is_never_handed_multirun(app):
    sweep = app.load(config=None, command=["python", "app.py", "-m", "--config-dir", "x", "seed=1,2"])
    assert sweep.runs[0].argv[2:] == ("--config-dir", "x", "seed=1", "hydra.run.dir='<sweeper:run_dir>'")
    assert "cannot read its config" in sweep.notes[0] and "Only the axes typed here" in sweep.notes[0]
    named = app.load(config="configs/train.yaml", command=["python", "app.py", "-m"])
    assert "-m" not in named.runs[0].argv and "gets no -m" in named.notes[0]
    app.config(section="command: [python, app.py, -m]")
    assert "Remove the -m" in app.load().notes[0]


def test_a_sweep_file_beside_the_apps_config(app):
    app.write(
        "configs/wide.yaml", "defaults: [train]\nsweeper: {command: [python, app.py], grid: {seed: [4]}}"
    )
    assert app.one(config="configs/wide.yaml").argv[2:8] == (
        *("--config-path=<sweeper:root>/configs", "--config-name=wide.yaml"),
        *("seed=4", "hydra.job.num=0", "hydra.job.id=0", "~sweeper"),
    )


def test_sweeper_params_come_before_the_command_line(app):
    app.write(
        "configs/experiment/many.yaml",
        "# @package _global_\ndefaults: [{override /hydra/launcher: joblib}]\n"
        "hydra: {sweeper: {params: {model: glob(*), seed: '5,10', +n: 1}}}",
    )
    options = {"config": "configs/train.yaml", "entry": "app:main"}
    assert app.params("experiment=many", **options) == [("a", 5), ("a", 10), ("b", 5), ("b", 10)]
    sweep = app.load("experiment=many", "seed=7,8", "model=a", "hydra.launcher.n_jobs=2", **options)
    assert [(run.config["seed"], run.config["n"]) for run in sweep.runs] == [(7, 1), (8, 1)]
    assert "joblib launcher is not used" in sweep.notes[0]


def test_options_with_axes_of_their_own_are_not_swept_together(app):
    for name, axis in (("one", "seed: '1,2'"), ("two", "lr: '1,2,3'")):
        params = f"hydra: {{sweeper: {{params: {{{axis}}}}}}}"
        app.write(f"configs/experiment/{name}.yaml", f"# @package _global_\n{params}")
    options = {"config": "configs/train.yaml", "entry": "app:main"}
    assert "with experiment=two, hydra.sweeper.params is not" in app.refusal("experiment=one,two", **options)
    assert app.params("experiment=two", **options) == [(1,), (2,), (3,)]


def test_another_sweeper_is_named_before_its_params_are_read(here):
    here.config("defaults: [{override hydra/sweeper: nevergrad}]\nhydra: {sweeper: {params: {a: {init: 1}}}}")
    assert "Nevergrad is not supported" in here.refusal()


OPTUNA = """
    # @package _global_
    defaults: [{override /hydra/sweeper: optuna}]
    hydra:
      sweeper:
        direction: maximize
        n_trials: 7
        storage: sqlite:///x.db
        sampler: {seed: 3}
        params: {lr: 'tag(log, interval(1e-4, 1))', seed: 'range(0, 4, 2)', model.width: 'int(interval(1, 9))'}
    """


def test_the_optuna_sweepers_settings_become_a_search(app):
    app.write("configs/experiment/tune.yaml", OPTUNA)
    options = {"config": "configs/train.yaml", "command": ["python", "app.py"]}
    sweep = app.load("experiment=tune", **options)
    search, laws = sweep.settings.search, SearchSpace(sweep).distributions
    assert (search.method, search.runs, search.seed, sweep.settings.metric.goal) == ("tpe", 7, 3, "maximize")
    assert [(law.kind, law.a, law.b) for law in laws.values()] == [
        ("log_uniform", 1e-4, 1),
        ("int", 1, 9),
        ("ordered", 0, 3),  # the plugin includes a range's stop
    ]
    assert sweep.settings.entry == "app:main" and "storage is not used" in sweep.notes[0]
    assert (
        app.load("experiment=tune", "hydra/sweeper/sampler=random", **options).settings.search.method
        == "random"
    )
    assert "cmaes" in app.refusal("experiment=tune", "hydra/sweeper/sampler=cmaes", **options)
    grid = ("experiment=tune", "hydra/sweeper/sampler=grid", "lr=1", "model.width=1")
    assert [run.config["seed"] for run in app.load(*grid, **options).runs] == [0, 2]


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the samples from other projects")
def test_files_from_other_projects(here):
    sphere = here.load(config=str(SAMPLES / "03_optuna_range_step.yaml"), entry="job:main")
    assert {name: law.b for name, law in SearchSpace(sphere).distributions.items()} == {"x": 23, "y": 3}
    here.write("s.yaml", (SAMPLES / "02_basic_glob.yaml").read_text())
    for name in ("mysql", "postgres"):
        here.write(f"db/{name}.yaml", f"name: {name}\ntimeout: 1")
    assert here.params(entry="job:main") == [("mysql", 5), ("mysql", 10), ("postgres", 5), ("postgres", 10)]


@pytest.fixture
def call(here, monkeypatch):
    """Call a run's entry in this process."""
    monkeypatch.syspath_prepend(here.path)
    monkeypatch.setenv("SWEEPER_RUN_DIR", str(here.path))

    def call(sweep):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", os.environ | sweep.runs[0].env)
            folder = str(here.path)
            context = AttemptContext(
                folder, folder, folder, sweep.settings.entry, [], 0, 0, "", None, [], "cpu"
            )
            return entry.call(context, [json.loads(json.dumps(sweep.runs[0].config))])

    yield call
    for name in ("job", "helpers"):
        sys.modules.pop(name, None)
    OmegaConf.clear_resolvers()


def test_the_projects_resolvers_and_variables_resolve_in_the_run(here, call):
    here.write(
        "helpers.py",
        """
        import os
        from omegaconf import OmegaConf
        os.environ["SET_BY_CODE"] = "yes"
        OmegaConf.register_new_resolver("div", lambda a, b: a // b)
        """,
    )
    here.write("job.py", "import helpers\ndef main(cfg): return cfg.half, cfg.more, cfg.said")
    here.config("n: 7\nhalf: ${div:${n},2}\nmore: ${add:${half},1}\nsaid: ${oc.env:SET_BY_CODE,no}")
    sweep = here.load()
    assert sweep.runs[0].config["half"] == LATER + "${div:${n},2}"
    assert call(sweep) == (3, 4, "yes")
    assert "resolver dvi, which does not exist" in here.refusal("half=${dvi:1,2}")


def test_a_missing_value_is_an_error_only_if_the_code_reads_it(here, call):
    here.write(
        "job.py",
        """
        def main(cfg):
            if cfg.fill:
                cfg.net.inputs = 7
            return cfg.twice, cfg.title, cfg.maybe
        """,
    )
    here.config(
        """
        fill: true
        net: {inputs: '???', unused: '???'}
        twice: ${mul:2,${net.inputs}}
        title: n${net.inputs}
        maybe: ${oc.select:net.unused,3}
        """
    )
    sweep = here.load()
    assert "Still ???: net.inputs, net.unused." in sweep.notes[0]
    assert call(sweep) == (14, "n7", 3)
    with pytest.raises(OmegaConfBaseException, match="Missing"):
        call(here.load("fill=false"))


def test_structured_configs(here, call):
    here.write(
        "job.py",
        """
        import dataclasses, enum
        from hydra.core.config_store import ConfigStore
        Mode = enum.Enum("Mode", "FAST SLOW")
        @dataclasses.dataclass
        class Config:
            mode: Mode = Mode.FAST
            lr: float = 1.0
        ConfigStore.instance().store("schema_of_this_test", Config)
        def main(cfg: Config): return cfg.mode is Mode.SLOW, repr(cfg.lr)
        """,
    )
    here.config("defaults: [schema_of_this_test, _self_]\nlr: 3")
    assert call(here.load("mode=SLOW")) == (True, "3.0")
