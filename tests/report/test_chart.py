import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.errors import SweeperError
from sweeper.model import Reason
from sweeper.report.figures import chart
from sweeper.report.figures.heatmap import heat_map
from sweeper.report.figures.scales import scale
from sweeper.report.figures.series import read_curves, thin
from sweeper.report.figures.view import choose
from sweeper.store.results import Results
from tests.folders import Writer
from tests.report.sweeps import NAN, grid, search, sweep


def figure(results, x=None, y=None, group_by=None):
    return chart.figure(choose(results, x, y, group_by), read_curves(results))


def lines(panel):
    """The points of each unbroken line."""
    found = [[]]
    for line in panel.lines:
        for x, y in zip(line.x, line.y, strict=True):
            if math.isnan(x + y):
                found.append([])
            else:
                found[-1].append((x, y))
    return [points for points in found if points]


def test_the_first_numeric_axis_is_x_and_the_others_are_lines(tmp_path):
    points = grid(seed=[0, 1], opt=["a", "b"], width=[64, 1, 8])
    drawn = figure(sweep(tmp_path, points, lambda seed, opt, width: width + 2 * seed + 100 * (opt == "b")))
    (panel,) = drawn.panels
    assert (panel.x.label, panel.x.log, drawn.y.label) == ("width", True, "loss")
    assert lines(panel) == [[(1, 2), (8, 9), (64, 65)], [(1, 102), (8, 109), (64, 165)]]
    assert panel.lines[0].spread[:3] == pytest.approx([2**0.5] * 3)
    assert drawn.legend == [("a", panel.lines[0].colour), ("b", panel.lines[1].colour)]
    assert drawn.caption == "Mean ± standard deviation over 2 seeds."


@pytest.mark.parametrize(
    ("x", "group_by"), [(None, None), (None, ["b"]), ("c", ["a", "b"]), ("b", ["c"]), (None, ["a", "b", "c"])]
)
def test_no_view_averages_over_anything_but_the_repeat_axis(tmp_path, x, group_by):
    points = grid(a=[1, 2], b=[10, 20], c=range(100, 1500, 100), seed=[0, 1])
    results = sweep(tmp_path, points, lambda a, b, c, seed: {"loss": a + b + c + seed}, steps=1)
    drawn = figure(results, x, None, group_by)
    values = sorted(y for panel in drawn.panels for line in lines(panel) for _, y in line)
    assert values == sorted({p["a"] + p["b"] + p["c"] + 0.5 for p in points})
    for line in (line for panel in drawn.panels for line in lines(panel)):
        assert len({x for x, _ in line}) == len(line)


def test_axes_that_group_by_leaves_get_panels(tmp_path):
    drawn = figure(sweep(tmp_path, grid(a=[1, 2], b=[1, 2], c=["x", "y"]), lambda **_: 1.0), group_by=["b"])
    assert ([panel.title for panel in drawn.panels], drawn.legend_title) == (["c=x", "c=y"], "b")


def test_grouping_by_the_repeat_axis_shows_each_run(tmp_path):
    results = sweep(tmp_path, grid(a=[1, 2], seed=[0, 1]), lambda a, seed: a + seed)
    assert lines(figure(results, group_by=["seed"]).panels[0]) == [[(1, 1), (2, 2)], [(1, 2), (2, 3)]]


def test_zipped_axes_make_one_line(tmp_path):
    drawn = figure(sweep(tmp_path, [{"batch": n, "lr": n / 10} for n in (1, 2, 3)], lambda batch, lr: batch))
    assert lines(drawn.panels[0]) == [[(1, 1), (2, 2), (3, 3)]]
    assert "lr" in drawn.caption


def test_a_metric_can_be_x(tmp_path):
    results = sweep(tmp_path, grid(noise=[0, 1], w=[1, 2]), lambda noise, w: {"loss": noise, "size": 7 * w})
    assert lines(figure(results, x="size").panels[0]) == [[(7, 0), (14, 0)], [(7, 1), (14, 1)]]


