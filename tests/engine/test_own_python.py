"""Runs in an environment of the project's own, which has neither sweeper nor OmegaConf."""

import json
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

from sweeper.config import load_sweep
from sweeper.errors import SweeperError
from sweeper.model import Outcome
from sweeper.project import interpreter, requirements
from tests.standins.pool import control

HOME = Path.home()  # the real one, as it is before any fixture


def oldest_python():
    """Return a Python 3.10 if this machine has one, and else the tests' own."""
    places = (".pyenv/versions/3.10*/bin/python", ".local/share/uv/python/cpython-3.10*/bin/python")
    found = [
        shutil.which("python3.10", path="/usr/bin"),
        *(one for place in places for one in HOME.glob(place)),
    ]
    return next(filter(None, found), sys.executable)


def install(site, name, version):
    (site / f"{name}.py").write_text(f"VERSION = {version!r}")
    (about := site / f"{name}-{version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (about / "RECORD").write_text(f"{name}.py,,\n")


@pytest.fixture
def site(project):
    subprocess.run([oldest_python(), "-m", "venv", "--without-pip", project.path / ".venv"], check=True)
    (site,) = project.path.glob(".venv/lib/*/site-packages")
    install(site, "theirs", "1.5")
    del project.env["PYTHONPATH"]
    return site


def load(project, *overrides):
    with chdir(project.path):
        return load_sweep("s.yaml", overrides)


JOB = """
    import importlib.util, os, sys
    import sweeper, theirs

    def main(cfg=None):
        state = {"total": 0}
        for step in sweeper.steps(4, state=state):
            if step == 2 and not os.path.exists("crashed"):
                open("crashed", "w").close()
                os._exit(1)
            state["total"] += step * (cfg.model.scale if cfg else 10)
            sweeper.log(total=state["total"])
        sweeper.log(prefix=sys.prefix, sees_ray=bool(importlib.util.find_spec("ray")))

    if __name__ == "__main__":
        main()
"""


@pytest.mark.parametrize("how", [{}, {"fork": False}, {"command": ["python", "job.py"]}], ids=str)
def test_runs_use_it_and_resume_and_its_packages_are_recorded(project, site, how):
    (site / "sweeper/trial/site").mkdir(parents=True)
    (site / "sweeper/__init__.py").write_text("raise ImportError('another release')")
    project.code(JOB)
    project.config({"model": {"scale": 10}}, python=".venv", checkpoint_every="0s", **how)
    outcome, said = control(project)
    (run,) = (results := project.results()).runs
    assert outcome is Outcome.FINISHED and len(run.attempts) == 2, said
    assert run.metrics == {"total": 60, "prefix": str(project.path / ".venv"), "sees_ray": False}
    recorded = json.loads(results.attempt_dir(run.attempts[-1]).environment.read_text())
    assert json.loads(project.folder.packages(recorded["packages"]).read_text()) == {"theirs": "1.5"}
    assert recorded["python"].startswith(site.parent.name.removeprefix("python"))


def test_a_command_that_names_its_own_python_has_that_ones_packages_recorded(project, site):
    project.code("")
    project.config(command=[".venv/bin/python", "job.py"])
    control(project)
    (packages,) = project.folder.path.glob("packages/*")
    assert json.loads(packages.read_text()) == {"theirs": "1.5"}


def test_the_setting_is_suggested_when_an_import_fails(project, site):
    project.code(JOB)
    project.config(retries=0)
    control(project)
    assert "set sweeper.python=.venv/bin/python" in project.results().runs[0].attempts[0].message
    project.config(entry="theirs:VERSION")
    with pytest.raises(SweeperError, match=r"set sweeper.python=.venv/bin/python"):
        load(project)
    assert load(project, "sweeper.python=.venv/bin/python").runs


@pytest.mark.parametrize(
    ("python", "error"),
    [
        ("venv", "there is no venv. Did you mean .venv/bin/python?"),
        ("job.py", "does not start: Permission denied"),
        ("/bin/echo", "does not answer as Python does"),
    ],
)
def test_a_wrong_setting(project, site, python, error):
    project.code(JOB)
    project.config(python=python)
    with pytest.raises(SweeperError) as caught:
        load(project)
    assert str(caught.value).startswith("s.yaml: sweeper.python is") and error in str(caught.value)


def test_plan_says_which_python_runs(project, site, monkeypatch):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", f"{project.path}/.venv/bin")
    project.code("")
    project.config(command=["python", "job.py"])
    (note,) = load(project).notes
    assert f"`python` is {Path(sys.executable).with_name('python')}" in note and "sweeper.python" in note
    assert not load(project, "sweeper.python=.venv").notes


def test_structured_configs_are_read_in_it(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.path / ".venv"], check=True)
    (site,) = project.path.glob(".venv/lib/*/site-packages")
    install(site, "theirs", "1.5")
    (site / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    project.code("""
        import dataclasses, theirs
        from hydra.core.config_store import ConfigStore
        @dataclasses.dataclass
        class Net:
            version: str = theirs.VERSION
        ConfigStore.instance().store(group="their_net", name="wide", node=Net)
        def main(cfg): pass
    """)
    project.config({"defaults": [{"their_net": "wide"}, "_self_"]}, python=".venv")
    assert load(project).runs[0].config == {"their_net": {"version": "1.5"}}


LOCK = """
    [[package]]
    name = "mine"
    source = { virtual = "." }
    [package.optional-dependencies]
    had = [{ name = "theirs" }, { name = "colorama", marker = "sys_platform == 'win32'" }]
    lacked = [{ name = "theirs" }, { name = "jax" }]
    [[package]]
    name = "theirs"
    version = "1.5"
"""


def test_a_machine_builds_it_apart_from_sweepers(project, site):
    install(site, "added", "2.0")
    python = interpreter.chosen(".venv", project.path, "")
    needs = requirements.apart(project.path, [], python, ["theirs"], locked=False)
    assert needs.project.needs.lines == ["added==2.0", "theirs==1.5"] and needs.project.sync is None
    assert (
        needs.project.python == python.version and needs.lines == requirements.needs(project.path, []).lines
    )
    project.code(LOCK, "uv.lock")
    project.code("", "pyproject.toml")
    needs = requirements.apart(project.path, [], python, ["theirs"], locked=True)
    assert needs.project.sync == ["--extra=had"]
    assert "installed here: added 2.0." in needs.notes[0]
