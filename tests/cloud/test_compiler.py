"""A rented machine that lacks a C compiler gets one, or the user is told."""

import shutil

import pytest

from sweeper.backends.cloud.machine import compiler

# A fresh image has no package lists, and apt-get asks before it installs unless it is given -y.
APT = """#!/bin/sh
case "$*" in
  *update) : >{folder}/lists ;;
  *install\\ -y*gcc*) [ -e {folder}/lists ] && {ln} -s {gcc} {folder}/gcc ;;
  *) exit 100 ;;
esac
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Hide every program but `env`. Return a function that sets the machine up with this apt-get."""
    paths = {name: shutil.which(name) for name in ("gcc", "ln", "env")}
    (tmp_path / "env").symlink_to(paths["env"])
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(compiler.os, "geteuid", lambda: 0)

    def set_up(apt):
        (tmp_path / "apt-get").write_text(apt.format(folder=tmp_path, **paths))
        (tmp_path / "apt-get").chmod(0o755)
        (note := tmp_path / "note").write_text("It has torch 2.11.0 instead.")
        compiler.main(note)
        return note.read_text()

    return set_up


def test_a_missing_compiler_is_installed(machine):
    assert compiler.missing() == ("C compiler", ["gcc", "libc6-dev"])
    assert machine(APT) == "It has torch 2.11.0 instead." and compiler.missing() is None


def test_one_that_cannot_be_installed_is_shown_with_the_fix(machine):
    note = machine("#!/bin/sh\necho 'E: Unable to locate package gcc' >&2; exit 100")
    assert note.startswith("It has torch 2.11.0 instead. The machine has no C compiler")
    assert "Unable to locate package gcc" in note and "an image that has gcc and libc6-dev" in note


def test_pythons_headers_are_needed_too(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler.sysconfig, "get_path", lambda name: str(tmp_path))
    assert compiler.missing() == ("Python.h", [f"python{compiler.sysconfig.get_python_version()}-dev"])
