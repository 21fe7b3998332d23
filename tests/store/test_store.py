import errno
import os
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweeper.errors import SweeperError
from sweeper.model import Reason
from sweeper.project.scan import project_files
from sweeper.store import grids, jsonl, leases, lock
from sweeper.store.folder import Folder
from sweeper.store.placeholders import Redactor
from sweeper.store.results import Results
from tests.folders import Writer


def test_a_torn_line_is_ignored_until_it_is_whole(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b'{"a":1}\n\0\0damaged\n{"b":')
    follower = jsonl.Follower(path)
    assert follower.read() == [{"a": 1}]
    path.write_bytes(path.read_bytes() + b"2}\n")
    assert follower.read() == [{"b": 2}]


def test_a_write_that_fills_the_disk_leaves_no_partial_line(tmp_path, monkeypatch):
    log, write, calls = jsonl.Appender(tmp_path / "log"), os.write, []
    log.append({"a": 1})

    def fills(fd, data):
        if calls:
            raise OSError(errno.ENOSPC, "full")
        calls.append(1)
        return write(fd, data[:3])

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(os, "write", fills)
        log.append({"b": 2})
    log.append({"c": 3})
    assert jsonl.read(tmp_path / "log") == [{"a": 1}, {"c": 3}]


def test_a_saved_sweep_loads_equal_and_is_not_saved_twice(tmp_path):
    writer = Writer(tmp_path / "s", [{"model.width": 1}, {"model.width": 2}], timeout="90s")
    grids.save(writer.folder, writer.sweep)
    assert len(grids.paths(writer.folder)) == 1
    assert grids.load(writer.folder) == writer.sweep


def test_attempts_of_a_killed_controller_are_waiting_unless_they_had_returned(tmp_path):
    writer = Writer(tmp_path / "s", [{"a": 1}, {"a": 2}])
    writer.attempt(writer.runs[0], [{"loss": 3}], end=None)
    jsonl.Appender(writer.attempt(writer.runs[1], [{"loss": 2}], end=None).metrics).append(
        {"t": 1, "returned": {}}
    )
    results = Results(writer.folder)
    assert results.state == "stopped"
    assert [(run.state, run.metrics) for run in results.runs] == [
        ("waiting", {"loss": 3}),
        ("done", {"loss": 2}),
    ]
    with lock.held(writer.folder):
        assert Results(writer.folder).state == "running"
        with pytest.raises(lock.AlreadyRunning), lock.held(writer.folder):
            pass


def test_lowering_an_extension_that_was_stopped_leaves_the_run_done_with_its_own_results(tmp_path):
    writer = Writer(tmp_path / "s", [{"a": 1}])
    (run,) = writer.runs
    writer.attempt(run, [{"loss": 2}], extent=1)
    writer.attempt(run, [{"loss": 2}, {"loss": 9}], reason=Reason.STOPPED, extent=5, progress=0.4)
    results = Results(writer.finish())
    lowered, raised = (results.result(replace(run, extent=extent)) for extent in (1, 5))
    assert (lowered.state, lowered.metrics, results.curve(lowered)) == ("done", {"loss": 2}, {0: {"loss": 2}})
    assert (raised.state, raised.metrics) == ("waiting", {"loss": 9})


def test_an_attempt_that_died_before_it_resumed_does_not_hide_the_curve(tmp_path):
    writer = Writer(tmp_path / "s", [{"a": 1}])
    writer.attempt(writer.runs[0], [{"loss": 3}, {"loss": 2}], reason=Reason.STOPPED, progress=0.5)
    writer.attempt(writer.runs[0], [{"parameters": 10}], reason=Reason.CRASHED)
    results = Results(writer.finish())
    (run,) = results.runs
    assert (run.state, run.metrics, len(results.curve(run))) == ("failed", {"loss": 2}, 2)


def test_a_newer_format_and_a_strangers_folder_are_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(SweeperError, match="is not a sweep and is not empty"):
        Folder(tmp_path).create()
    (tmp_path / "sweep.json").write_text('{"format": 99}')
    with pytest.raises(SweeperError, match="Upgrade sweeper"):
        Folder.find(tmp_path)


def test_cost_is_split_moment_by_moment(tmp_path):
    writer = Writer(
        tmp_path / "s", [{"a": 1}, {"a": 2}], gpus=("0", "1"), usd_per_hour=7200
    )  # $1 a GPU-second
    first, second = writer.runs
    writer.attempt(first, [], start=1, end=9)
    writer.attempt(second, [], start=5, end=9, reason=Reason.NODE_LOST, kept_s=2)
    writer.attempt(second, [], start=9, end=10, gpus=["1"])
    cost = Results(writer.finish(at=11)).cost
    assert {line: cost.line_usd(line) for line in cost.lines} == {
        "runs": 8,
        "setup": 2,
        "idle": 11,
        "lost": 1,
    }
    assert (cost.run_usd(first.id), cost.run_usd(second.id), cost.usd) == (6, 2, 22)
    assert cost.gpu_seconds == {first.id: 6, second.id: 2}


