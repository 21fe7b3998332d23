"""Messages, through the real Apprise to a server on loopback."""

import signal
from contextlib import chdir

import pytest

from sweeper import notify
from sweeper.config import load_sweep
from sweeper.errors import SweeperError
from sweeper.model import Reason
from sweeper.project import code_version, snapshot
from sweeper.store import grids
from sweeper.store.journal import Journal
from sweeper.worker import notifier
from tests.folders import T0, Writer
from tests.project import wait_for
from tests.report.sweeps import grid
from tests.standins.inbox import TOKEN, Inbox

URL = f"json://127.0.0.1:9/{TOKEN}?a=1,2"


@pytest.fixture
def inbox():
    with Inbox() as server:
        yield server


def load(project, *overrides):
    with chdir(project.path):
        return load_sweep("s.yaml", overrides)


def leaks(folder):
    files = {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}
    files |= {
        name: data for path in folder.path.glob("code/*.zip") for name, data in snapshot.read(path).items()
    }
    return [name for name, data in files.items() if TOKEN.encode() in data]


@pytest.mark.parametrize(
    ("written", "overrides"),
    [
        (URL, []),
        (["${oc.env:PLAIN}", None], []),
        ("${oc.env:MY_WEBHOOK}", []),
        (None, [f"sweeper.notify={URL}"]),
    ],
)
def test_however_the_url_is_given_it_is_not_stored_and_changes_no_id(
    project, monkeypatch, written, overrides
):
    monkeypatch.setenv("PLAIN", URL)
    if written == "${oc.env:MY_WEBHOOK}":
        monkeypatch.setenv("MY_WEBHOOK", URL)
    project.code("def main(cfg): pass")
    values = {"lr": 1, "base": "s.yaml"}  # It names the file, which so would be frozen with the code.
    search = {"grid": {"lr": "interval(0,1)"}, "search": {"runs": 2}, "metric": {"name": "loss"}}
    project.config(values, **search)
    plain = load(project)
    project.config(values, notify=written, **search)
    sweep = load(project, *overrides)
    assert notify.variables(sweep.settings) == {"SWEEPER_NOTIFY_1": URL}
    assert (sweep.space, sweep.secrets) == (plain.space, ()) and TOKEN not in repr(sweep)
    code_version.store(sweep, project.folder)
    grids.save(project.folder, sweep)
    assert leaks(project.folder) == []


@pytest.mark.parametrize(
    ("values", "written", "overrides", "message"),
    [
        ({}, f"slak://{TOKEN}", [], "s.yaml: sweeper.notify: Apprise cannot use it"),
        ({}, [URL, {"url": URL}], [], "Apprise cannot use URL 2"),
        ({}, "${oc.env:NOT_SET}", [], r"reads \$NOT_SET, which is not set"),
        ({"hook": URL}, "${hook}", [], "another key holds it too"),
        ({}, None, [f"sweeper.notify=[{URL}]"], "cannot read 'sweeper.notify=URL'"),
    ],
)
def test_a_mistake_is_named_without_the_url(project, values, written, overrides, message):
    project.code("def main(cfg): pass")
    project.config(values, notify=written)
    with pytest.raises(SweeperError, match=message) as caught:
        load(project, *overrides)
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    "written",
    [f" {URL}", f"\n    - ${{oc.env:HOME}}\n    # ours\n    - '{URL}'", f" ${{oc.env:UNSET,'{URL}'}}"],
)
def test_a_url_in_a_file_that_the_runs_read_is_not_stored_even_if_it_is_overridden(project, written):
    project.code("def main(cfg): pass")
    config = "base: s.yaml\nnotify: https://their.own\nsweeper:\n  entry: job:main\n  notify:{}\n"
    project.code(config.format(written), "s.yaml")
    code_version.store(load(project, "sweeper.notify=null"), project.folder)
    assert leaks(project.folder) == []

    project.code("import hydra\n@hydra.main(config_path='.', config_name='s')\ndef main(cfg): pass")
    config = config.replace("entry: job:main", "command: [python, job.py]")
    project.code(config.format(written), "s.yaml")
    with pytest.raises(SweeperError, match=r"s\.yaml: sweeper\.notify is a secret, and your Hydra app"):
        load(project, "sweeper.notify=null")
    project.code(config.format(" ${oc.env:UNSET,null}  # such as ntfys://topic"), "s.yaml")
    assert "s.yaml" in snapshot.read(
        project.folder.snapshot(code_version.store(load(project), project.folder))
    )


def followed(writer, *steps):
    """Follow a sweep that takes one of these steps before each look. Its controller dies after the last."""
    left, sent = list(steps), []

    def is_alive():
        return bool(left) and (left.pop(0)(), True)[1]

    notifier.follow(writer.folder, writer.journal.session, is_alive, lambda *message: sent.append(message))
    return sent


