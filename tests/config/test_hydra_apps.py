"""Hydra apps that are really started: to ask where their config is, and to see what a run gets."""

import os
import subprocess
import sys

import pytest

from sweeper import programs
from sweeper.config import keep_ids
from sweeper.config.importers import hydra_command
from sweeper.processes import Failed
from sweeper.store.placeholders import fill_arguments
from tests.project import Project
from tests.standins.pool import control

COMPUTED = """
    import pathlib, hydra
    @hydra.main(version_base="1.3", config_path=str(pathlib.Path(__file__).parent / "conf"), config_name="cfg")
    def main(cfg): open("trained", "w")
    if __name__ == "__main__": main()
    """
PLAIN = COMPUTED.replace('str(pathlib.Path(__file__).parent / "conf")', '"conf"')


@pytest.fixture
def app(here):
    here.write("app.py", COMPUTED)
    here.write("conf/cfg.yaml", "defaults: [{net: a}, _self_]\nn: 0\nhydra: {sweeper: {params: {n: '1,2'}}}")
    for name in "ab":
        here.write(f"conf/net/{name}.yaml", f"name: {name}")
    return here


def load(here, command):
    return here.load(config=None, command=command.split())


@pytest.mark.parametrize(("program", "name"), [("python app.py", "app"), ("sh start.sh", "command")])
def test_an_app_is_asked_for_its_config_and_does_not_train(app, program, name):
    app.write("start.sh", 'python app.py "$@"')
    before = sorted(app.path.rglob("*"))
    sweep = load(app, f"{program} -m net=glob(*)")
    assert [tuple(run.params.values()) for run in sweep.runs] == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]
    assert (sweep.name, sweep.runs[0].argv[2:4], sweep.notes) == (name, ("n=1", "net=a"), ())
    assert sorted(app.path.rglob("*")) == before


def test_an_entry_is_asked_too_and_its_configs_may_be_a_package(app):
    app.write("app.py", PLAIN.replace('"conf"', '"pkg://conf"'))
    app.write("conf/__init__.py", "")
    assert app.params("net=b", config=None, entry="app:main") == [(1,), (2,)]


def test_a_config_dir_adds_to_the_apps_own_folder(app):
    app.write("more/wide.yaml", "defaults: [{net: b}]\nw: 0\nhydra: {sweeper: {params: {w: '4,8,16'}}}")
    sweep = load(app, "python app.py -m --config-dir more -cn wide")
    assert [run.config for run in sweep.runs] == [{"net": {"name": "b"}, "w": w} for w in (4, 8, 16)]
    assert sweep.runs[0].argv[2:7] == ("--config-dir", "more", "-cn", "wide", "w=4")


def test_an_app_may_have_no_config(here):
    here.write("app.py", "import hydra\nhydra.main(version_base='1.3')(print)()")
    sweep = load(here, "python app.py -m +n=1,2")
    assert [run.config for run in sweep.runs] == [{"n": 1}, {"n": 2}]
    assert "-m" not in sweep.runs[0].argv and sweep.notes == ()


def test_a_config_that_only_the_app_can_resolve_is_swept_as_typed(app, monkeypatch):
    app.write("conf/cfg.yaml", "n: ${from_a_library:1}\nm: 0")
    monkeypatch.setattr(hydra_command, "ask", lambda *_: hydra_command.Place([app.path / "conf"], "cfg"))
    sweep = load(app, "python app.py -m m=1,2")
    assert [run.argv[2] for run in sweep.runs] == ["m=1", "m=2"]
    assert "resolver from_a_library" in sweep.notes[0] and "Only the axes typed" in sweep.notes[0]


def test_an_app_that_cannot_answer_is_said_to_and_its_runs_are_kept_once_it_can(app, monkeypatch):
    def fail(*_):
        raise Failed("No module named 'gym'")

    with monkeypatch.context() as patch:
        patch.setattr(hydra_command, "ask", fail)
        typed = load(app, "python app.py -m n=5,6")
        assert "No module named 'gym'" in typed.notes[0]
        assert "cannot expand net=glob(*)" in app.refusal(
            config=None, command=["python", "app.py", "net=glob(*)"]
        )
    asked = load(app, "python app.py -m n=5,6")
    kept = keep_ids(asked, {typed.runs[0].id})
    assert [run.id for run in kept.runs] == [typed.runs[0].id, asked.runs[1].id]
    assert asked.runs[0].id != typed.runs[0].id


def test_a_run_gets_its_job_number_and_its_folder_whatever_is_in_the_path(here, monkeypatch):
    root = here.path / "it's a, b=[é] #1 \"$x\" \\' (%s){"
    here.path = root
    here.write("app.py", PLAIN.replace('open("trained", "w")', 'open(cfg.out, "w").write(str(cfg.offset))'))
    here.write("conf/cfg.yaml", "n: 0\nout: ???\nlate: ???\noffset: ${hydra:job.num}")
    monkeypatch.chdir(root)
    run = load(here, "python app.py -m n=4,8 out=${sweeper:run_dir}/out").runs[1]
    argv = fill_arguments(run.argv, str(root / "run"), str(root))
    subprocess.run([sys.executable, *argv[1:]], check=True)
    assert (root / "run/out").read_text() == "1" == str(run.config["offset"])
    assert (root / "run/.hydra").is_dir()


