"""Several sweeps in one report."""

import pytest

from sweeper.cli.report import report
from sweeper.errors import SweeperError
from sweeper.report.paper import PLAIN
from sweeper.report.ranking.comparison import Comparison
from sweeper.report.ranking.leaderboard import ranked
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results
from tests.folders import Writer
from tests.report.sweeps import grid


@pytest.fixture
def made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def made(name, shift, code="1", seeds=3, wd=0, **settings):
        writer = Writer(tmp_path / "sweeps" / name, grid(lr=[1, 2], wd=[wd], seed=range(seeds)), **settings)
        for run in writer.runs:
            attempt = writer.attempt(run, [{"loss": shift + run.params["lr"] + run.params["seed"] / 100}])
            write_json(attempt.environment, {"code": code, "packages": "p"})
        write_json(writer.folder.code(code), {"files": {"model.py": code, "data.py": "1"}})
        write_json(writer.folder.packages("p"), {"torch": f"2.{code}", "numpy": "2"})
        return Results(writer.finish())

    return made


def test_two_sweeps_are_ranked_together_with_what_differs(made, capsys):
    first, _ = made("a", 0.5), made("b", 0, code="2", wd=0.1, entry="new:main")
    report(["a", "b"], None, None, None, None, False, PLAIN)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "Best of each (lowest, a guess) loss runs",
        "sweep=b lr=1 wd=0.1 1.010 ± 0.010 3",
        "sweep=a lr=1 wd=0 1.510 ± 0.010 3",
        "At 95% confidence, the best of b is better than all of a.",
        "",
        "Differs in a b",
        "config wd 0 0.1",
        "setting sweeper.entry train:main new:main",
        "code model.py 1 2",
        "package torch 2.1 2.2",
        "Figure: sweeps/a/report/vs-b/figure.png",
        "Table: sweeps/a/report/vs-b/configs.tex",
        "Report: sweeps/a/report/vs-b/index.html",
    ]
    assert len((first.folder.report / "vs-b/configs.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize(
    ("shift", "seeds", "verdict"),
    [(0.001, 3, "At 95% confidence, a cannot be told from b."), (9, 1, "Too few runs to say whether a is")],
)
def test_runs_with_the_same_ids_stay_apart_and_no_winner_is_made_up(made, shift, seeds, verdict):
    both = Comparison([made("a", 0, seeds=seeds), made("b", shift, seeds=seeds)])
    assert [config.count for config in ranked(both).configs] == [seeds] * 4
    assert both.verdict(ranked(both)).startswith(verdict) and both.differences() == []


def test_a_metric_that_is_counted_differently_is_pointed_out(made):
    both = Comparison([made("a", 0, metric={"name": "loss", "summary": "best"}), made("b", 0)])
    assert {run.summary for run in both.runs} == {"lowest"}
    assert both.notices(ranked(both)) == [
        "The sweeps count the metric differently: loss (lowest) in a, loss in b. Here it is loss (lowest)."
    ]


def test_a_sweep_is_not_compared_with_itself(made):
    with pytest.raises(SweeperError, match="named twice"):
        Comparison([made("a", 0)] * 2)