@pytest.fixture
def writer(tmp_path, monkeypatch):
    monkeypatch.setattr(notifier, "POLL_S", 0)
    return Writer(tmp_path / "s", grid(lr=[1, 2, 3, 4]), usd_per_hour=36, metric={"name": "loss"})


def test_each_event_gets_one_message_with_the_best_config_and_the_cost(writer):
    runs, crash = writer.runs, {"reason": Reason.CRASHED, "message": "ValueError: no"}
    sent = followed(
        writer,
        lambda: writer.attempt(runs[0], [{"loss": 0.5}]),
        lambda: writer.attempt(runs[1], [], state="waiting", **crash),
        lambda: writer.journal.write("note", t=T0 + 2, text="It needs 2 h.", level="warning", kind="budget"),
        lambda: writer.attempt(runs[1], [], **crash),
        lambda: writer.attempt(runs[2], [], **crash),
        lambda: writer.attempt(runs[3], [{"loss": 0.25}]),
        lambda: writer.finish(at=100),
    )
    assert [title for title, _ in sent] == [
        "s will run out of money",
        "s: a run has failed",
        "s finished after 1m 40s",
    ]
    assert (
        sent[0][1].startswith("It needs 2 h.\n") and "Best so far: lr=1, with loss 0.5 (1 run)." in sent[0][1]
    )
    assert sent[1][1].startswith(f"Run lr=2 failed: ValueError: no\nLog: sweeper logs s {runs[1].id}")
    lines = sent[2][1].splitlines()
    assert lines[1:3] == ["Runs: 2 done, 2 failed.", "Best: lr=4, with loss 0.25 (1 run)."]
    assert lines[-1] == "Cost: $1.00."


@pytest.mark.parametrize(
    ("outcome", "title"),
    [("halted", "s halted"), ("deadline", "s ran out of money"), (None, "s was cut off")],
)
def test_an_early_end_says_which(writer, outcome, title):
    ((said, body),) = followed(writer, *[lambda: writer.finish(outcome=outcome)] * bool(outcome))
    assert said.startswith(title) and "the same command resumes" in body
    if not outcome:
        writer.finish()


def test_a_controller_that_starts_over_is_still_one_sweep(writer):
    again, start = Journal(writer.folder), {"usd_per_hour": 0, "lease": None, "cloud": None}
    sent = followed(
        writer,
        lambda: again.write("start", t=T0 + 5, continues=writer.journal.session, **start),
        lambda: again.write("finish", t=T0 + 9, outcome="stopped", message=""),
    )
    again.close()
    writer.journal.close()
    assert [title for title, _ in sent] == ["s was stopped after 9s"]


def test_an_endpoint_that_hangs_holds_up_neither_the_sender_nor_another(inbox, capsys, monkeypatch):
    monkeypatch.setattr(signal, "alarm", lambda seconds: None)
    with Inbox() as hanging:
        hanging.answering.clear()
        sender = notify.Sender([hanging.url, URL, inbox.url])
        sender.send("title", "<b>é</b> \ud800")
        assert wait_for(lambda: inbox.messages) == [("title", "<b>é</b> \\ud800")]
        assert not hanging.answering.is_set()
    sender.finish()
    assert capsys.readouterr().err == "sweeper.notify: URL 2 did not take the message: title\n"


@pytest.mark.slow
def test_a_real_sweep_sends_its_messages_and_does_not_wait_for_the_answers(project, inbox):
    project.code("""
        import os, time, sweeper
        def main(cfg):
            print(dict(os.environ), open("s.yaml").read())
            assert cfg.lr != 1, "bad lr"
            while not os.path.exists("go"):
                time.sleep(0.1)
            sweeper.log(loss=cfg.lr)
    """)
    project.config({"lr": 1}, grid={"lr": [1, 2, 3]}, retries=0, usd_per_hour=1, notify=inbox.url)
    inbox.answering.clear()
    run = project.start("run", "s.yaml")
    wait_for(lambda: inbox.messages)
    assert project.processes("notifier") and not project.processes(TOKEN)
    (project.path / "go").touch()
    said = run.communicate()[0]
    wait_for(lambda: len(inbox.messages) == 2)
    assert run.returncode == 1 and project.processes("notifier"), "the notifier still waits for its answer"
    (failed, why), (ended, summary) = inbox.messages
    assert failed == "s: a run has failed" and "bad lr" in why
    assert ended.startswith("s finished") and "Best: lr=2, with loss 2" in summary and "Cost: $0.0" in summary
    assert TOKEN not in said and leaks(project.folder) == []
    inbox.answering.set()
    project.assert_nothing_is_left()
