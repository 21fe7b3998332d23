"""What the commands print, on folders written by hand and with no engine running."""

import io
import re
import subprocess
import sys

import pytest
from rich.console import Console

from sweeper.cli.live import view
from sweeper.cli.terminal import say
from sweeper.errors import SweeperError
from sweeper.model import Reason, Run, label
from sweeper.store import jsonl, lock
from sweeper.store.results import Results
from sweeper.worker import stopping
from tests.folders import T0, Writer


@pytest.mark.parametrize(  # a machine from an earlier release gives no range
    ("ends", "left"), [({"seconds_left_range": [6000, 9000]}, "1h 40m to 2h 30m"), ({}, "about 2h 01m")]
)
def test_the_live_view_fits_80_by_24_with_1000_runs_and_shows_text_as_text(tmp_path, ends, left):
    points = [{"name": f"[bold]\x1b[2J{'long' * 20}", "seed": seed} for seed in range(1000)]
    writer = Writer(tmp_path / "s", points, usd_per_hour=36, metric={"name": "test_error"})
    attempts = {}
    for run in writer.runs[:100]:
        name = writer.attempt(run, [], end=None).path.name
        metrics = {"train_loss": 1.23456e-5, "test_error": 0.25}
        attempts[run.id] = {"name": name, "step": 1999, "metrics": metrics, "finished": 2000, "total": 4000}
    gpu = {"machine": "m", "id": "0", "card": "NVIDIA A10", "memory_bytes": 24 << 30, "used_bytes": 6 << 30}
    live = {"t": T0 + 100, "doing": None, "seconds_left": 7260, "attempts": attempts} | ends
    jsonl.write_json(
        writer.folder.live(writer.journal.session), live | {"gpus": [gpu | {"use": 0.9, "watts": 150}]}
    )
    out = Console(file=io.StringIO(), width=80)
    with lock.held(writer.folder):
        out.print(view(Results(writer.folder), 80, 24))
    lines = out.file.getvalue().splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    assert lines[0].endswith("5%")
    assert lines[1] == f"0 done, 100 running, 900 waiting · 1m 40s · {left} left · $1.00"
    assert lines[2] == "GPU 0  A10   90% use   6.0/24 GiB  150 W  100 running"
    assert lines[3].startswith(r"name=[bold]\x1b[2J") and lines[3].rstrip().endswith(
        "2000/4000 test_error=0.25 …"
    )
    assert lines[-1] == "… and 83 more running"


def test_a_terminal_gets_whole_words_and_whole_commands():
    out = Console(file=io.StringIO(), width=30, force_terminal=True, color_system=None)
    say(out, "The dashboard of this sweep has started. To get in: sweeper dashboard a-long-name")
    assert (
        out.file.getvalue()
        == "The dashboard of this sweep\nhas started. To get in:\nsweeper dashboard a-long-name\n"
    )


def test_status_and_logs(project):
    writer = Writer(project.folder.path, [{"lr": 0.1}, {"lr": 0.2}, {"lr": 0.3}])
    writer.attempt(writer.runs[0], [{"loss": 2.0}, {"loss": float("inf")}], output="[red]first\n")
    writer.attempt(writer.runs[1], [], reason=Reason.CRASHED, message="KeyError: [x]", output="second")
    writer.finish(outcome="stopped")
    shown = project.sweeper("status")
    assert re.search(r"lr=0.1 +done +1s +1 +inf\n", shown) and "lr=0.2 failed: KeyError: [x]" in shown
    assert "s is stopped: 3 runs (1 done, 1 failed, 1 waiting)" in shown
    assert project.json("status", "s")["runs"][0]["metrics"] == {"loss": None}
    assert project.sweeper("logs", "s", "lr=0.1") == "[red]first\n"
    assert re.fullmatch(
        r"==> lr=0.1 .* <==\n\[red\]first\n==> lr=0.2 .* <==\nsecond", project.sweeper("logs", "s")
    )
    assert "3 runs of s match 000" in project.sweeper("logs", "s", "000", status=2)
    assert project.sweeper("stop", "s") == "s is not running.\n"
    assert "is not running" in project.sweeper("dashboard", "s", status=2)


