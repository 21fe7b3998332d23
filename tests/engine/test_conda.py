"""Conda environments, as folders made to look like them."""

import json
import os
import sys

import pytest

from sweeper.errors import SweeperError
from sweeper.project import conda, interpreter

SHELL = {"PATH": "/usr/bin:/bin", "CONDA_EXE": "/nowhere/conda", "MINE": "a\nb", "OLD": "1", "SHLVL": "7"}


@pytest.fixture
def prefix(tmp_path):
    prefix = tmp_path / "my env"
    for folder in ("bin", "conda-meta", "etc/conda/activate.d", "etc/conda/env_vars.d"):
        (prefix / folder).mkdir(parents=True)
    (prefix / "bin/python").symlink_to(os.path.realpath(sys.executable))
    return prefix


def activated(prefix, **more):
    return interpreter.activated(SHELL | more, str(prefix / "bin/python"))


def test_variables_are_set_and_then_scripts_run_in_order(prefix):
    (prefix / "etc/conda/env_vars.d/a.json").write_text(
        json.dumps({"A": "package", "B": "package", "C": "1"})
    )
    (prefix / "conda-meta/state").write_text(json.dumps({"env_vars": {"B": "$(it's)", "C": "***unset***"}}))
    (prefix / "etc/conda/activate.d/1.sh").write_text('echo hello; export LIBS="$CONDA_PREFIX/$A"; false')
    (prefix / "etc/conda/activate.d/2.sh").write_text('export LIBS="$LIBS:2" PATH="/tools:$PATH"; unset OLD')
    (prefix / "etc/conda/activate.d/3.csh").write_text("exit 1")
    env = activated(prefix)
    expected = {
        "LIBS": f"{prefix}/package:2",
        "B": "$(it's)",
        "C": None,
        "OLD": None,
        "MINE": "a\nb",
        "SHLVL": "7",
    }
    assert {name: env.get(name) for name in expected} == expected
    assert env["PATH"].split(":")[:2] == [str(prefix / "bin"), "/tools"]
    assert "LIBS" not in activated(prefix, CONDA_PREFIX=str(prefix))  # it is active already


def test_conda_does_the_work_where_it_is_installed(prefix, tmp_path):
    program = tmp_path / "conda"
    program.write_text("#!/bin/sh\necho \"export ASKED='$*'\"")
    program.chmod(0o755)
    assert activated(prefix, CONDA_EXE=str(program))["ASKED"] == f"shell.posix activate {prefix}"


def test_an_activation_that_ends_its_shell_is_refused(prefix, monkeypatch):
    monkeypatch.setenv("CONDA_EXE", SHELL["CONDA_EXE"])
    (prefix / "etc/conda/activate.d/cuda.sh").write_text("echo no compiler >&2; exit 1")
    with pytest.raises(
        SweeperError, match=r"s\.yaml: sweeper\.python is my env, and activating .*: no compiler"
    ):
        interpreter.chosen("my env", prefix.parent, "s.yaml")


def test_conda_run_holds_no_output_back():
    before, after = ["env", "A=1", "/opt/bin/conda", "run"], ["-n", "x", "python"]
    assert conda.unbuffered([*before, *after]) == [*before, "--no-capture-output", *after]
    assert conda.unbuffered(["uv", "run", "conda"]) == ["uv", "run", "conda"]
