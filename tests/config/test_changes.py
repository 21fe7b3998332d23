"""What `plan` says when the project is no longer the one that a folder's runs came from."""

import json
import shutil
from contextlib import chdir

import pytest

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.config import SearchSpace
from sweeper.engine.ledger import Ledger
from sweeper.errors import SweeperError
from sweeper.project import code_version
from sweeper.project.inputs import named_files
from sweeper.report.environment import read_environments
from sweeper.store import grids
from sweeper.store.results import Results


def plan(config=None, *overrides, command=None, **options):
    return make_plan(Request(config, list(overrides), command and command.split(), **options))


def finish(made):
    """Journal a plan's waiting runs as done, with the code as it is now."""
    made.folder.create()
    grids.save(made.folder, made.sweep)
    ledger = Ledger(made.folder, "s", 0)
    ledger.write("start", usd_per_hour=0.0, lease=None, cloud=None)
    code = code_version.take(made.sweep, made.folder)
    for run in (run for run in made.sweep.runs if made.state(run.id) == "waiting"):
        name, _ = ledger.begin(run, machine="m", gpus=[], code=code, threads=1)
        ledger.write("end", run_id=run.id, name=name, ended=ledger.started, reason="done", state="done")
    ledger.finish("finished", "")
    return made.folder


def test_an_edited_input_is_named_with_and_without_runs_left_and_in_the_report(here):
    command = "python job.py --config base.json --lr=1,2"
    here.write("base.json", '{"wd": 0}')
    finish(plan(command=command))
    assert plan(command=command).notes == []
    here.write("base.json", '{"wd": 100}')
    assert "runs were made: base.json." in plan(command=command).notes[0]
    grown = plan(command=f"{command},3")
    assert "Mixed code" in grown.notes[0] and "differ in base.json." in grown.notes[0]
    environments = read_environments(Results(finish(grown)))
    assert environments.mixed and environments.differences.files == ["base.json"]


def test_a_grid_that_names_more_inputs_is_not_mixed(here):
    for name in "ab":
        here.write(f"{name}.json", name)
    finish(plan(command="python job.py --config=a.json"))
    folder = finish(plan(command="python job.py --config=a.json,b.json"))
    assert plan(command="python job.py --config=a.json,b.json").notes == []
    assert not read_environments(Results(folder)).mixed


def test_which_files_are_inputs(here, tmp_path_factory):
    outside = tmp_path_factory.mktemp("far") / "far.toml"
    outside.touch()
    for name in ("a.json", "b.txt", "args.txt", "out.json", "log.txt", "free.txt", ".env", "data/x"):
        here.write(name, "1")
    here.write("big.bin", "x" * (2**20 + 1))
    here.config(
        f"""
        model: {{output_spec: ./a.json, more: [{outside}, data, big.bin, .env, {"x" * 300}]}}
        split: ${{hydra:runtime.cwd}}/b.txt
        out_file: out.json
        cache: free.txt
        """,
        "command: [python, job.py, '@args.txt', --log, log.txt]\nidentity: {ignore: [cache]}",
    )
    assert named_files(here.load()) == [str(outside), "a.json", "args.txt", "b.txt", "job.py"]
    here.config("x: 0\nsplit: b.txt", "grid: {x: [a.json, c]}\nsearch: {method: random, runs: 2}")
    assert named_files(here.load()) == ["a.json", "b.txt"]


def test_identity_files_are_part_of_each_runs_id(here):
    for name in "ab":
        here.write(f"{name}.json", name)
    here.config("base: a.json", "grid: {base: [a.json, b.json]}\nidentity: {files: ['${base}']}")
    search = here.load("sweeper.search={method:random,runs:2}")
    first = [run.id for run in here.load().runs]
    here.write("b.json", "edited")
    second = [run.id for run in here.load().runs]
    assert second[0] == first[0] and second[1] != first[1]
    assert SearchSpace(search).run({"base": 1}, 0).id == first[1]
    assert "sweeper.identity.files names c.json, which is not a file" in here.refusal("base=c.json")


def test_a_variable_that_is_taken_for_a_secret_is_named(here, monkeypatch):
    monkeypatch.setenv("TOKEN_BUDGET", "4321")
    here.config("budget: ${oc.env:TOKEN_BUDGET}")
    (note,) = here.load().notes
    assert "Taken for a secret: TOKEN_BUDGET" in note and "4321" not in note


@pytest.mark.parametrize(
    "command",
    ["python job.py --lr 0.1 --n=2", "python job.py --n=2 --lr=1e-1,3", "python3 ./job.py --lr=0.1 --n=2"],
)
def test_a_respelled_command_does_not_train_again(here, command):
    finish(plan(command="python job.py --lr=0.1 --n=2"))
    with pytest.raises(SweeperError, match=r"only spelled differently.*\n.*python job.py --lr= --n="):
        plan(command=command)
    assert plan(None, "sweeper.identity.version=2", command=command).tally().startswith("0 done")
    assert plan(command="python job.py --lr 0.2 --n=2").tally() == "0 done, 1 new"
    assert plan(command="python job.py --lr=0.1 --n=2 --amp").tally() == "0 done, 1 new"


@pytest.fixture(params=["as written now", "as released"])
def two(request, here):
    """Projects a and b under x/, each with a sweep.yaml. x/sweeps/sweep holds the finished run of a."""
    for name in "ab":
        here.write(f"x/{name}/sweep.yaml", f"lr: 1\nsweeper: {{entry: 'train:main', root: {name}}}")
        here.write(f"x/{name}/train.py", f"def main(cfg): return '{name}'")
    with chdir("x"):
        (grid,) = grids.paths(finish(plan("a/sweep.yaml")))
    if request.param == "as released":
        record = json.loads(grid.read_text())
        del record["root_from_folder"]
        grid.write_text(json.dumps(record))
    return here


def test_another_projects_folder_is_refused_also_in_a_copy(two):
    shutil.copytree("x", "y")
    for place in "xy":
        with chdir(place), pytest.raises(SweeperError, match=r"holds the runs of another project, .*/a,"):
            plan("b/sweep.yaml")
    with chdir("x/b"), pytest.raises(SweeperError, match="another project"):
        plan("sweep.yaml", "sweeper.root=.", dir=two.path / "x/sweeps/sweep")


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
def test_a_folder_that_goes_with_its_project_stays_its_own(two, carry):
    carry("x", "y")
    two.write("y/a/train.py", "def main(cfg): return 'edited'")
    with chdir("y"):
        assert plan("a/sweep.yaml").tally() == "1 done, 0 new"


def test_a_folder_and_its_project_may_part(two):
    shutil.copytree("x/sweeps/sweep", "disk/far/kept")
    with chdir("x"):
        assert plan("a/sweep.yaml", dir=two.path / "disk/far/kept").tally() == "1 done, 0 new"
    shutil.move("x", "y")
    with chdir("y"):
        assert plan("a/sweep.yaml", dir=two.path / "disk/far/kept").tally() == "1 done, 0 new"