def test_stop_signals_no_process_that_does_not_hold_the_lock(tmp_path, monkeypatch):
    """On a shared disk the lock names a process of another machine."""
    monkeypatch.setattr(stopping, "_HANDOVER_S", 0.2)
    folder = Writer(tmp_path / "s", [{"a": 1}]).folder
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander, lock.held(folder):
        folder.lock.write_text(str(bystander.pid))
        with pytest.raises(SweeperError, match="another machine"):
            stopping.stop(folder)
    assert bystander.returncode == 0


def test_the_tail_of_a_log_with_one_long_line_is_shown(project):
    writer = Writer(project.folder.path, [{"lr": 0.1}])
    writer.attempt(writer.runs[0], [], output="=" * 9000 + "end")
    assert project.sweeper("logs", "s").endswith("==end")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["status", "nothing"], "There is no sweep nothing"),
        (["plan"], "Name a config file"),
        (["plan", "s.yaml", "--locl"], "--local"),
        (["plan", "s.yaml", "--epochs=3"], "An override has no dashes: epochs=VALUE"),
        (["plan", "s.yaml", "--lr=3"], "An override has no dashes: lr=VALUE"),
        (["plan", "s.yaml", "--local", "--cloud"], "only one of"),
        (["run", "s.yaml", "sweeper.resources.gpus=1"], "s.yaml: sweeper.resources.gpus asks for a GPU"),
        (["run", "s.yaml", "--dir", "."], "is not a sweep and is not empty"),
    ],
)
def test_mistakes_are_one_json_error_with_status_2(project, words, message):
    project.code("def main(cfg): pass")
    project.config()
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    assert message in project.json(*words, status=2)["error"]
    assert not (project.path / "sweeps").exists()


def test_plan_warns_when_a_lower_extent_sets_unfinished_runs_back(project):
    project.code("def main(cfg): pass")
    project.config({"epochs": 100}, identity={"extend": "epochs"})
    (planned,) = project.json("plan", "s.yaml")["runs"]
    writer = Writer(project.folder.path, [{}])
    writer.attempt(Run(planned["id"], {}, {}), [], reason=Reason.STOPPED, extent=100, progress=0.5)
    assert "start over: 1" in project.sweeper("plan", "s.yaml", "epochs=40")
    assert "start over" not in project.sweeper("plan", "s.yaml", "epochs=60")


def test_an_entry_needs_no_file(project):
    project.code("def main(cfg): pass")
    assert len(project.json("plan", "--entry", "job:main", "+x=1,2")["runs"]) == 2


def test_labels_are_short_but_keep_what_tells_keys_apart():
    params = {"model.width": 1, "net.layers.0": 5, "a.lr": 1, "b.lr": 2}
    assert label(params) == "width=1 layers.0=5 a.lr=1 b.lr=2"


def test_init_never_overwrites_and_plan_writes_nothing(project):
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    (project.path / "train").mkdir()
    (project.path / "train/__init__.py").write_text("# mine")
    assert "Kept your train/__init__.py" in project.sweeper("init")
    assert (project.path / "train/__init__.py").read_text() == "# mine"
    before = sorted(project.path.rglob("*"))
    real, small = (project.json("plan", "conf/ddd.yaml", *flags) for flags in (["--local"], ["--rehearse"]))
    assert (real["name"], real["mode"], len(real["runs"])) == ("ddd", "rehearsal", 21)
    assert (small["name"], small["mode"], len(small["runs"])) == ("ddd-rehearsal", "rehearsal", 117)
    assert set(real["runs"][0]) == {"id", "state", "params", "config", "argv"}
    assert sorted(project.path.rglob("*")) == before


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sweeper", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and "run" in done.stdout
    assert not imported & {"ray", "torch", "pydantic", "omegaconf", "rich", "sky", "wandb", "numpy"}
