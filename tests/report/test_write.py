import json
import math
import re

import matplotlib
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.errors import SweeperError
from sweeper.model import Reason
from sweeper.report.figures.timeline import timeline
from sweeper.report.listings import cost_lines
from sweeper.report.write import write_report
from sweeper.store import lock
from sweeper.store.cost import LINES, PICO, Cost, Period
from sweeper.store.results import Results
from tests.folders import T0, Writer
from tests.report.sweeps import NAN, grid, search, sweep, troubled

ODD = [None, True, [1, 2], {"k": "$"}, "", "_名\n\ud800", 10**400, 1.5]
EXTREME = [1.7e308, -1.7e308, 5e-324, math.inf, 10**400, 0]
SHAPES = {  # points, final values, steps, and whether there is a figure
    "no runs": ([], None, 1, False),
    "nothing started": (grid(a=[1, 2]), lambda a: None, 1, False),
    "all failed": (grid(a=[1, 2]), lambda a: Reason.CRASHED, 1, False),
    "no metrics": (grid(a=[1, 2]), lambda a: {}, 1, False),
    "only text": (grid(a=[1, 2]), lambda a: {"loss": "low", "list": [1]}, 1, False),
    "all NaN": (grid(a=[1, 2]), lambda a: NAN, 1, False),
    "no axes": ([{}], lambda: 1.0, 3, True),
    "one number": ([{}], lambda: 0, 1, True),
    "odd values": (grid(a=ODD, b=ODD[:6], seed=[0, 1]), lambda a, b, seed: seed, 2, True),
    "extremes": (
        grid(a=[1e-200, 1, 1e200], seed=range(2)),
        lambda a, seed: EXTREME[seed + 2 * (a > 1) + 4 * (a == 1)],
        2,
        True,
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", SHAPES)
def test_any_sweep_gets_a_report(tmp_path, shape):
    points, value, steps, drawn = SHAPES[shape]
    written = write_report(sweep(tmp_path, points, value, steps))
    assert written.page.read_text().rstrip().endswith("</html>")
    assert written.figure == (tmp_path / "report/figure.png" if drawn else None)
    assert (tmp_path / "report/figure.pdf").exists() == drawn


def test_a_search_gets_a_report(tmp_path):
    assert write_report(search(tmp_path)).figure.read_bytes().startswith(b"\x89PNG")


def test_a_new_report_removes_stale_figures_and_leaves_the_users_files(tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):  # as a user's matplotlibrc may say
        write_report(troubled(tmp_path))
    report = tmp_path / "report"
    always = {"index.html", "runs.csv", "curves.csv", "environment.json"}
    always |= {"configs.csv", "configs.md", "configs.tex"}
    pictures = {f"{name}.{suffix}" for name in ("figure", "curves", "heatmap") for suffix in ("png", "pdf")}
    assert {path.name for path in report.iterdir()} == always | pictures
    assert b"/Type3" not in (report / "figure.pdf").read_bytes()
    environment = json.loads((report / "environment.json").read_text())
    last = environment["attempts"][-1]
    assert (len(environment["attempts"]), last["driver"]) == (11, "580.1")
    assert environment["code"][last["code"]]["dirty"]
    assert environment["packages"][last["packages"]]["torch"] == "2.14.1"

    (report / "mine.png").touch()
    write_report(sweep(tmp_path, [], None))
    assert {path.name for path in report.iterdir()} == always | {"mine.png"}


def test_a_report_that_cannot_be_written_says_so(tmp_path):
    results = sweep(tmp_path, [], None)
    (tmp_path / "report").touch()
    with pytest.raises(SweeperError, match="Cannot write the report"):
        write_report(results)


def test_a_misspelt_metric_is_pointed_out(tmp_path):
    written = write_report(sweep(tmp_path, grid(a=[1, 2]), lambda a: 1.0, metric={"name": "los"}))
    assert re.search(r"No run has logged a number as los\..*one of: loss\.", written.page.read_text())


@given(st.lists(st.integers(0, 3 * PICO) | st.integers(0, PICO // 50), min_size=4, max_size=4))
def test_the_rounded_lines_add_up_to_the_rounded_bill(amounts):
    cost = Cost([Period(0, 3600, sum(amounts) / PICO)], dict(zip(LINES, amounts, strict=True)))
    *lines, total = [usd for _, usd, _ in cost_lines(cost)]
    digits = len(total.split(".")[1])
    assert total == f"${cost.usd:.{digits}f}"
    assert sum(int(re.sub(r"\D", "", usd)) for usd in lines) == int(re.sub(r"\D", "", total))
    for usd, amount in zip(lines, amounts, strict=True):
        assert abs(float(usd[1:]) - amount / PICO) <= 10**-digits


def test_the_timeline_stacks_sharers_and_skips_the_time_between_sessions(tmp_path):
    first = Writer(tmp_path, grid(a=[1, 2, 3]), gpus=("0", "1"))
    first.attempt(first.runs[0], [], 1, 6)
    first.attempt(first.runs[1], [], 2, None)
    first.finish(at=10, outcome="error")
    second = Writer(tmp_path, grid(a=[1, 2, 3]), gpus=("0", "1"), t0=T0 + 86400)
    second.attempt(second.runs[2], [], 1, 2, gpus=["0", "1"], reason=Reason.OUT_OF_MEMORY)
    found = timeline(Results(second.finish()))
    assert found.lanes == [("box GPU 0", "NVIDIA A10"), ("box GPU 1", "NVIDIA A10")]
    assert [(bar.label, bar.outcome, bar.start, bar.end, int(bar.middle)) for bar in found.bars] == [
        ("a=1", "done", 1, 6, 0),
        ("a=2", "interrupted", 2, 10, 0),
        ("a=3", "failed", 11, 12, 0),
        ("a=3", "failed", 11, 12, 1),
    ]
    assert found.bars[1].middle - found.bars[0].middle == pytest.approx(found.bars[0].height)


def test_mid_sweep_the_page_says_so_and_crowns_no_running_run(tmp_path):
    writer = Writer(tmp_path, grid(a=[1, 2]))
    writer.attempt(writer.runs[0], [{"loss": 0.0}], end=None)
    with lock.held(writer.folder):
        page = write_report(Results(writer.folder)).page.read_text()
    writer.finish()
    assert "still running (1 running, 1 waiting)" in page
    assert "Best config" not in page


@pytest.mark.parametrize(("kept_s", "mixed"), [(0, False), (0.5, True)])
def test_code_that_crashed_counts_as_mixed_only_if_it_saved_something(tmp_path, kept_s, mixed):
    writer = Writer(tmp_path, [{}])
    writer.attempt(writer.runs[0], [], reason=Reason.CRASHED, kept_s=kept_s, code="broken")
    writer.attempt(writer.runs[0], [], 2, 3, code="fixed")
    assert ("Mixed code" in write_report(Results(writer.finish())).page.read_text()) == mixed
