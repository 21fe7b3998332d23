"""What the live page's server answers, and what it refuses."""

import html
import json
import os
import shutil
import socket
from pathlib import Path

import psutil
import pytest

from sweeper.store import steering
from sweeper.store.folder import Folder
from sweeper.store.jsonl import Appender
from sweeper.store.series.curves import Rows
from sweeper.ui.backends import Backends
from sweeper.ui.page import SECTIONS
from tests.folders import Writer
from tests.project import CHECKOUT, Project, wait_for
from tests.report.sweeps import SCRIPT, grid, search, sweep, troubled
from tests.ui.serving import Running, Server, serving

FIRST, FAILED = f"{0:012x}", f"{5:012x}"
REQUESTS = {
    "/": None,
    "/script/live.js": None,
    "/wait": None,
    "/file": None,
    "/dashboard": None,
    "/sections": {"shown": {"best": ""}, "run": ""},
    "/series": {"runs": [FIRST], "metric": "loss", "over": "step", "points": 100, "window": []},
    "/steer": {"command": "redo", "runs": [FIRST]},
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ui"))
    troubled(project.folder.path)
    (project.path / "secret.txt").write_text("hunter2")
    return project


@pytest.fixture(scope="module")
def server(home):
    with serving(home) as server:
        yield server


def test_it_listens_only_on_loopback(server):
    listening = (one.laddr for one in psutil.net_connections() if one.status == "LISTEN")
    assert [one.ip for one in listening if one.port == server.port] == ["127.0.0.1"]


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize(
    "wrong",
    [
        {"token": None},
        {"token": "é"},
        {"headers": {"Host": "other.example"}},
        {"headers": {"Host": "127.0.0.1.other.example"}},
        {"headers": {"Origin": "http://127.0.0.1:1"}},
        {"headers": {"Origin": "null"}},
        {"headers": {"Sec-Fetch-Site": "cross-site"}},
        {"headers": {"Sec-Fetch-Site": "same-site"}},
    ],
    ids=str,
)
def test_everything_needs_the_token_and_no_other_site_is_answered(home, server, path, wrong):
    answer = server.ask(path, REQUESTS[path], sweep="s", **wrong)
    assert answer.status_code == 403 and server.token not in answer.text
    assert steering.paths(home.folder) == []


def test_a_tunnel_may_change_the_port(server):
    headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert server.ask("/sections", REQUESTS["/sections"], headers, sweep="s").ok


def test_the_browser_is_started_with_an_address_that_works_once(project):
    (browser := project.path / "browser").write_text('#!/bin/sh\necho "$1" > new; mv new opened\n')
    browser.chmod(0o755)
    project.env = {name: value for name, value in project.env.items() if name != "SSH_CONNECTION"}
    project.env["BROWSER"] = str(browser)
    server = Server((process := project.start("ui", "--port", "0")).stdout.readline().strip())
    wait_for((project.path / "opened").exists)
    path = (project.path / "opened").read_text().strip().removeprefix(server.origin)
    assert server.token not in path
    assert server.origin + server.ask(path, token=None).headers["location"] == server.address
    assert server.ask(path, token=None).status_code == 403
    process.terminate()
    process.communicate()


def test_a_port_that_is_taken_is_a_plain_error(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert project.sweeper("ui", "--port", port, status=2).startswith(f"Cannot listen on port {port}: ")


def test_nothing_outside_the_sweeps_folder_is_served(home, server):
    files, secret = home.folder.run_dir(FIRST), home.path / "secret.txt"
    files.mkdir()
    (files / "link.txt").symlink_to(secret)
    (files / "up").symlink_to(home.path)
    (files / "loop").symlink_to("loop")
    os.mkfifo(files / "pipe")
    for name in (
        "files/link.txt",
        "files/up/secret.txt",
        "../../../../secret.txt",
        secret,
        "files/loop",
        "files/pipe",
    ):
        assert server.ask("/file", sweep="s", run=FIRST, name=name).status_code == 404, name
    for query in (
        {"run": home.path},
        {"run": "../../.."},
        {"sweep": ".."},
        {"sweep": home.path},
        {"run": "\0"},
    ):
        assert server.ask("/file", **{"sweep": "s", "name": "secret.txt"} | query).status_code == 404, query
    assert server.ask("/script/..%2F..%2Fcli%2Fui.py").status_code == 404

    (log := next(home.folder.run(FAILED).glob("*/output.log"))).unlink()
    log.symlink_to(secret)
    assert "hunter2" not in server.html("s", "log", "run", "failures", run=FAILED)


@pytest.mark.parametrize(
    ("name", "data", "kind"),
    [
        ("a.html", SCRIPT.encode(), "text/plain; charset=utf-8"),
        ("é #?&.svg", b"<svg/>", "text/plain; charset=utf-8"),
        ("a.PNG", b"\x89PNG\0", "image/png"),
        ("a.pdf", b"%PDF\0", "application/octet-stream"),
    ],
)
def test_a_runs_file_is_never_a_page(home, server, name, data, kind):
    (home.folder.run(FIRST) / name).write_bytes(data)
    answer = server.ask("/file", sweep="s", run=FIRST, name=name)
    assert (answer.content, answer.headers["content-type"]) == (data, kind)
    assert answer.headers["x-content-type-options"] == "nosniff"
    assert f">{html.escape(name)}</a>" in server.html("s", "run", run=FIRST)


@pytest.mark.parametrize(
    "body",
    [
        {"command": "stop", "runs": []},
        {"command": "clean", "runs": [FIRST]},
        {"command": "redo", "runs": ["done"]},
        [],
    ],
)
def test_a_button_can_only_stop_or_redo_runs_by_their_ids(home, server, body):
    assert server.ask("/steer", body, sweep="s").status_code in (400, 409)
    assert steering.paths(home.folder) == []


def test_every_kind_of_sweep_has_every_section(home, server):
    search(home.path / "sweeps/search")
    sweep(home.path / "sweeps/empty", grid(a=[1, 2]), lambda a: None)
    for old in (CHECKOUT / "tests/store").glob("**/sweep.json"):
        shutil.copytree(old.parent, home.path / "sweeps" / "-".join(old.parts[-4:-1]), symlinks=True)
    names = [path.parent.name for path in home.path.glob("sweeps/*/sweep.json")]
    assert len(names) > 4
    for name in names:
        run = next(Folder(home.path / "sweeps" / name).runs.glob("*"), Path(FIRST)).name
        assert 'id="best"' in server.html(name, *SECTIONS, "run", "log", run=run)


def test_a_damaged_sweep_does_not_hide_the_others(home, server):
    (broken := home.path / "sweeps/broken").mkdir()
    (broken / "sweep.json").write_text("{")
    listing = server.html(None, "sweeps")
    shutil.rmtree(broken)
    assert "sweep.json is damaged" in listing and "10 done, 1 failed, 1 waiting" in listing


def test_a_sweep_that_is_begun_anew_shows_nothing_of_the_old_one(home, server):
    for loss in (0.111, 0.222):
        shutil.rmtree(home.path / "sweeps/again", ignore_errors=True)
        sweep(home.path / "sweeps/again", grid(a=[1]), lambda a, loss=loss: loss)
        assert f'"value">{loss}<' in server.html("again", "best")
        assert server.ask("/series", REQUESTS["/series"], sweep="again").json()[FIRST]["values"][-1] == loss


def test_a_controller_that_dies_is_noticed_though_no_file_changes(home, server):
    with Running(home.path / "sweeps/dies", grid(a=[1])) as running:
        running.log(running.runs[0], loss=1.0)
        assert "1 running" in server.html("dies", "status")
    wait_for(lambda: "state stopped" in server.html("dies", "status"), pause=0.3)


def test_a_log_that_is_followed_gives_what_reading_it_afresh_does(tmp_path):
    def row(step, **values):
        return {"t": 0, "step": step, "values": values}

    parent, own = (Appender(tmp_path / name / "metrics.jsonl") for name in ("1-a", "2-b"))
    parent.append(row(0, loss=5.0))
    resume = {"resume": {"attempt": "1-a", "offset": parent.size}, "from_step": 1, "latest": {}}
    parent.append(row(1, loss=9.0))
    followed = Rows(log := tmp_path / "2-b/metrics.jsonl")
    for line in (
        row(0, size=7),
        resume,
        row(1, loss=4.0),
        row(1, acc=0.5),
        row(3, loss=2.0),
        row(2, loss="x"),
    ):
        own.append(line)
        assert followed.table().rows() == Rows(log).table().rows()
    assert followed.table().rows() == {
        0: {"loss": 5},
        1: {"loss": 4, "acc": 0.5},
        2: {"loss": "x"},
        3: {"loss": 2},
    }


def test_the_curves_open_on_a_metric_that_has_some(home, server):
    writer = Writer(home.path / "sweeps/final", grid(a=[1]), metric={"name": "acc"})
    rows = [{"tokens": step, "loss": 1000 + step / 1000} for step in range(3)]
    writer.attempt(writer.runs[0], rows, step=0, metrics=rows[-1] | {"acc": 0.9})
    writer.finish()
    answer = server.ask("/sections", {"shown": {"curves": ""}, "run": ""}, sweep="final").json()
    assert answer["sections"]["curves"][1]["data"]["explorer"]["metrics"] == ["loss", "tokens", "acc"]
    values = server.ask("/series", REQUESTS["/series"], sweep="final").json()[FIRST]["values"]
    assert values == [1000, 1000.001, 1000.002]


def test_a_zoom_gets_the_points_that_were_thinned_away(home, server):
    sweep(home.path / "sweeps/long", grid(a=[1]), lambda a: 0.5, steps=2000)
    asked = REQUESTS["/series"] | {"window": [1000, 1050]}
    steps = server.ask("/series", asked, sweep="long").json()[FIRST]["at"]["step"]
    assert {0, *range(1000, 1051), 1999} <= set(steps) and len(steps) < 200


def test_a_progress_bar_does_not_push_the_other_lines_out_of_the_log(home, server):
    writer = Writer(home.path / "sweeps/bar", grid(a=[1]))
    writer.attempt(writer.runs[0], [], output="careful\n" + f"{'#' * 99}\r" * 2000 + "100%\n")
    writer.finish()
    assert ">careful\n100%<" in server.html("bar", "log", run=FIRST)


def test_what_is_said_once_of_a_lease_stays_on_the_page(project):
    shutil.copytree(CHECKOUT / "tests/store/format2/open_lease", project.folder.path)
    (journal,) = (one for one in project.folder.leases.glob("*.jsonl") if "." not in one.stem)
    ordered, rest = journal.read_text().split("\n", 1)
    journal.write_text(f"{json.dumps(json.loads(ordered) | {'limit': 0})}\n{rest}")
    backends = Backends(project.folder)
    for _ in range(2):
        said = " ".join(backends.look().warnings)
        assert "went away before the sweep was over" in said
        assert "is past its time limit" in said and "confirms" not in said
