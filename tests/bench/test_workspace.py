"""A bench on this machine runs in a copy of the project."""

from pathlib import Path

import pytest

from sweeper.bench import workspace
from sweeper.model import ROOT, Run, Sweep
from sweeper.settings import Settings


def test_the_copy_has_what_runs_read_and_takes_what_they_write(tmp_path, monkeypatch):
    root = tmp_path / "project"
    files = {"out/best.pt": "model", "../data/x": "beside", ".venv/pyvenv.cfg": "", "big": "x" * 99}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "latest").symlink_to(root / "out")
    monkeypatch.setattr(workspace, "MOST_BYTES", 50)
    run = Run("r", {}, {"out": f"{root}/out", "other": "/elsewhere"}, ("x", f"--out={root}/out"))
    with workspace.in_a_copy(Sweep("s", "s.yaml", root, Settings(), (), (run,))) as (moved, linked):
        assert {name: (moved.root / name).read_text() for name in files} == files
        assert linked == [Path("big")] and (moved.root / ".venv").is_symlink()
        assert moved.runs[0].config == {"out": f"{ROOT}/out", "other": "/elsewhere"}
        assert moved.runs[0].argv == ("x", f"--out={ROOT}/out")
        (moved.root / "latest" / "best.pt").write_text("half trained")
    assert {name: (root / name).read_text() for name in files} == files and not moved.root.exists()


@pytest.mark.slow
def test_a_bench_leaves_the_projects_files_as_they_were(project):
    project.code("""
        from pathlib import Path
        def main(cfg):
            assert Path("data.txt").read_text() == "data"
            Path("model.pt").write_text("bench")
            Path(__file__).with_name("last.ckpt").write_text("bench")
    """)
    project.config({"x": 1})
    project.code("data", "data.txt")
    project.code("trained", "model.pt")
    [row] = project.json("bench", "s.yaml", "--local")["rows"]
    assert row["status"] == "finished"
    assert (project.path / "model.pt").read_text() == "trained"
    assert not list(project.path.rglob("last.ckpt"))
    assert project.json("plan", "s.yaml")["estimate"]["basis"] == "measured"
