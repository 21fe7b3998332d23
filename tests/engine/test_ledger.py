"""When a sweep halts."""

import pytest

from sweeper.engine.ledger import HALT_AFTER, Ledger
from sweeper.engine.messages import Ending, Status
from sweeper.model import Outcome, Reason, Usage
from sweeper.store import steering
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results
from tests.folders import Writer


@pytest.fixture
def writer(tmp_path):
    return Writer(tmp_path / "s", [{"x": x} for x in range(2 * HALT_AFTER)])


def crash(ledger, runs, step):
    for run in runs:
        name, _ = ledger.begin(run, machine="m", gpus=[])
        ledger.end(
            run, Ending(Reason.CRASHED, Status(name, Usage(step=step), None, {}), f"KeyError: {run.id}")
        )
    return ledger


@pytest.mark.parametrize(("furthest", "halts"), [(0, True), (100, True), (101, False)])
def test_it_halts_unless_another_run_has_got_past_the_failure(writer, furthest, halts):
    ledger = crash(Ledger(writer.folder, "s", 0), writer.runs[:HALT_AFTER], step=100)
    assert bool(ledger.halt(furthest)) == halts
    assert bool(ledger.halt(0)) == halts


def test_runs_that_failed_before_do_not_halt_the_untried_ones(writer):
    for run in writer.runs[:HALT_AFTER]:
        writer.attempt(run, [], reason=Reason.CRASHED)
    ledger = crash(Ledger(writer.folder, "s", 0), writer.runs[:HALT_AFTER], step=None)
    assert ledger.halt(0) is None
    assert "all failed the same way" in crash(ledger, writer.runs[HALT_AFTER:], step=None).halt(0)


def test_a_retry_reopens_a_halted_sweep_and_its_runs_do_not_halt_it_again(writer):
    assert steering.draft_retry(Results(writer.folder)) is None
    ledger = crash(Ledger(writer.folder, "s", 0), writer.runs[:HALT_AFTER], step=None)
    assert ledger.halt(0)
    write_json(*steering.draft_retry(Results(writer.folder)))  # while it is still saving
    ledger.finish(Outcome.HALTED)
    assert {run.state for run in Results(writer.folder).runs} == {"waiting"}
    assert crash(Ledger(writer.folder, "s", 0), writer.runs[:HALT_AFTER], step=None).halt(0) is None
    assert [run.state for run in Results(writer.folder).runs].count("failed") == HALT_AFTER
