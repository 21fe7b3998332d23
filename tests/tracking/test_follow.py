"""The real client, following folders into a stand-in server."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from PIL import Image
from wandb.proto import wandb_internal_pb2
from wandb.sdk.internal.datastore import DataStore

from sweeper import tracking
from sweeper.cli import steer
from sweeper.errors import SweeperError, Unfinished
from sweeper.model import Reason
from sweeper.store import lock
from sweeper.store.jsonl import Appender
from sweeper.store.results import Results
from sweeper.tracking import account
from sweeper.tracking.server import Trouble, has_artifact, held
from sweeper.ui.now import wandb_url
from tests.folders import Writer
from tests.standins.wandb_server import HANG, KEY, NULL, Run


def rows(count, scale=1.0):
    return [{"loss": scale / (step + 1)} for step in range(count)]


def wait_for(condition, limit_s=120):
    give_up = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def end(writer, attempt, **ending):
    names = {"run_id": attempt.path.parent.name, "name": attempt.path.name}
    writer.journal.write("end", ended=writer.t0 + 4, **names, **ending)


def followed(folder):
    with tracking.follow(folder) as following:
        return "\n".join(following.finish(200))


def synced(folder):
    said = []
    tracking.sync(folder, said.append)
    return "\n".join(said)


def files_with_the_key(folder):
    return [path for path in folder.path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def offline_runs(folder):
    """Each offline run's name and steps, as `wandb sync` would read them."""
    found = []
    for path in folder.wandb.glob("offline-run-*/*.wandb"):
        store, name, steps = DataStore(), None, []
        store.open_for_scan(str(path))
        while (data := store.scan_data()) is not None:
            record = wandb_internal_pb2.Record.FromString(data)
            name = name or record.run.display_name
            steps += [record.history.step.num] if record.HasField("history") else []
        found.append((name, steps))
    return sorted(found)


def test_a_finished_sweep_arrives_whole(server, tmp_path):
    points = [{"model.width": width, "seed": 0} for width in (1, 2, 3)]
    writer = Writer(tmp_path / "ddd", points, usd_per_hour=3600, metric={"name": "loss"})
    first, second, _ = writer.runs
    writer.attempt(first, rows(5), start=1, end=3, peak_gpu_bytes=7, gpu_use=0.5)
    odd = [{"loss": math.nan, "note": "<b>", "wide": "x" * 2_000_000}]
    writer.attempt(second, odd, start=3, end=4, reason=Reason.CRASHED, message="ValueError: no")
    folder = writer.finish(at=5)
    folder.report.mkdir()
    Image.new("RGB", (4, 4)).save(folder.figure)

    said = followed(folder)

    assert "lacks" not in said
    assert len(server.runs) == 3  # the run that never started has none
    run = server.named("width=1 seed=0")
    assert (run.about["groupName"], run.about["project"]) == ("ddd", "ddd")
    assert run.config == {
        "model": {"width": 1},
        "seed": 0,
        "sweeper": {"run_id": first.id, "setting": "width=1"},
    }
    assert [(row["_step"], row["loss"]) for row in run.history] == [
        (step, 1 / (step + 1)) for step in range(5)
    ]
    facts = {"state": "done", "cost_usd": 2, "gpu_seconds": 2, "peak_gpu_bytes": 7, "gpu_use": 0.5}
    for key, value in (facts | {"card": "NVIDIA A10", "cloud": "local"}).items():
        assert run.summary[f"sweeper/{key}"] == value
    failed = server.named("width=2 seed=0")
    assert (run.ending["exitcode"], failed.ending["exitcode"]) == (0, 1)
    assert (failed.summary["sweeper/state"], failed.summary["sweeper/error"]) == ("failed", "ValueError: no")
    assert math.isnan(failed.history[0]["loss"])
    assert "too large" in failed.history[0]["wide"]

    summary = server.named("ddd summary")
    table = json.loads(summary.files[summary.summary["sweep/results"]["path"]])
    assert [row[table["columns"].index("state")] for row in table["data"]] == ["done", "failed", "waiting"]
    assert summary.files[summary.summary["sweep/figure"]["path"]] == folder.figure.read_bytes()
    assert [row["sweep/spent_usd"] for row in summary.history] == [0, 1, 2, 3, 4, 5]
    ((name, view),) = server.views.items()
    assert f"{server.url}/me/ddd?nw={name[3:-2]}" in said
    assert wandb_url(Results(folder)) == f"{server.url}/me/ddd?nw={name[3:-2]}"
    (run_set,) = json.loads(view["spec"])["section"]["runSets"]
    assert run_set["grouping"] == [{"section": "config", "name": "sweeper.value.setting"}]
    assert not files_with_the_key(folder)


