"""A damaged file is reported, and costs no finished run."""

import json

import pytest

from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Ending, Status
from sweeper.model import Reason
from sweeper.report.write import write_report
from sweeper.store import jsonl
from sweeper.store.caveats import caveats
from sweeper.store.results import Results
from tests.folders import Writer


@pytest.fixture
def folder(tmp_path):
    writer = Writer(tmp_path / "s", [{"x": x, "epochs": 2} for x in range(3)], identity={"extend": "epochs"})
    for run in writer.runs:
        attempt = writer.attempt(run, [{"loss": 9}, {"loss": run.params["x"]}], extent=2)
        attempt.config.write_text(json.dumps(run.config))
        jsonl.Appender(attempt.metrics).append({"t": 1, "returned": {}})
    return writer.finish()


def on_lines(event, change):
    return lambda lines: [change(line) if f'"event":"{event}"'.encode() in line else line for line in lines]


DAMAGE = {
    "beginnings zeroed": on_lines("attempt", lambda line: bytes(len(line))),
    "ends cut": on_lines("end", lambda line: line[:40]),
    "a key garbled": on_lines("attempt", lambda line: line.replace(b"run_id", b"ruN_id")),
    "a value garbled": on_lines("end", lambda line: line.replace(b"done", b"dxne")),
    "all noise": lambda lines: [b"\xff\xfe[" * 500, b""],
    "cut short": lambda lines: [*lines[:5], b""],
    "emptied": lambda lines: [],
    "deleted": None,
}


@pytest.mark.parametrize("how", DAMAGE)
def test_finished_runs_outlive_a_damaged_journal(folder, how):
    assert caveats(Results(folder)) == []
    (journal,) = folder.journals.iterdir()
    if damage := DAMAGE[how]:
        journal.write_bytes(b"\n".join(damage(journal.read_bytes().split(b"\n"))))
    else:
        journal.unlink()
    for _ in range(2):  # before and after a controller has started
        results = Results(folder)
        assert [(run.state, run.metrics["loss"]) for run in results.runs] == [("done", x) for x in range(3)]
        assert [[one.extent for one in run.attempts] for run in results.runs] == [[2]] * 3
        assert results.remaining().is_over and len(results.curve(results.runs[0])) == 2
        assert "Times and costs may be incomplete" in caveats(results)[0]
        Ledger(folder, "s", 0).recover()
    assert all(attempt.ended for attempt in results.history.all_attempts())
    if how == "deleted":
        assert "The journal has lost 3 runs" in write_report(results).page.read_text()


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data.replace(b"0.25", b"0.75")])
def test_a_damaged_metrics_log_is_reported(tmp_path, damage):
    writer = Writer(tmp_path / "s", [{"x": 1}])
    ledger, run = Ledger(writer.folder, "s", 0), writer.runs[0]
    name, _ = ledger.begin(run, machine="m", gpus=[])
    log = writer.folder.attempt(run.id, name).metrics
    jsonl.Appender(log).append({"t": 0, "step": 0, "values": {"loss": 0.25}})
    ledger.end(run, Ending(Reason.DONE, Status(name, step=0, metrics={"loss": 0.25})))
    assert caveats(Results(writer.folder)) == []
    log.write_bytes(damage(log.read_bytes()))
    (caveat,) = caveats(Results(writer.folder))
    assert "metrics.jsonl is damaged" in caveat and "x=1" in caveat


def test_a_long_log_is_read_in_batches(tmp_path):
    records = [{"n": n, "text": "x" * (3 << 20 if n == 7 else 500)} for n in range(5000)]
    (tmp_path / "log").write_text("".join(f"{json.dumps(record)}\n" for record in records) + '{"n":')
    batches = list(jsonl.Follower(tmp_path / "log").batches())
    assert [record for batch in batches for record in batch] == records
    assert max(map(len, batches)) < 2500
