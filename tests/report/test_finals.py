"""The value that a run counts by, and what the terminal says when it has none."""

import io
from dataclasses import replace

import pytest
from rich.console import Console

import sweeper
from sweeper.cli.live import Watcher
from sweeper.cli.summary import show_best
from sweeper.model import Run
from sweeper.report.ranking.leaderboard import ranked
from sweeper.report.write import write_report
from sweeper.store import grids
from sweeper.store.jsonl import Appender
from sweeper.store.results import Results
from sweeper.tracking import content
from tests.folders import Writer
from tests.report.sweeps import NAN, grid, sweep


def logged(path, curves, **settings):
    writer = Writer(path, grid(lr=range(len(curves))), **settings)
    for run, values in zip(writer.runs, curves, strict=True):
        writer.attempt(run, [{"loss": value} for value in values])
    return Results(writer.finish())


def console():
    return Console(file=io.StringIO(), width=300)


def summary(results):
    show_best(out := console(), results)
    return out.file.getvalue()


@pytest.mark.parametrize(
    ("metric", "values", "title"),
    [
        ({}, [4, 9], "loss"),
        ({"summary": "best"}, [4, 1], "loss (lowest)"),
        ({"summary": "best", "goal": "maximize"}, [10, 9], "loss (highest)"),
        ({"window": 2}, [5, 8], "loss (mean of the last 2)"),
        ({"summary": "best", "window": 2}, [5, 2], "loss (lowest mean of 2)"),
        ({"window": 9}, [20 / 3, 5], "loss (mean of the last 9)"),
        ({"name": "loss.min"}, [4, 1], "loss.min"),
    ],
)
def test_the_summary_holds_in_the_ranking_the_tables_and_wandb(tmp_path, metric, values, title):
    metric = {"name": "loss"} | metric
    results, name = logged(tmp_path, [[10, 6, 4], [1, 3, 7, 9]], metric=metric), metric["name"]
    assert sorted(config.mean for config in ranked(results).configs) == sorted(values)
    assert list(sweeper.load(tmp_path).runs()[name]) == values
    assert [content.summary(results, run)[name] for run in results.runs] == values
    assert title in summary(results)


def test_the_best_value_passes_over_nan_and_the_page_says_what_it_shows(tmp_path):
    results = logged(tmp_path, [[NAN, 2, NAN], [NAN]], metric={"name": "loss", "summary": "best"})
    assert repr([run.metrics["loss"] for run in results.runs]) == "[2, nan]"
    page = write_report(results).page.read_text()
    assert "loss (lowest) of one run" in page and "loss is NaN in 1 run: lr=1." in page


@pytest.mark.parametrize(
    ("metric", "value"), [(None, 1), ({"name": "loss"}, 1), ({"name": "loss", "summary": "last"}, 3)]
)
def test_a_summary_that_the_script_defined_counts_unless_the_sweep_has_its_own(tmp_path, metric, value):
    writer = Writer(tmp_path, [{}], metric=metric)
    attempt = writer.attempt(writer.runs[0], [{"loss": 1}, {"loss": 3}])
    Appender(attempt.wandb).append({"summary": "loss", "kinds": ["min"]})
    assert ranked(Results(writer.finish())).best.mean == value


def test_the_metric_is_taken_from_the_output_if_the_run_logged_only_others(tmp_path):
    writer = Writer(tmp_path, [{}], metric={"name": "acc"})
    attempt = writer.attempt(writer.runs[0], [{"loss": 1}])
    Appender(attempt.printed).append({"t": 0, "step": 0, "values": {"acc": 0.5, "loss": 7, "other": 1}})
    assert Results(writer.finish()).runs[0].metrics == {"loss": 1, "acc": 0.5}


def test_a_constant_is_not_guessed_and_the_names_are_listed(tmp_path):
    results = sweep(tmp_path, grid(a=[1, 2]), lambda a: {"val_loss": 1, "SPS": a, "vocab": 65}, steps=1)
    assert ranked(results).metric is None
    assert "Nothing is ranked" in summary(results) and "sweeper.metric.name=val_loss " in summary(results)