def test_curves_are_live_and_survive_an_outage_and_a_crash(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.2")  # the client's own is 15 s
    writer = Writer(tmp_path / "s", [{"lr": 1}])
    server.stop_pressed = True  # which must not end the following
    (run,) = writer.runs
    first = writer.attempt(run, rows(3), end=None)
    checkpoint = first.metrics.stat().st_size
    with lock.held(writer.folder), tracking.follow(writer.folder) as following:
        wait_for(lambda: server.runs and server.named("lr=1").steps == [0, 1])
        server.fail = {"*": 429}
        log = Appender(first.metrics)
        log.append({"t": 1, "step": 2, "values": {"late": 1}})
        log.append({"t": 1, "step": 3, "values": {"loss": 1 / 4, "late": 1}})
        calls = server.calls["file_stream"]
        end(writer, first, reason="node_lost", state="waiting")
        wait_for(lambda: server.calls["file_stream"] > calls)
        server.fail = {}
        second = writer.attempt(run, [], start=3, end=None)
        log = Appender(second.metrics)
        log.append(
            {"resume": {"attempt": first.path.name, "offset": checkpoint}, "from_step": 3, "latest": {}}
        )
        for step in (3, 4, 5):
            log.append({"t": 1, "step": step, "values": {"loss": 1 / (step + 1)}})
        end(writer, second, reason="done", state="done", step=5)
        writer.finish(at=5)
        said = "\n".join(following.finish(200))

    sent = server.named("lr=1")
    assert (sent.steps, server.rows_received) == (
        [0, 1, 2, 3, 4, 5],
        6 + len(server.named("s summary").steps),
    )
    assert sent.history[2]["late"] == 1
    assert (sent.summary["sweeper/state"], sent.summary["sweeper/attempts"]) == ("done", 2)
    assert "lacks" not in said
    assert "cannot take steps back" not in said


def test_offline_without_a_key_and_then_sync(server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.chdir(tmp_path)
    writer = Writer(tmp_path / "sweeps" / "s", [{"lr": 1}, {"lr": 2}])
    writer.attempt(writer.runs[0], rows(2))
    writer.attempt(writer.runs[1], rows(2), reason=Reason.STOPPED)
    folder = writer.folder
    assert followed(folder) == ""
    assert not server.calls
    with pytest.raises(SweeperError, match="wandb login"):
        synced(folder)

    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert "2 of 2 runs" in synced(folder)
    assert server.named("lr=2").ending["preempting"]

    writer.attempt(writer.runs[1], rows(4, scale=2), start=2, end=3)  # it started over, and went differently
    writer.finish()
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert followed(folder).endswith("W&B is offline. To send this sweep: sweeper sync s")
    assert offline_runs(folder)[:2] == [("lr=1", [0, 1]), ("lr=2", [0, 1, 2, 3])]
    assert all(path.exists() for path in folder.wandb.rglob("*"))
    assert not files_with_the_key(folder)

    folder.wandb.rename(tmp_path / "elsewhere")  # as in a mirror of a rented machine's folder
    said = synced(folder)
    assert "1 of 2 runs" in said
    assert "up to step 1, its curve of lr=2" in said
    again = server.named("lr=2")
    assert (again.steps, again.summary["sweeper/stale_through_step"]) == ([0, 1, 2, 3], 1)
    assert server.rows_received == sum(len(run.steps) for run in server.runs.values())

    server.calls.clear()
    assert "0 of 2 runs" in synced(folder)
    assert set(server.calls) == {"Viewer", "RunResumeStatus", "Views"}


@pytest.fixture
def folder(tmp_path):
    writer = Writer(tmp_path / "s", [{"lr": 1}, {"lr": 2}])
    for run in writer.runs:
        writer.attempt(run, rows(3))
    return writer.finish()


@pytest.mark.parametrize(
    ("fail", "message"),
    [({"file_stream": 400}, "did not take all"), ({"UpsertBucket": 429}, "client failed")],
)
def test_what_the_client_gave_up_on_is_sent_later(server, folder, fail, message):
    server.fail = fail
    with tracking.follow(folder) as following:
        wait_for(lambda: any(message in text for text in following.messages()))
        server.fail = {}
        assert "lacks" not in "".join(following.finish(200))
    assert server.named("lr=1").steps == server.named("lr=2").steps == [0, 1, 2]


def test_a_run_deleted_in_wandb_holds_up_no_other(server, folder):
    server.deleted = {f"{0:012x}-{folder.header()['salt']}": 409}  # which the client retries, unlike 410
    server.fail = {"ArtifactType": 403, "UpsertView2": 403}
    said = synced(folder)
    assert "deleted in W&B" in said
    assert f"{server.url}/me/s/groups/s" in said
    assert server.named("lr=2").steps == [0, 1, 2]
    summary = server.named("s summary")
    assert summary.summary["sweep/results"]["path"] in summary.files
    assert "Traceback" in (folder.wandb / "follower.log").read_text() and not files_with_the_key(folder)


def test_sync_neither_repeats_rows_that_wandb_is_slow_to_show_nor_undoes_newer_results(server, tmp_path):
    writer = Writer(tmp_path / "s", [{"lr": 1}, {"lr": 2}])
    writer.attempt(writer.runs[0], rows(6))
    writer.attempt(writer.runs[1], rows(2), end=None)  # the copy of a rented machine's folder ends here
    names = [f"{run.id}-{writer.folder.header()['salt']}" for run in writer.runs]
    lines = {step: json.dumps({"_step": step, "_sweeper_row": step + 1}) for step in range(4)}
    final = {"sweeper/state": "done", "sweeper/attempts": 1}
    slow = server.runs[names[0]] = Run(lines=dict(lines), cached=(2, {}))
    newer = server.runs[names[1]] = Run(lines=dict(lines), summary=dict(final))
    upsert = server.UpsertBucket
    server.UpsertBucket = lambda given: setattr(slow, "cached", None) or upsert(given)

    assert "more of 1 than this folder" in synced(writer.folder)
    assert [(row["_step"], row["_sweeper_row"]) for row in slow.history] == [(i, i + 1) for i in range(6)]
    assert (newer.summary, len(server.runs)) == (final, 2)


def test_a_failed_question_is_not_taken_for_no(server):
    place, server.fail = account.RunGroup("me", "s", "s", "1"), {"*": NULL}
    for ask in (lambda: held(place, "a"), lambda: has_artifact(place, "t", "a")):
        with pytest.raises(Trouble, match="no, for <key>"):
            ask()


def test_a_logged_error_never_quotes_the_key(server, capsys):
    account.log_error(ValueError(f"bad header {KEY}"))
    assert capsys.readouterr().err == "ValueError: bad header <key>\n"


def test_a_wrong_key_is_named_and_never_shown(server, folder, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "f00d" * 10)
    said = followed(folder)
    assert "refuses the key" in said
    assert "lacks 2 runs" in said
    assert "f00d" not in said
    with pytest.raises(SweeperError, match="refuses the key") as caught:
        synced(folder)
    assert caught.value.exit_status == 2


def test_sync_in_an_outage_is_unfinished(server, folder):
    server.fail = {"*": 503}
    with pytest.raises(Unfinished, match=r"HTTP 503.*sweeper sync"):
        synced(folder)


def gone(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_a_hanging_init_does_not_hold_the_exit(server, folder, monkeypatch):
    monkeypatch.setattr("sweeper.tracking.process._UNNOTICED_S", 0.1)
    said = []
    server.fail = {"UpsertBucket": HANG}
    before = set(psutil.Process().children(recursive=True))
    with tracking.follow(folder) as following:
        wait_for(lambda: server.calls["UpsertBucket"])
        family = set(psutil.Process().children(recursive=True)) - before
        assert "lacks 2 runs" in following.finish(1.1, said.append)[-1]
    assert said == ["The results are saved. Waiting up to 1 s for W&B's client to catch up."]
    assert len(family) == 2
    wait_for(lambda: gone(family), 30)


def test_the_follower_outlives_ctrl_c_but_not_its_controller(server, folder):
    server.fail = {"UpsertBucket": HANG}
    script = (
        "import pathlib, signal, sys, time; from sweeper import tracking; from sweeper.store.folder import Folder\n"
        "signal.signal(signal.SIGINT, lambda *_: print(flush=True))\n"
        "with tracking.follow(Folder(pathlib.Path(sys.argv[1]))): time.sleep(250)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, folder.path], stdout=subprocess.PIPE, start_new_session=True
    ) as controller:
        try:
            wait_for(lambda: server.calls["UpsertBucket"])
            family = psutil.Process(controller.pid).children(recursive=True)
            scratch = family[0].cwd()
            os.killpg(controller.pid, signal.SIGINT)
            controller.stdout.readline()
            assert all(os.getpgid(process.pid) != controller.pid for process in family)
            assert KEY not in "".join(word for process in family for word in process.cmdline())
        finally:
            controller.kill()
    wait_for(lambda: gone(family), 30)
    assert not os.path.exists(scratch)


def test_disabled_starts_nothing(server, tmp_path):
    folder = Writer(tmp_path / "s", [{"lr": 1}], wandb={"mode": "disabled"}).finish()
    assert followed(folder) == ""
    assert not folder.wandb.exists()


@pytest.mark.slow
def test_a_run_that_was_set_aside_does_not_pass_for_the_one_that_replaces_it(server, tmp_path):
    writer = Writer(tmp_path / "s", [{"x": 1}])
    writer.attempt(writer.runs[0], rows(3))
    followed(writer.finish())
    steer.redo(str(writer.folder.path), ["x=1"], old_code=False)
    old = server.named("(set aside) x=1")
    assert (old.about["groupName"], old.about["jobType"]) == ("(set aside) s", "set-aside")
    assert "loss" not in old.summary and old.summary["set_aside/loss"] == 1 / 3

    writer = Writer(tmp_path / "s", [{"x": 1}])
    writer.attempt(writer.runs[0], rows(2, scale=8))
    synced(writer.finish())
    assert [row["loss"] for row in server.named("x=1").history] == [8, 4]
    assert old.steps == [0, 1, 2] and old.summary["sweeper/state"] == "set aside"
