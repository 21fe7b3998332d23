"""`sweeper run` on one machine, end to end, on the real Ray."""

import ipaddress
import math
import os
import urllib.error
import urllib.request
from contextlib import suppress
from http.cookiejar import CookieJar

import psutil
import pytest

import sweeper
from sweeper.store.jsonl import read_json
from tests.project import wait_for


def test_each_point_runs_once_through_edits_of_the_grid(project):
    project.code("""
        import os, sweeper
        def prepare(configs):
            open("prepared", "a").write(f"{len(configs)} ")
        def main(cfg):
            open("ran", "a").write(f"{cfg.x} ")
            print("hello from", cfg.x, cfg.db, os.environ["HOME"])
            for step in sweeper.steps(3):
                sweeper.log(loss=cfg.x * step, odd=float("nan"))
            env = os.environ
            return {"pid": os.getpid(), "gpus": env["CUDA_VISIBLE_DEVICES"], "ray": "RAY_AUTH_TOKEN_PATH" in env}
    """)
    project.env["DB_PASSWORD"] = "hunter2222"
    values = {"x": 0, "db": "${oc.env:DB_PASSWORD}"}
    project.config(values, grid={"x": [1, 2, 3]}, prepare="job:prepare", usd_per_hour=3.6)
    output = project.run()
    assert "0 done, 3 new" in output and "sweeps/s/report/figure.png" in output and "hello" not in output
    project.config(values, grid={"x": [2, 3, 4]}, prepare="job:prepare", usd_per_hour=3.6)
    assert "2 done, 1 new" in project.run()
    assert "Nothing is left to run" in project.run()
    assert sorted((project.path / "ran").read_text().split()) == ["1", "2", "3", "4"]
    assert (project.path / "prepared").read_text() == "3 3 "
    project.assert_nothing_is_left()

    status = project.json("status", "s")
    assert (status["name"], status["state"]) == ("s", "finished")
    assert [(run["params"], run["state"], run["attempts"], run["step"]) for run in status["runs"]] == [
        ({"x": x}, "done", 1, 2) for x in (2, 3, 4)
    ]
    assert status["runs"][0]["metrics"] | {"pid": 0} == {
        "loss": 4,
        "odd": None,
        "pid": 0,
        "gpus": "",
        "ray": False,
    }
    assert len({run["metrics"]["pid"] for run in status["runs"]}) == 3
    assert 0 < sum(run["cost_usd"] for run in status["runs"]) < status["cost_usd"]
    assert len(project.json("status", "s", "--all")["runs"]) == 4
    curves = sweeper.load(project.folder.path, all=True).curves()
    assert list(curves[curves.x == 1].loss) == [0, 1, 2] and math.isnan(curves.odd[0])
    assert project.sweeper("logs", "s", "x=1") == f"hello from 1 <secret:DB_PASSWORD> {os.environ['HOME']}\n"
    assert not [
        path for path in project.folder.path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ]


@pytest.mark.slow
def test_a_run_fails_alone_and_can_be_tried_again(project):
    project.code("""
        import ctypes, os, sys, time
        def main(cfg):
            if os.path.exists("mended"): return
            if cfg.how == "raise": raise ValueError("[bold]no good\\x1b]0;title\\x07")
            if cfg.how == "segfault": ctypes.string_at(0)
            if cfg.how == "exit": sys.exit(3)
            if cfg.how == "vanish": os._exit(0)
            if cfg.how == "hang": time.sleep(600)
            if cfg.how == "once" and not os.path.exists("tried"):
                open("tried", "w").close()
                raise OSError("flaky")
    """)
    hows = ["raise", "fine", "segfault", "exit", "vanish", "hang", "once"]
    project.config(
        {"how": "", "limit": "${oc.select:limits.${how},60s}", "limits": {"hang": "1s"}},
        grid={"how": hows},
        retries=1,
        timeout="${limit}",
    )
    output = project.run(status=1)
    assert output.count('job.py", line 5, in main') == 1
    assert "ValueError: [bold]no good" in output and "\x1b" not in output
    found = {
        how: (run.state, len(run.attempts), run.attempts[-1].message)
        for how, run in project.by("how").items()
    }
    assert found.pop("raise")[:2] == found.pop("exit")[:2] == ("failed", 2)
    assert found == {
        "fine": ("done", 1, ""),
        "once": ("done", 2, ""),
        "segfault": ("failed", 2, "died of SIGSEGV"),
        "vanish": ("failed", 2, "exited before its function returned"),
        "hang": ("failed", 2, "ran past sweeper.timeout (1s)"),
    }
    (project.path / "mended").touch()
    assert "Nothing is left to run" in project.run(status=1)
    project.run("--retry-failed")
    assert [len(run.attempts) for run in project.results().runs] == [3, 1, 3, 3, 3, 3, 2]