moments = st.floats(-5, 120)
attempts = st.tuples(
    st.integers(0, 3),
    moments,
    st.none() | moments,
    st.sets(st.sampled_from("012")),
    st.sampled_from(Reason),
    moments,
)


@given(st.lists(attempts, max_size=12), st.floats(0, 99), st.integers(0, 3), st.floats(0, 120))
def test_the_cost_lines_add_up_to_the_bill_exactly(tmp_path_factory, attempts, rate, gpus, end):
    path = tmp_path_factory.mktemp("cost") / "s"
    writer = Writer(path, [{"a": n} for n in range(4)], gpus="012"[:gpus], usd_per_hour=rate)
    for run, start, stop, cards, reason, kept_s in attempts:
        writer.attempt(writer.runs[run], [], start, stop, sorted(cards), reason, kept_s=kept_s)
    results = Results(writer.finish(at=end))
    cost = results.cost
    assert sum(cost.lines.values()) == cost.bill
    assert sum(cost.by_run.values()) == cost.lines["runs"]
    assert min(*cost.lines.values(), *cost.by_run.values()) >= 0
    session = results.history.session
    assert cost.usd == pytest.approx((session.last_seen - session.started) * rate / 3600, abs=1e-9)


@given(st.lists(st.integers(0, 60), max_size=6))
def test_a_secret_is_redacted_wherever_the_stream_is_cut(cuts):
    redactor = Redactor(
        ["DB"], {"DB": "hunter2222", "HF_TOKEN": "hf_0123456789ab", "TOKENIZERS": "a-long-harmless-one"}
    )
    data = b"x hunter2222 hunter hf_0123456789ab a-long-harmless-one hunt"
    edges = sorted({0, len(data), *cuts})
    pieces = [data[start:end] for start, end in zip(edges, [*edges[1:], None], strict=True)]
    assert (
        b"".join(map(redactor.stream, pieces))
        == b"x <secret:DB> hunter <secret:HF_TOKEN> a-long-harmless-one hunt"
    )


def test_only_the_projects_own_files_may_leave(tmp_path):
    sent = [".gitignore", ".skyignore", "conf/a.yaml", "sub/.gitignore", "sub/keep.log", "train.py"]
    kept = [
        "data/x",
        "a.log",
        "big.bin",
        ".env",
        "k.pem",
        ".ssh/id",
        ".git/HEAD",
        "sweeps/s/x",
        "env/pyvenv.cfg",
    ]
    root = tmp_path / "project"
    for name in (*sent, *kept, "elsewhere/sweep.json", "elsewhere/grids/1", "../outside"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / ".gitignore").write_bytes(b"\xef\xbb\xbfdata/\r\n*.log\r\n")
    (root / ".skyignore").write_text("big.bin\n!.env\n", encoding="utf-16")
    (root / "sub/.gitignore").write_text("!keep.log\n")
    (root / "link").symlink_to(tmp_path / "outside")
    (root / "innocent").symlink_to(root / ".env")
    assert sorted(map(str, project_files(root))) == sent


@pytest.mark.parametrize("torn", [b'{"b":', b'{"b":"x', b'{"b":[1', b"\0\0\0", '{"b":"é'.encode()[:-1]])
def test_a_record_appended_after_a_torn_line_is_read_and_no_earlier_byte_moves(tmp_path, torn):
    path, before = tmp_path / "log", b'{"a":1}\n' + torn
    path.write_bytes(before)
    follower, log = jsonl.Follower(path), jsonl.Appender(path)
    assert follower.read() == [{"a": 1}]
    log.append({"c": 3})
    offset = log.size
    log.append({"d": 4})
    assert follower.read() == [{"c": 3}, {"d": 4}]
    assert jsonl.read(path, up_to=offset) == [{"a": 1}, {"c": 3}]
    assert path.read_bytes() == before + b'\n{"c":3}\n{"d":4}\n'


def test_a_lease_event_after_a_torn_line_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = Folder(tmp_path / "s")
    offer = {"cloud": "lambda", "region": "r", "instance": "i", "card": None, "gpus": 0, "usd_per_hour": 1.0}
    offer |= {"gpu_memory_gib": 0, "cores": 2, "memory_gib": 4, "disk_gib": 9, "machines": 1, "spot": False}
    terms = {"limit": 9e9, "boot_by": 9e9, "setup_s": 1, "results": "laptop", "checkpoints_every_s": 1}
    lease = leases.order("one", folder, offer=offer, **terms)
    leases.report(folder, lease.id, "alive")
    for path in (*leases.user_dir().glob("leases/*"), folder.lease_report(lease.id)):
        path.write_bytes(path.read_bytes() + b'{"event":"laun')
    leases.report(folder, lease.id, "ended", why="")
    lease = leases.write(lease, "released", exact=True, reason="down")
    assert lease.released and lease.machine.ended
