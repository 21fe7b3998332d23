import csv
import io

import pandas as pd

import sweeper
from sweeper.model import Reason
from sweeper.report.figures.series import read_curves
from sweeper.report.ranking.leaderboard import ranked
from sweeper.report.tables import curves_table, runs_table
from tests.folders import Writer
from tests.report.sweeps import NAN, grid, sweep


def rows(table):
    return list(csv.reader(io.StringIO(table.csv().decode(), newline="")))


def test_only_a_finished_run_has_final_metrics(tmp_path):
    finals = [0.5, Reason.CRASHED, Reason.PRUNED, Reason.STOPPED, None]
    points = grid(**{"model.width": range(5)})
    sweep(tmp_path, points, lambda **params: finals[params["model.width"]], usd_per_hour=3600)
    runs = sweeper.load(tmp_path).runs()
    assert list(runs.columns) == ["run_id", "state", "model.width", "loss", "cost_usd"]
    assert list(runs.state) == ["done", "failed", "pruned", "waiting", "waiting"]
    assert list(runs.loss.dropna()) == [0.5]
    assert list(runs.cost_usd) == [1, 1, 1, 0, 0]


def test_curves_have_a_row_per_run_and_step(tmp_path):
    writer = Writer(tmp_path, grid(a=[[1, 2], None, "never"]))
    writer.attempt(writer.runs[0], [{"loss": 1.0, "n": 2**60 + 1}, {"note": "x", "n": 0}])
    writer.attempt(writer.runs[1], [{"loss": 3.0, "n": 1}], reason=Reason.CRASHED)
    writer.finish()
    curves = sweeper.load(tmp_path).curves()
    assert list(curves.columns) == ["run_id", "step", "a", "loss", "n", "note"]
    assert list(curves.step) == [0, 1, 0]
    assert list(curves.a) == [[1, 2], [1, 2], None]
    assert list(curves.n) == [2**60 + 1, 0, 1]
    assert list(curves.loss.fillna(-1)) == [1, -1, 3]


def test_a_sweep_with_nothing_done_loads(tmp_path):
    sweep(tmp_path, grid(a=[1, 2]), lambda a: None)
    loaded = sweeper.load(tmp_path)
    assert (loaded.runs().shape, loaded.curves().shape) == ((2, 4), (0, 3))


def test_a_name_that_is_taken_gets_a_prefix(tmp_path):
    metrics = {"step": 1, "lr": 2, "metric.lr": 3, "cost_usd": 4}
    sweep(tmp_path, [{"state": "CA", "lr": 0.1}], lambda **_: metrics, steps=1)
    loaded = sweeper.load(tmp_path)
    own = {"config.state": "CA", "lr": 0.1, "metric.step": 1, "metric.metric.lr": 2, "metric.lr": 3}
    own |= {"run_id": "0" * 12, "metric.cost_usd": 4}
    assert loaded.runs().to_dict("records") == [own | {"state": "done", "cost_usd": 0}]
    assert loaded.curves().to_dict("records") == [own | {"step": 0}]


def test_the_csv_files_hold_what_load_returns(tmp_path):
    results = sweep(tmp_path, grid(a=[1, 2, 3], b=['x,\n"é']), lambda a, b: [1 / 3, NAN, None][a - 1])
    loaded = sweeper.load(tmp_path)
    tables = runs_table(results, ranked(results)), curves_table(results, read_curves(results))
    for table, frame in zip(tables, (loaded.runs(), loaded.curves()), strict=True):
        pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(table.csv()), dtype={"run_id": str}), frame)
    assert [row[-2] for row in rows(runs_table(results, ranked(results)))] == ["loss", repr(1 / 3), "nan", ""]


def test_text_is_no_formula_in_a_spreadsheet(tmp_path):
    values = ["=1+1", "+x", "-x", "@x", "\t=x", " =x", "a=b", -1]
    results = sweep(tmp_path, grid(**{"=key": values}), lambda **_: {"@m": "=2"}, steps=1)
    for table in (runs_table(results, ranked(results)), curves_table(results, read_curves(results))):
        header, *body = rows(table)
        assert header[2:4] == ["'=key", "'@m"]
        assert [row[2] for row in body] == [f"'{value}" for value in values[:6]] + ["a=b", "-1"]
        assert {row[3] for row in body} == {"'=2"}
    assert list(sweeper.load(tmp_path).runs()["=key"]) == values