def test_the_terminal_names_the_first_run_without_a_value_and_the_summary_all(tmp_path):
    writer, out = Writer(tmp_path, grid(lr=range(5)), metric={"name": "loss"}), console()
    watcher = Watcher(out, writer.folder)
    for run, row in zip(
        writer.runs, [{"loss": 1}, {"loss": NAN}, {"loss": NAN}, {"acc": 1}, {}], strict=True
    ):
        writer.attempt(run, [row])
    results = watcher.watch(lambda _: True, lambda _: "")
    assert [line for line in out.file.getvalue().splitlines() if line.startswith("loss is")] == [
        "loss is NaN in run lr=1.",
        "loss is missing in run lr=3. It has acc: set sweeper.metric.name to one of those.",
    ]
    assert "loss is NaN in 2 runs: lr=1, lr=2.\nloss is missing in 2 runs: lr=3, lr=4." in summary(results)


def extended(path, asked, loop=True):
    """Both runs finished at 2 epochs, and the slower one at 8 as well."""
    writer = Writer(path, grid(lr=[0.1, 0.2]), metric={"name": "loss"}, identity={"extend": "epochs"})
    for run, epochs in [(writer.runs[0], 2), (writer.runs[1], 2), (writer.runs[0], 8)]:
        rows = [{"loss": (1 - run.params["lr"]) ** (epoch + 1)} for epoch in range(epochs)]
        attempt = writer.attempt(run, rows, extent=epochs)
        if loop:
            Appender(attempt.metrics).append({"t": 0, "loop": epochs, "first": 0, "resumable": True})
    grids.save(
        writer.folder, replace(writer.sweep, runs=tuple(replace(run, extent=asked) for run in writer.runs))
    )
    return Results(writer.finish())


def test_runs_are_compared_at_the_length_that_is_asked_for(tmp_path):
    results = extended(tmp_path, asked=2)
    assert [(c.label, c.summary) for c in ranked(results).configs] == [("lr=0.2", "0.64"), ("lr=0.1", "0.81")]
    assert [len(results.curve(run)) for run in results.runs] == [2, 2]


def test_a_longer_run_is_read_part_way_or_else_shown_with_its_length(tmp_path):
    cut = extended(tmp_path / "a", asked=3)
    assert (ranked(cut).best.summary, list(cut.curve(cut.runs[0]))) == ("0.729", [0, 1, 2])
    assert "Read at epochs=3, part-way through a longer run: lr=0.1 (of 8)." in summary(cut)
    whole = extended(tmp_path / "b", asked=3, loop=False)
    assert list(sweeper.load(tmp_path / "b").runs().epochs) == [8, 3]
    assert "a larger epochs than was asked for: lr=0.1 epochs=8." in summary(whole)


@pytest.mark.parametrize(
    ("later", "column", "values"),
    [
        ({"argv": ("t.py", "--amp")}, "amp", [True, True, False, False]),
        ({"argv": ("t.py", "big")}, "arguments", ["big", "big", "", ""]),
        ({"config": {"lr": 2, "wd": 5}, "params": {"lr": 2}}, "wd", [5, 5, 0, 0]),
    ],
)
def test_with_all_a_column_tells_the_versions_apart(tmp_path, later, column, values):
    writer = Writer(tmp_path, grid(lr=[1], seed=[0, 1]))
    for number, changes in enumerate([{}, later]):
        plain = Run("", {"lr": 1}, {"lr": 1, "wd": 0}, ("t.py",))
        one = replace(plain, **changes)
        runs = [replace(one, id=f"{number}{seed}", params=one.params | {"seed": seed}) for seed in (0, 1)]
        grids.save(writer.folder, replace(writer.sweep, runs=tuple(runs)))
        for run in runs:
            writer.attempt(run, [{"loss": number}])
    frame = sweeper.load(writer.finish().path, all=True).runs()
    assert list(frame.columns) == ["run_id", "state", "lr", "seed", column, "loss", "cost_usd"]
    assert list(frame[column]) == values
