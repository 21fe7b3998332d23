"""Choosing runs, and `status`, `show`, `stop` and `redo` on folders that no controller is running."""

import json
import math
import re

import pytest

import sweeper
from sweeper.app.selecting import pick, select, sort
from sweeper.cli import steer
from sweeper.cli.show import show
from sweeper.cli.status import status
from sweeper.cli.summary import show_outcome
from sweeper.cli.terminal import console
from sweeper.errors import SweeperError
from sweeper.model import Reason
from sweeper.report.write import write_report
from sweeper.store import lock
from sweeper.store.results import Results
from tests.folders import Writer

POINTS = [
    {"optim.lr": 0.001, "name": "a b", "amp": True},
    {"optim.lr": 0.001, "name": "c,d", "amp": False},
    {"optim.lr": 1, "name": "a b", "amp": True},
    {"optim.lr": 9, "name": "e", "amp": None},
]


@pytest.fixture
def writer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = Writer(tmp_path / "sweeps" / "s", POINTS, usd_per_hour=3600, metric={"name": "loss"})
    writer.attempt(writer.runs[0], [{"loss": 5.0}], end=2, reason=Reason.STOPPED)
    writer.attempt(writer.runs[0], [{"loss": 4.0}, {"loss": 3.0}], start=2, end=66, peak_gpu_bytes=3 << 29)
    writer.attempt(writer.runs[1], [{"loss": math.nan}], start=66, end=70, reason=Reason.CRASHED)
    writer.attempt(writer.runs[2], [{"loss": 0.5}], start=70, end=80)
    return writer


def numbers(runs):
    return [int(run.id) for run in runs]


@pytest.mark.parametrize(
    ("words", "chosen"),
    [
        (["lr=1e-3"], [0, 1]),
        (["optim.lr=1.0"], [2]),
        (["lr=1,9"], [2, 3]),
        (["lr=1", "lr=9"], [2, 3]),
        (["lr=0.001", "amp=true"], [0]),
        (["lr=0.001 name=a b amp=True"], [0]),
        (["name=c,d"], [1]),
        (["amp=null"], [3]),
        (["000000000001", "000000000003"], [1, 3]),
        (["000000000001 lr=0.001"], [1]),
        (["failed", "state=waiting"], [1, 3]),
        (["loss>0.1", "loss<=0.5"], [2]),
        (["loss=nan"], [1]),
        (["lr!=1,9", "time>60"], [0]),
    ],
)
def test_words_choose_runs(writer, words, chosen):
    assert numbers(select(Results(writer.folder), words)) == chosen


@pytest.mark.parametrize(
    "words", [["lr=7"], ["lr=1,7"], ["rl=1"], ["lr=1", "name=e"], ["f00"], [""], ["loss<x"]]
)
def test_a_miss_shows_what_there_is(writer, words):
    with pytest.raises(
        SweeperError, match=r"(?s)No run of s matches.*optim.lr: 0.001, 1, 9.*000000000003  lr=9"
    ):
        select(Results(writer.folder), words)


def test_an_ambiguous_choice_is_refused(writer):
    with pytest.raises(SweeperError, match="4 runs of s match 00"):
        steer.redo("s", ["00"], old_code=False)
    with pytest.raises(SweeperError, match="2 runs of s match lr=0"):
        pick(Results(writer.folder), ["lr=0.001"])
    with pytest.raises(SweeperError, match="Name the runs"):
        steer.redo("s", [], old_code=False)


def test_status_shows_time_and_sorts_and_filters(writer, capsys):
    results = Results(writer.finish(at=90))
    orders = {"loss": [2, 0, 1, 3], "-loss": [0, 2, 1, 3], "-time": [0, 2, 1, 3], "name": [0, 2, 1, 3]}
    assert {key: numbers(sort(results, results.runs, key)) for key in orders} == orders
    with pytest.raises(SweeperError, match="Metrics: loss"):
        sort(results, results.runs, "los")
    status("s", False, False, ["done"], "loss")
    shown = capsys.readouterr().out
    assert re.search(r"done +10s .* 0.5\n.*done +1m 05s .* 3\n\n", shown)
    assert "4 runs (2 done, 1 failed, 1 waiting)" in shown and "It has run for 1m 30s." in shown
    status("s", False, True, ["loss>1"])
    assert [run["seconds"] for run in json.loads(capsys.readouterr().out)["runs"]] == [65]


def test_a_sweep_that_has_just_begun_can_be_sorted_by_its_metric(tmp_path):
    results = Results(Writer(tmp_path / "s", POINTS, metric={"name": "loss"}).finish(outcome="stopped"))
    assert numbers(sort(results, results.runs, "-loss")) == [0, 1, 2, 3]


def test_show_gives_one_run(writer, capsys):
    writer.finish(at=90)
    show("s", ["loss=3"], as_json=False)
    shown = capsys.readouterr().out
    for text in (
        "1m 05s in 2 attempts",
        "100 steps a second",
        "1.5 GiB of GPU",
        "optim.lr: 0.001",
        "train:main",
    ):
        assert text in shown
    assert re.search(r"1-\w+  stopped.*\n  2-\w+  done", shown) and "/metrics.jsonl" in shown
    show("s", ["lr=9"], as_json=True)
    assert json.loads(capsys.readouterr().out)["attempts"] == []


def test_what_is_set_aside_is_kept_and_counts_only_in_the_bill(writer):
    folder = writer.finish(at=90)
    steer.redo("s", ["lr=1"], old_code=False)
    steer.stop_runs("s", ["lr=9"])
    results = Results(folder, all=True)
    assert [run.state for run in results.runs] == ["done", "failed", "waiting", "pruned"]
    assert (results.runs[2].metrics, results.runs[2].attempts, results.history.recovered) == ({}, [], [])
    assert 0.5 not in list(sweeper.load("s").curves().loss)
    assert "0.5" in next(folder.path.glob("set-aside/*/000000000002/*/metrics.jsonl")).read_text()
    cost = results.cost
    assert (cost.usd, cost.line_usd("set_aside"), cost.run_usd(results.runs[2].id)) == (90, 10, 0)
    assert sum(cost.lines.values()) == cost.bill
    assert "Runs that were set aside" in write_report(results).page.read_text()
    show_outcome(console(), results, this_session=False)


@pytest.mark.parametrize("content", ["", "[]", '{"kind": "redo", "runs": "a"}'])
def test_a_damaged_request_is_not_passed_over(writer, content):
    steer.redo("s", ["lr=1"], old_code=False)
    next(writer.folder.requests.iterdir()).write_text(content)
    with pytest.raises(SweeperError, match="is damaged"):
        Results(writer.folder)


def test_a_controller_of_an_earlier_release_is_not_taken_to_have_obeyed(writer):
    with lock.held(writer.folder), pytest.raises(SweeperError, match="another version"):
        steer.stop_runs("s", ["lr=9"])
    assert not writer.folder.requests.exists()
