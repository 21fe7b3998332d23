"""The columns, digits and rows of the paper's table."""

import pytest

from sweeper.errors import SweeperError
from sweeper.model import Reason
from sweeper.report.paper import TableStyle, paper_table
from sweeper.report.ranking.leaderboard import ranked
from tests.project import Project
from tests.report.sweeps import NAN, grid, sweep


def table(results, *columns, **style):
    return paper_table(results, ranked(results), "", TableStyle(columns, **style))


@pytest.fixture
def results(tmp_path):
    def final(lr, seed, **_):
        if lr > 3:
            return {4: Reason.PRUNED, 5: Reason.CRASHED, 6: None}[lr]
        return {"loss": lr + seed * lr / 50, "trees": 1500 * lr, "runs": 7}

    points = grid(lr=[3, 1, 2, 4, 5, 6], **{"model.depth": [8]}, seed=[0, 1])
    return sweep(tmp_path / "sweeps/s", points, final)


def test_configs_without_a_result_are_counted_and_left_out(results):
    made = table(results)
    assert [row[0] for row in made.rows] == ["1", "2", "3"]
    assert "note" not in made.header and "Left out: 3 configs without a result." in made.notes


def test_columns_digits_and_top(results):
    made = table(results, "trees", "loss", digits=1, top=2)
    assert made.header == ["lr", "model.depth", "trees", "loss"]
    assert made.rows == [["1", "8", "1,500", "1.0 ± 0.0"], ["2", "8", "3,000", "2.0 ± 0.0"]]
    assert made.bold == (0, 3)
    assert {"The best 2 of 3 configs.", "Mean ± standard deviation over seed (2 runs)."} <= set(made.notes)


def test_named_axes_replace_the_others_and_a_metric_keeps_its_name(results):
    made = table(results, "depth", "runs", "table.runs", "steps")
    assert (made.header, made.rows[0]) == (["model.depth", "runs", "runs", "steps"], ["8", "7", "2", "3"])
    assert made.bold is None


def test_a_wrong_column_and_a_top_without_a_ranking_are_refused(results, tmp_path):
    with pytest.raises(SweeperError, match="Did you mean trees"):
        table(results, "tree")
    with pytest.raises(SweeperError, match="--top needs a metric"):
        table(sweep(tmp_path / "t", grid(a=[1, 2]), lambda a: {"foo": a, "bar": -a}, steps=1), top=1)


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        ([0.1, 0.25, 12.0], ["0.10", "0.25", "12.00"]),
        ([0.000123456, 0.123456, 0.98765], ["0.00012", "0.12346", "0.98765"]),
        ([0.5, 0.50001], ["0.5000", "0.5000"]),
        ([1200, 35000], ["1,200", "35,000"]),
        ([1.5e-9, 2.25e-7], ["1.500e-09", "2.250e-07"]),
        ([0.25, 0.5, 3e9, NAN], ["0.25", "0.50", "3.0e+09", "NaN"]),
    ],
)
def test_a_column_has_one_precision(tmp_path, values, cells):
    made = table(sweep(tmp_path, grid(a=range(len(values))), lambda a: values[a]), "loss")
    assert [row[1] for row in made.rows] == cells
    assert "e$-$" not in made.latex().decode()


@pytest.mark.slow
def test_the_command_takes_them(results, tmp_path):
    Project(tmp_path).sweeper("report", "s", "--columns", "lr,loss", "--digits", "2", "--top", "1")
    lines = (results.folder.report / "configs.md").read_text().splitlines()
    assert lines[:4] == ["| lr | loss |", "| --- | --: |", "| 1 | **1.01 ± 0.01** |", ""]
