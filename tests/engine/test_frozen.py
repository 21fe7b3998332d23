"""Editing the project during a sweep changes nothing in it. The first run of each sweep here does the editing."""

import subprocess
import sys
import zipfile

import pytest

from sweeper.model import Outcome
from tests.project import CHECKOUT
from tests.standins.pool import control

JOB = """
    import inspect, json, os, pathlib, subprocess, sys
    import helper, pack.part, space.part, sweeper
    MAIN = 1

    def main(cfg=None):
        if not os.path.exists("edited"):
            subprocess.run(["sh", "edit.sh"], check=True)
        import late
        here = pathlib.Path(__file__).parent
        (here / "output").write_text("beside the code")
        scope = {}
        exec(open("late.py").read(), scope)
        values = {
            "main": MAIN, "helper": helper.V, "package": pack.part.V, "namespace": space.part.V, "late": late.V,
            "executed": scope["V"], "source": int(inspect.getsource(late).split()[-1]),
            "config": json.loads((here / "base.json").read_text()),
            "child": int(subprocess.check_output([sys.executable, "-c", "import late; print(late.V)"])),
        }
        sweeper.log(values, data=int((here / "data.txt").read_text()), file=__file__, cwd=os.getcwd())

    if __name__ == "__main__":
        main()
"""
EDIT = """
    sed -i.bak 's/MAIN = 1/MAIN = 22/' job.py
    for file in helper.py late.py; do echo 'V = 22' > $file; done
    for file in base.json data.txt; do echo 22 > $file; done
    rm -r pack space
    touch edited
"""


@pytest.fixture
def edited(project):
    for folder in ("pack", "space"):
        (project.path / folder).mkdir()
    for name in ("helper.py", "late.py", "pack/__init__.py", "pack/part.py", "space/part.py"):
        project.code("V = 1\n", name)
    for name in ("base.json", "data.txt"):
        project.code("1", name)
    project.code(JOB)
    project.code(EDIT, "edit.sh")
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    return project


def two_runs(project, **settings):
    project.config(
        {"x": 0, "base": "base.json"}, grid={"x": [1, 2]}, resources={"cpus": 1, "per_gpu": 1}, **settings
    )
    return control(project, gpus=1)


@pytest.fixture(autouse=True)
def one_gpu(project, tmp_path):
    (tmp_path / "claims").touch()
    project.env["STANDIN_NVML"] = str(tmp_path)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"fork": False},
        {"command": ["python", "job.py"]},
        {"command": ["env", "PYTHONPATH=elsewhere", "python", "-m", "job"]},
    ],
    ids=["forked", "unforked", "script", "module"],
)
def test_runs_keep_the_code_and_their_paths(edited, how):
    outcome, said = two_runs(edited, **how)
    assert outcome is Outcome.FINISHED, said
    for run in edited.results().runs:
        metrics = dict(run.metrics)
        assert (metrics.pop("file"), metrics.pop("cwd")) == (str(edited.path / "job.py"), str(edited.path))
        assert metrics.pop("data") == 22  # it is no code
        assert len(metrics) == 9 and set(metrics.values()) == {1}, metrics
    assert (edited.path / "output").exists()
    assert "was started: base.json, helper.py, job.py, late.py" in said and "gets the new code" not in said
    assert len({attempt.code for attempt in edited.results().history.all_attempts()}) == 1
    (snapshot,) = edited.folder.path.glob("code/*.zip")
    assert zipfile.ZipFile(snapshot).read("helper.py") == b"V = 1\n"
    # No old bytecode is left for the user's own Python to find.
    assert (
        subprocess.check_output([sys.executable, "-c", "import late; print(late.V)"], cwd=edited.path)
        == b"22\n"
    )


@pytest.mark.parametrize(
    "how", [{"freeze": False}, {"command": ["sh", "go.sh"]}], ids=["turned off", "PYTHONPATH is replaced"]
)
def test_code_that_is_not_frozen_is_named_with_the_runs_that_get_it(edited, how):
    edited.code(EDIT.replace("rm -r pack space", ""), "edit.sh")
    edited.code(f"PYTHONPATH={CHECKOUT} python job.py", "go.sh")
    _, said = two_runs(edited, **how)
    assert sorted(run.metrics["helper"] for run in edited.results().runs) == [1, 22]
    assert "The code has changed, in base.json, helper.py" in said and "gets the new code" in said


def test_a_file_that_a_run_writes_is_read_back_as_written(project):
    project.code("0", "base.json")
    project.code("""
        import json, subprocess, sys
        def main(cfg):
            with open("base.json", "w") as file:
                json.dump(cfg.x, file)
            return int(subprocess.check_output([sys.executable, "-c", "print(open('base.json').read())"]))
    """)
    two_runs(project)
    assert [run.metrics["result"] for run in project.results().runs] == [1, 2]


def test_a_hydra_app_composes_the_config_that_was_planned(project):
    project.code(
        """
        import hydra, subprocess, sweeper
        @hydra.main(config_path=".", config_name="s", version_base="1.3")
        def main(cfg):
            subprocess.run(["sed", "-i.bak", "s/base.json/other/", "s.yaml"], check=True)
            sweeper.log(base=cfg.base)
        main()
        """
    )
    two_runs(project, command=["python", "job.py"])
    assert [run.metrics["base"] for run in project.results().runs] == ["base.json"] * 2


def test_the_snapshot_holds_no_secret_and_nothing_ignored(project):
    project.env["MY_API_KEY"] = "abcdefghijklmnop"
    project.code("KEY = 'abcdefghijklmnop'", "keys.py")
    project.code("private.py\nbase.json", ".gitignore")
    for name in ("private.py", "base.json"):
        project.code("1", name)
    project.code("def main(cfg): pass")
    two_runs(project)
    (snapshot,) = project.folder.path.glob("code/*.zip")
    assert zipfile.ZipFile(snapshot).namelist() == ["job.py"]
