"""Workers that share a disk do not spoil each other's results either."""

from sweeper.model import Outcome
from tests.engine.test_clashes import HELPERS
from tests.workers.rig import Team


def test_workers_take_turns_once_their_runs_read_the_same_file(project, monkeypatch):
    project.code(HELPERS, "helpers.py")
    project.code("""
        from helpers import *
        def main(cfg):
            Path("best").write_text(str(cfg.x))
            meet("saved", 2)
            return int(Path("best").read_text())
    """)
    one_each = {"cpus": 1, "per_gpu": 1, "gpus": 0}
    project.config({"x": 0}, grid={"x": [1, 2, 3]}, retries=0, resources=one_each)
    team = Team(project, monkeypatch)
    try:
        start = team.prepare()
        assert [one.result() for one in (team.add(start), team.add(start))] == [Outcome.FINISHED] * 2
    finally:
        team.close()
    assert {x: run.metrics["result"] for x, run in project.by("x").items()} == {1: 1, 2: 2, 3: 3}
    assert any("one at a time" in note.text for note in project.results().history.notes)
