"""What `show`, `--top`, `export` and a live sweep make of `sweeper.env`."""

import os
import subprocess
from pathlib import Path

import pytest

from sweeper.app import regrid
from sweeper.app.export import export
from sweeper.backends.remote import preflight
from sweeper.cli.show import show
from sweeper.project import interpreter
from sweeper.store.results import Results
from tests.app.sweeps import planned, ran, write

CONFIG = """
    lr: 1
    seed: 0
    sweeper:
      entry: job:main
      grid: {lr: [1, 2]}
      metric: {name: loss}
      env: {A: a, S: "it's ${seed}", GONE: null, H: "${oc.env:HOME}/h",
            T: "${oc.env:MY_TOKEN}", D: "${sweeper:run_dir}"}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_TOKEN", "swordfish")
    write({"s.yaml": CONFIG, "job.py": "def main(cfg): pass"})


def test_the_command_that_show_prints_gives_a_shell_the_same_variables(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")
    plan = ran("s.yaml sweeper.args=none -- printenv")
    show("s", ["lr=1"], as_json=False)
    said = capsys.readouterr().out
    line = said.partition("Command\n")[2].splitlines()[0]
    printed = subprocess.check_output(
        line, shell=True, env=os.environ | {"GONE": "1"}, text=True
    ).splitlines()
    run_dir = plan.folder.run_dir(plan.sweep.runs[0].id)
    assert {"S=it's 0", f"H={os.environ['HOME']}/h", "T=swordfish", f"D={run_dir}"} <= set(printed)
    assert "GONE=1" not in printed and "swordfish" not in said


def test_show_gives_an_entrys_variables(capsys):
    ran("s.yaml")
    show("s", ["lr=1"], as_json=False)
    assert "A=a" in capsys.readouterr().out


def test_top_does_not_average_over_a_changed_variable():
    ran("s.yaml")
    runs = planned("s.yaml sweeper.env.A=b seed=1", top=1).sweep.runs
    assert [run.params["sweeper.env.A"] for run in runs] == ["a", "a", "b"]


def test_a_run_is_exported_with_its_own_variables_when_the_file_is_gone():
    plan = ran("s.yaml seed=0,1")
    os.remove("s.yaml")
    write({"new.yaml": export(Results(plan.folder), ["lr=1", "seed=1"]).text})
    assert planned("new.yaml").sweep.runs[0].variables == plan.sweep.runs[1].variables


def test_a_live_sweep_takes_runs_with_other_variables():
    regrid._check(planned("s.yaml seed=1,2").sweep, planned("s.yaml").sweep, [], "s")


def test_a_variable_that_keeps_runs_out_of_a_stack_is_named():
    notes = planned("s.yaml seed=0,1 sweeper.stack=[seed]").notes
    assert any("differ in sweeper.env.S share no stack" in note for note in notes)


def test_the_import_that_is_tried_before_an_upload_has_the_variables():
    code = """
        import os
        assert os.environ["T"] == "swordfish" and os.path.isdir(os.environ["D"])
        def main(cfg): pass
    """
    write({"src/lib.py": code})
    sweep = planned("s.yaml sweeper.entry=lib:main sweeper.env.PYTHONPATH=src").sweep
    assert Path("src/lib.py") in preflight._try_the_entry(sweep, interpreter.of(sweep))