def test_a_config_with_no_final_value_breaks_its_line_and_is_mentioned(tmp_path):
    finals = {1: [1, 1], 2: [Reason.CRASHED, Reason.STOPPED], 3: [3, NAN]}
    drawn = figure(sweep(tmp_path, grid(a=finals, seed=[0, 1]), lambda a, seed: finals[a][seed]))
    assert lines(drawn.panels[0]) == [[(1, 1)], [(3, 3)]]
    assert "Hollow points" in drawn.caption
    assert "Not drawn: 1 config" in drawn.caption


def test_with_only_seeds_the_figure_is_the_mean_curve_of_finished_runs(tmp_path):
    drawn = figure(sweep(tmp_path, grid(seed=[0, 1, 2]), lambda seed: [0.0, 1.0, Reason.CRASHED][seed]))
    assert lines(drawn.panels[0]) == [[(0, 2), (1, 1.5), (2, 0.5)]]


def test_a_search_is_a_scatter_for_each_axis_without_its_pruned_runs(tmp_path):
    panels = figure(search(tmp_path)).panels
    assert [(p.x.label, p.x.log, p.joined, sum(map(len, lines(p)))) for p in panels] == [
        (axis, axis == "lr", False, 30) for axis in ("lr", "dropout", "opt")
    ]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256], "log"),
        (range(1, 65), "linear"),
        ([0, 0.1, 0.2], "linear"),
        ([0, 1e-5, 1e-4, 1e-3], "slots"),
        ([None, 1, 2], "slots"),
        ([True, False], "slots"),
    ],
)
def test_the_scale_suits_the_values(values, kind):
    found = scale("x", list(values))
    assert ("slots" if found.slots else "log" if found.log else "linear") == kind


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "widht"}, "--x widht is not an axis or a metric of this sweep. Did you mean model.width?"),
        ({"y": "los"}, "--y los is not a metric of this sweep. Did you mean loss?"),
        (
            {"group_by": ["loss"]},
            "--group-by loss is not an axis of this sweep. The choices are: model.width.",
        ),
        ({"x": "width", "group_by": ["model.width"]}, "model.width is both --x and --group-by."),
    ],
)
def test_a_wrong_view_is_refused_with_the_fix(tmp_path, options, message):
    with pytest.raises(SweeperError) as error:
        figure(sweep(tmp_path, grid(**{"model.width": [1, 2]}), lambda **_: 1.0), **options)
    assert str(error.value).startswith(message)


@given(st.integers(500, 5000), st.integers(30, 400), st.floats(0, 1), st.sampled_from([9, -9, NAN, math.inf]))
def test_thinning_keeps_a_spike_wherever_it_is(length, limit, where, spike):
    values = np.random.default_rng(0).random(length) + np.linspace(100, 0, length)
    at = int(where * (length - 1))
    values[at] += 2 * spike
    kept = thin(values, limit)
    assert len(kept) <= limit
    assert {0, at, length - 1} <= set(kept)


def test_the_heat_map_keeps_a_spike_and_leaves_steps_not_reached_blank(tmp_path):
    writer = Writer(tmp_path, grid(width=[2, 1]))
    writer.attempt(writer.runs[0], [{"loss": 7.0 if step == 3001 else 1.0} for step in range(4000)])
    writer.attempt(writer.runs[1], [{"loss": 2.0}] * 10, reason=Reason.STOPPED)
    results = Results(writer.finish())
    heat = heat_map(choose(results, None, None, None), read_curves(results))
    ((_, cells),) = heat.panels
    (row,) = np.flatnonzero(cells[:, 1] == 7)
    assert heat.rows[row][0] <= 3001 <= heat.rows[row][1]
    assert heat.edges[row] < 3002 < heat.edges[row + 1]
    assert len(cells) <= 150
    assert list(cells[:10, 0]) == [2] * 10
    assert np.isnan(cells[10:, 0]).all()


def test_axes_zipped_with_each_other_share_a_legend(tmp_path):
    points = [{"x": x, "batch": n, "lr": n / 10} for x in (1, 2) for n in range(1, 9)]
    drawn = figure(sweep(tmp_path, points, lambda **_: 1.0))
    assert (len(drawn.panels), drawn.legend_title, drawn.legend[0][0]) == (1, "batch, lr", "1, 0.1")
