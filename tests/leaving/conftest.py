import os

import pytest


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    umask = os.umask(0o022)
    (root := tmp_path / "outer" / "project").mkdir(parents=True)
    yield root
    os.umask(umask)
