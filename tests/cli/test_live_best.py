"""The best configs in the live view, on folders written by hand."""

import io
import math
from dataclasses import replace

import pytest
from rich.console import Console

from sweeper.cli import live
from sweeper.cli.live import BestSoFar, Watcher, view
from sweeper.cli.summary import show_best
from sweeper.store import grids, jsonl, lock
from sweeper.store.results import Results
from tests.folders import T0, Writer


def beat(writer, **fields):
    beat = {"t": T0 + 9, "doing": None, "seconds_left": None, "attempts": {}, "gpus": []}
    jsonl.write_json(writer.folder.live(writer.journal.session), beat | fields)


def screen(writer, width=100, height=24, footer=""):
    out, best = Console(file=io.StringIO(), width=width), BestSoFar()
    with lock.held(writer.folder):
        best.update(results := Results(writer.folder))
        out.print(view(results, width, height, footer, best))
    return [line.rstrip() for line in out.file.getvalue().splitlines()]


def test_it_ranks_as_the_summary_does_and_not_by_the_luckiest_run(tmp_path):
    points = [{"lr": lr, "seed": seed} for lr in (1, 2, 3, 4) for seed in (0, 1)]
    writer = Writer(tmp_path, points, metric={"name": "score", "goal": "maximize"})
    for run, score in zip(writer.runs, [1, 9, 6, 8, 20, math.nan, 30], strict=False):
        writer.attempt(run, [{"score": score}])
    beat(writer)
    assert screen(writer)[2:] == [
        "Best so far (highest): score, mean ± sd over seed",
        "  7.0 ± 1.4  lr=2",
        "  5.0 ± 5.7  lr=1",
        "  30         lr=4  1 waiting",
        "  20         lr=3  1 NaN",
    ]
    show_best(out := Console(file=io.StringIO(), width=100), Results(writer.folder))
    order = [line.split()[0] for line in out.file.getvalue().splitlines()[1:5]]
    assert order == ["lr=2", "lr=1", "lr=4", "lr=3"]


def test_a_guess_is_marked_and_a_running_run_is_not_ranked(tmp_path):
    writer = Writer(tmp_path, [{"lr": 1}, {"lr": 2}])
    name = writer.attempt(writer.runs[0], [], end=None).path.name
    beat(writer, attempts={writer.runs[0].id: {"name": name, "step": 0, "metrics": {"val_acc": 0.9}}})
    assert screen(writer)[-1] == "Best so far (highest, a guess): val_acc, none yet"
    writer.attempt(writer.runs[1], [{"val_acc": 0.5}])
    assert screen(writer)[-2:] == ["Best so far (highest, a guess): val_acc", "  0.5  lr=2"]


def test_a_search_with_several_objectives_shows_its_front(tmp_path):
    writer = Writer(tmp_path, [{"w": w} for w in range(4)], metric={"name": "loss"})
    objectives = [{"name": "loss", "goal": "minimize"}, {"name": "speed", "goal": "maximize"}]
    grids.save(writer.folder, replace(writer.sweep, goals={"objectives": objectives}))
    for run, (loss, speed) in zip(writer.runs, [(1, 10), (2, 200), (3, 5)], strict=False):
        writer.attempt(run, [{"loss": loss, "speed": speed}])
    beat(writer)
    assert screen(writer)[2:] == [
        "Front so far: loss (lowest), speed (highest)",
        "  1  10   w=0",
        "  2  200  w=1",
    ]


@pytest.mark.parametrize(("width", "height"), [(200, 60), (80, 24), (50, 12), (40, 10), (12, 4)])
def test_a_fleet_fits_any_terminal_and_keeps_its_money_and_its_best(tmp_path, width, height):
    writer = Writer(tmp_path, [{"name": f"[red]\x1b[2J{'長' * 60}{at}"} for at in range(40)])
    attempts = {}
    for at, run in enumerate(writer.runs):
        name = writer.attempt(run, [{"loss": 0.1234 + at}], end=2 if at < 10 else None).path.name
        attempts |= {run.id: {"name": name, "step": 0, "metrics": {}}} if at >= 10 else {}
    gpu = {"machine": "m", "card": "A10", "memory_bytes": 1, "used_bytes": 0, "use": None, "watts": None}
    beat(writer, attempts=attempts, gpus=[gpu | {"id": str(at)} for at in range(16)])
    lines = screen(writer, width, height, "Spent $1.00" + "\n  a machine" * 16)
    assert len(lines) < height and "Spent $1.00" in lines
    if height >= 10:
        heading = lines.index("Best so far (lowest, a guess): loss")
        assert lines[heading + 1].startswith(r"  0.1234  name=[red]\x1b[2J長")


def test_it_ranks_again_only_when_a_run_has_changed_and_the_rest_is_over(tmp_path, monkeypatch):
    writer, best = Writer(tmp_path, [{"lr": 1}, {"lr": 2}], metric={"name": "loss"}), BestSoFar()

    def look(rest):
        monkeypatch.setattr(live, "_REST_PER_RANKING", rest)
        best.update(Results(writer.folder))
        return best.leaders

    first = look(0)
    assert look(0) is first
    writer.attempt(writer.runs[0], [{"loss": 2}])
    assert [row.label for row in look(1e9).rows] == ["lr=1"]
    writer.attempt(writer.runs[1], [{"loss": 1}])
    assert [row.label for row in look(0).rows] == ["lr=1"]


def test_a_log_gets_the_best_with_each_line_of_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "_PLAIN_EVERY_S", -1)
    writer, out = Writer(tmp_path, [{"lr": 1}, {"lr": 2}]), Console(file=io.StringIO(), width=1000)
    writer.attempt(writer.runs[0], [{"loss": 0.5}])
    with lock.held(writer.folder):
        Watcher(out, writer.folder).watch(lambda _: True, lambda _: "")
    assert out.file.getvalue().splitlines()[-1] == "Best so far (lowest, a guess): loss: 0.5  lr=1"


@pytest.mark.parametrize(("left_s", "times"), [(None, 0), (2, 0), (600, 1)])
def test_why_nothing_is_ranked_is_left_to_a_summary_that_is_near(tmp_path, left_s, times):
    writer, out = Writer(tmp_path, [{"x": 1}, {"x": 2}]), Console(file=io.StringIO(), width=1000)
    writer.attempt(writer.runs[0], [{"foo": 1, "bar": 2}])
    beat(writer, seconds_left=left_s)
    with lock.held(writer.folder):
        Watcher(out, writer.folder).watch(lambda _: True, lambda _: "")
    assert out.file.getvalue().count("Nothing is ranked") == times
