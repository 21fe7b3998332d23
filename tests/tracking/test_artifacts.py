import pytest

from sweeper.errors import SweeperError, Unfinished
from sweeper.tracking import artifacts
from tests.folders import Writer
from tests.standins.wandb_server import HANG


@pytest.fixture
def folder(tmp_path):
    return Writer(tmp_path / "my sweep", [{"lr": 1}]).finish()


def test_files_come_back_and_superseded_versions_go(server, folder, tmp_path):
    file, home = tmp_path / "log", tmp_path / "home"
    for text, version in (("old", "v0"), ("new", "v1")):
        file.write_text(text)
        assert artifacts.put(folder, "lease/1", {"runs/a b/é.log": file}, 100, keep=1) == version
    assert artifacts.versions(folder, "lease/1", 100) == ["v1"]
    assert artifacts.get(folder, "lease/1", home, 100) == ["runs/a b/é.log"]
    assert (home / "runs/a b/é.log").read_text() == "new"
    artifacts.delete(folder, "lease/1", 100)
    assert artifacts.get(folder, "lease/1", home, 100) is None
    assert [artifact.state for artifact in server.artifacts.values()] == ["DELETED", "DELETED"]


def test_a_failure_never_passes_for_success_or_for_absence(server, folder, tmp_path, monkeypatch):
    server.fail = {"storage": 403}
    with pytest.raises(Unfinished, match="client failed"):
        artifacts.put(folder, "set", {"file": folder.path / "sweep.json"}, 100)
    server.fail = {"HasArtifact": 500}
    with pytest.raises(Unfinished, match="HTTP 500"):
        artifacts.get(folder, "set", tmp_path, 100)
    server.fail = {"*": HANG}
    with pytest.raises(Unfinished, match="within 1 s"):
        artifacts.versions(folder, "set", 1)
    with monkeypatch.context() as patch, pytest.raises(Unfinished, match="the client died"):
        patch.setattr(artifacts.programs, "command", lambda name: ["false"])
        artifacts.versions(folder, "set", 100)
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(SweeperError, match="wandb login"):
        artifacts.versions(folder, "set", 100)