@pytest.mark.slow
def test_a_failing_prepare_is_a_set_up_error(project):
    project.code("def main(cfg): pass\ndef prepare(configs): raise OSError('no data')")
    project.config(prepare="job:prepare")
    error = project.json("run", "s.yaml", status=2)["error"]
    assert "sweeper.prepare (job:prepare) failed" in error and "OSError: no data" in error
    assert project.results().runs[0].attempts == []


@pytest.mark.slow
def test_ray_stays_on_loopback_behind_a_token_and_names_its_work(project):
    project.code("import os, time\ndef main(cfg):\n    while not os.path.exists('go'): time.sleep(0.05)")
    project.config({"model": {"width": 1}}, grid={"model.width": [16]}, dashboard=True)
    for name in [name for name in project.env if name.startswith("RAY_")]:
        if name != "RAY_USAGE_STATS_REPORT_URL":
            del project.env[name]
    assert "Live page: sweeper ui s\n" in project.run("--detach")
    project.env["BROWSER"] = "true"
    opener = project.start("dashboard", "s")  # which waits for it
    link = next(line for line in opener.stdout if line.startswith("  http")).strip()

    [agent] = wait_for(lambda: project.processes("ray::DashboardAgent"))
    wait_for(lambda: any(one.status == psutil.CONN_LISTEN for one in agent.net_connections()))
    sockets = []
    for process in project.processes():
        with suppress(psutil.NoSuchProcess):
            sockets += process.net_connections()
    addresses = {ipaddress.ip_address(end.ip) for one in sockets for end in (one.laddr, one.raddr) if end}
    assert any(one.status == psutil.CONN_LISTEN for one in sockets)
    assert [a for a in addresses if not (getattr(a, "ipv4_mapped", None) or a).is_loopback] == []
    (head,) = project.processes("dashboard/dashboard.py")
    assert os.path.exists(f"{head.environ()['HOME']}/ray_bootstrap_config.yaml")

    url = read_json(project.folder.dashboard)["url"]
    browser = urllib.request.build_opener(
        urllib.request.HTTPCookieProcessor(CookieJar()), urllib.request.ProxyHandler({})
    )
    with pytest.raises(urllib.error.HTTPError, match="401"):
        browser.open(f"{url}/api/v0/tasks")
    browser.open(link)
    assert opener.wait() == 0
    wait_for(lambda: b"width=16" in browser.open(f"{url}/api/v0/tasks").read())
    wait_for(lambda: b"s: CPUs on " in browser.open(f"{url}/api/v0/actors?detail=1").read())

    attached = project.start("run", "s.yaml")
    assert any("already running" in line for line in attached.stdout)
    following = project.start("logs", "s", "-f")
    (project.path / "go").touch()
    assert (attached.wait(), following.wait()) == (0, 0)
    assert len(project.results().history.sessions) == 1
    project.assert_nothing_is_left()


@pytest.mark.slow
def test_the_summary_comes_before_the_report_which_is_written_again_only_after_a_change(project):
    project.code("def main(cfg):\n    return {'loss': cfg.x}")
    project.config({"x": 0}, grid={"x": [1, 2]})
    page = project.folder.report / "index.html"
    lines = project.run().splitlines()
    assert [line.split()[0] for line in lines if line.startswith(("Best", "Report"))] == ["Best", "Report:"]
    written = page.stat().st_mtime_ns
    assert "Report:" in project.run() and page.stat().st_mtime_ns == written
    assert "Nothing is left" in project.run("x=1") and page.stat().st_mtime_ns > written