@pytest.mark.parametrize("fork", [True, False])
def test_a_rank_that_is_started_as_lightning_does_calls_the_entry_and_records_nothing(tmp_path, fork):
    project = Project(tmp_path / "it's: a, b=[é]")
    project.code(
        """
        import os, subprocess, sys, __main__, sweeper
        from hydra.core.hydra_config import HydraConfig
        def main(cfg):
            rank = int(os.environ.get("LOCAL_RANK", 0))
            open(f"{HydraConfig.get().run.dir}/rank{rank}", "w").write(str(cfg.lr))
            sweeper.log(seen=rank)
            if rank == 0:
                again = [sys.executable, "-m", __main__.__spec__.name, *sys.argv[1:], "hydra.job.name=ddp"]
                subprocess.run(again, env=os.environ | {"LOCAL_RANK": "1"}, check=True)
            return {"returned": rank}
        """
    )
    project.config({"lr": 0.1}, fork=fork, retries=0)
    assert control(project)[0] == "finished"
    (run,) = project.results().runs
    assert run.metrics == {"seen": 0, "returned": 0}
    assert (project.folder.run_dir(run.id) / "rank1").read_text() == "0.1"


def test_a_run_composes_a_launcher_that_is_not_installed(app):
    app.write("app.py", PLAIN)
    launcher = "defaults: [_self_, {override hydra/launcher: submitit_local}]"
    app.write("conf/cfg.yaml", f"{launcher}\nhydra: {{launcher: {{timeout_min: 5}}}}")
    (run,) = load(app, "python app.py -m").runs
    _, *words = fill_arguments(run.argv, str(app.path / "out"), str(app.path))
    env = os.environ | {"PYTHONPATH": programs.with_site(str(app.path))}
    subprocess.run([sys.executable, *words], env=env, check=True)
    assert (app.path / "trained").exists()


def test_an_installed_program_is_swept_by_its_config_without_m(app, monkeypatch):
    app.write("bin/trainer", f"#!{sys.executable}\nfrom app import main\nmain()")
    (app.path / "bin/trainer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{app.path / 'bin'}:{os.environ['PATH']}")
    assert [run.params for run in load(app, "trainer").runs] == [{"n": 1}, {"n": 2}]


def test_another_sweeper_is_an_error_in_an_app_that_is_asked(app):
    app.write("conf/cfg.yaml", "hydra: {sweeper: {_target_: plugin.Other}}")
    assert "Other is not supported" in app.refusal(config=None, command=["python", "app.py", "-m"])


def test_a_reference_to_no_key_is_left_to_the_app_and_named(app):
    app.write("app.py", PLAIN)
    app.write("conf/cfg.yaml", "n: 0\nplanner: {horizon: '${task.horizon}'}")
    sweep = load(app, "python app.py -m n=1,2")
    assert len(sweep.runs) == 2 and "task.horizon (for planner.horizon)" in sweep.notes[0]


def test_an_entry_gets_its_structured_config_with_a_group_that_is_added(here):
    here.write(
        "stored_app.py",
        """
        import hydra
        from hydra.core.config_store import ConfigStore
        ConfigStore.instance().store(name="stored_base", node={"epochs": 3})
        for name, lr in {"sgd": 0.1, "adam": 0.001}.items():
            ConfigStore.instance().store(group="stored_optim", name=name, node={"lr": lr})
        @hydra.main(version_base=None, config_name="stored_base")
        def main(cfg): pass
        """,
    )
    runs = here.load("+stored_optim=sgd,adam", config=None, entry="stored_app:main").runs
    assert [run.config for run in runs] == [{"epochs": 3, "stored_optim": {"lr": lr}} for lr in (0.1, 0.001)]


def test_callbacks_that_are_not_called_are_named(app):
    app.write("app.py", PLAIN)
    app.write("conf/cfg.yaml", "hydra: {callbacks: {collect: {_target_: app.Collect}}}")
    assert "(collect) get no on_multirun_start" in load(app, "python app.py -m").notes[0]


def test_a_group_that_only_the_code_stores_is_added_to_a_config_file(app):
    store = "from hydra.core.config_store import ConfigStore"
    store += "; ConfigStore.instance().store(group='stored_loss', name='l1', node={'power': 1})"
    app.write("storing_app.py", PLAIN.replace("import pathlib, hydra", f"import hydra; {store}"))
    (run,) = load(app, "python storing_app.py -m n=1 +stored_loss=l1").runs
    assert run.config["stored_loss"] == {"power": 1}
