"""Curves over time, dollars and logged counters."""

import pytest

from sweeper.errors import SweeperError
from sweeper.model import Reason
from sweeper.report.figures.chart import figure
from sweeper.report.figures.series import DOLLARS, TIME, mean_curve, read_curves
from sweeper.report.figures.view import choose
from sweeper.report.write import write_report
from sweeper.store.jsonl import Appender
from sweeper.store.results import Results
from tests.folders import Writer
from tests.report.sweeps import grid


def log(attempt, rows, resume=None):
    """`rows` are the step and time of each."""
    file = Appender(attempt.metrics)
    if resume:
        file.append({"t": 0, "resume": resume, "from_step": rows[0][0], "latest": {}})
    for step, t in rows:
        file.append({"t": t, "step": step, "values": {"loss": 1 / (1 + step)}})
    size = file.size
    file.close()
    return size


def test_time_and_dollars_go_on_across_a_resume_and_follow_the_sharing(tmp_path):
    writer = Writer(tmp_path, grid(a=[1, 2]), usd_per_hour=3600, metric={"name": "loss"})
    first = writer.attempt(writer.runs[0], [], 10, 40, reason=Reason.NODE_LOST, kept_s=20, progress=0.5)
    offset = log(first, [(0, 10), (1, 20)])
    log(first, [(2, 29)])  # This step is lost.
    log(
        writer.attempt(writer.runs[0], [], 100, 120),
        [(2, 10), (3, 20)],
        {"attempt": first.path.name, "offset": offset},
    )
    writer.attempt(writer.runs[1], [], 110, 130)
    results = Results(writer.finish(at=200))
    curve = read_curves(results)[writer.runs[0].id]
    assert list(curve.at(TIME, curve.steps)) == [10, 20, 30, 40]
    assert list(curve.at(DOLLARS, curve.steps)) == pytest.approx([10, 20, 30, 35])
    assert results.cost.run_usd(writer.runs[0].id) == pytest.approx(35)
    (panel,) = figure(choose(results, "dollars", None, None), read_curves(results)).panels
    assert (panel.x.label, panel.lines[0].x[:4]) == (
        "dollars spent on the run",
        pytest.approx([10, 20, 30, 35]),
    )


@pytest.fixture
def counted(tmp_path):
    writer = Writer(tmp_path, grid(seed=[0, 1]))
    writer.attempt(writer.runs[0], [{"loss": 9.0}, {"tokens": 0, "loss": 8.0}, {"tokens": 20}, {"loss": 4.0}])
    rows = [{"tokens": tokens, "loss": loss} for tokens, loss in [(0, 7.0), (0, 6.0), (10, 4.0), (20, 2.0)]]
    writer.attempt(writer.runs[1], rows)
    return Results(writer.finish())


def test_repeats_are_averaged_at_equal_counts(counted):
    curve = mean_curve(counted.runs, read_curves(counted), "loss", "tokens")
    assert (list(curve.steps), list(curve.mean)) == ([0, 10, 20], [7, 5, 3])


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ("loss", "no counter: it falls"),
        ("tokns", "Did you mean tokens"),
        ("dollars", "cost nothing"),
        ("x", "choices are: step, time, dollars, tokens."),
    ],
)
def test_what_cannot_be_drawn_over_is_refused(counted, over, message):
    with pytest.raises(SweeperError, match=message):
        write_report(counted, over=over)
