"""What `clean` deletes, and what goes on working afterwards."""

import errno
import io
import sys
from contextlib import chdir
from dataclasses import replace

import pytest

import sweeper
from sweeper.app import clean
from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.cli.clean import clean as command
from sweeper.errors import SweeperError
from sweeper.model import Reason
from sweeper.store import cleaned, grids, leases
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.jsonl import write_json
from sweeper.sync import mirror
from sweeper.sync.bucket import Bucket
from tests.cloud.folder_provider import Work, new_sweep, ordered
from tests.folders import Writer
from tests.report.sweeps import NAN, grid
from tests.standins.pool import control

HEAVY = {"4.ckpt", "small.pt", "samples.npy"}
LIGHT = {"metrics.jsonl", "output.log", "plot.png", "history.csv", "events.out.tfevents.1", "link.pt"}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(clean, "LARGE_BYTES", 1000)


def attempt(writer, run, loss, **ending):
    directory = writer.attempt(run, [{"loss": loss}] if loss is not None else [], **ending)
    own = writer.folder.run_dir(run.id)
    for path in (own, directory.checkpoints):
        path.mkdir(exist_ok=True)
    directory.checkpoint(4).write_bytes(bytes(100))
    for name in ("small.pt", "plot.png", "samples.npy", "history.csv", "events.out.tfevents.1"):
        (own / name).write_bytes(bytes(10 if name in ("small.pt", "plot.png") else 1000))
    (writer.folder.path.parent / "data.pt").write_bytes(bytes(1000))
    if not (own / "link.pt").exists():
        (own / "link.pt").symlink_to(writer.folder.path.parent / "data.pt")


def emptied(writer):
    """Return the numbers of the runs that have lost their heavy files. None may have lost any other."""
    left = [
        {one.name for one in writer.folder.run(run.id).rglob("*") if one.is_file()} for run in writer.runs
    ]
    assert all(names >= HEAVY | LIGHT or names & (HEAVY | LIGHT) == LIGHT for names in left if names)
    return [number for number, names in enumerate(left) if names and not names & HEAVY]


def test_only_the_heavy_files_of_runs_that_are_over_and_beaten_go(tmp_path, capsys):
    writer = Writer(tmp_path / "s", grid(a=range(7), seed=[0, 1]), metric={"name": "loss"})
    done = [(loss, {}) for loss in (1, 9, 6, 6, NAN, 0, None, None)]
    others = [(0, {"reason": Reason.PRUNED}), (0, {"reason": Reason.CRASHED})]
    others += [(0.1, {}), (0, {"reason": Reason.STOPPED}), (7, {}), (7, {})]
    for run, (loss, ending) in zip(writer.runs, done + others, strict=True):
        attempt(writer, run, loss, **ending)
    attempt(writer, writer.runs[13], 0, reason=Reason.STOPPED, extent=9)  # an extension that was interrupted
    command(str(writer.finish().path), 1, yes=True)
    assert emptied(writer) == [2, 3, 4, 5, 8, 12]
    said = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"Checkpoints 2 kB 600 B", "a=0 5.0 ± 5.7", "Freed 7 kB."} <= set(said)
    assert "Left alone: 3 runs unfinished or failed." in said
    assert clean.plan(writer.folder, 1).files == {}


@pytest.fixture
def two(tmp_path):
    writer = Writer(tmp_path / "s", grid(a=[1, 2]), metric={"name": "loss"})
    for run in writer.runs:
        attempt(writer, run, run.params["a"])
    yield writer
    writer.finish()


def test_nothing_goes_without_a_yes(two, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ny\n"))
    with pytest.raises(SweeperError, match="add --yes"):
        command(str(two.folder.path), 1, yes=False)
    sys.stdin.isatty = lambda: True
    for expected in ([], [1]):
        command(str(two.folder.path), 1, yes=False)
        assert emptied(two) == expected


def test_a_run_that_goes_on_while_the_question_is_open_keeps_its_files(two):
    agreed = clean.plan(two.folder, 1)
    two.attempt(two.runs[1], [], end=None, extent=9)
    assert (agreed.bytes, clean.carry_out(agreed), emptied(two)) == (1110, 0, [])


def test_a_later_small_grid_does_not_cost_the_earlier_best_its_files(two):
    later = Writer(two.folder.path, [{"a": 9}] * 2 + [{"a": 3}], metric={"name": "loss"})
    grids.save(later.folder, replace(later.sweep, runs=(later.runs[2],)))
    grids.paths(later.folder)[1].unlink()
    attempt(later, later.runs[2], 3)
    clean.carry_out(clean.plan(later.finish(), 1))
    assert emptied(later) == [1]


def test_a_full_disk_can_be_cleaned(two, monkeypatch):
    record = cleaned.record

    def once_there_is_room(*arguments):
        if (two.folder.run_dir(two.runs[1].id) / "samples.npy").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        record(*arguments)

    monkeypatch.setattr(cleaned, "record", once_there_is_room)
    assert clean.carry_out(clean.plan(two.folder, 1)) == 1110 and len(cleaned.deleted(two.folder)) == 3


def test_a_rented_machines_runs_wait_for_its_release_and_no_pull_brings_them_back(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    url, work, home = (
        f"memory://{tmp_path.name}",
        Work(new_sweep(tmp_path / "node"), "l"),
        Folder(tmp_path / "s"),
    )
    work.start("a")
    work.save("a", 3)
    work.finish("a")
    Bucket(url, work.folder).push(mirror.changes(History(work.folder), "l", {}, True))
    mirror.copy(work.folder, home, mirror.Changes(mirror.stamps(work.folder.path, "sweep.json", "grids"), []))
    Bucket(url, home).pull()
    lease = ordered(home, "l")
    assert clean.plan(home, 0).spared == {"on a machine that is still rented": 1}
    leases.write(leases.write(lease, "released", exact=True, reason="finished"), "collected")
    assert clean.carry_out(clean.plan(home, 0)) == len(b"weights at 3")
    (home.run_dir("a") / "model.txt").unlink()
    Bucket(url, home).pull()
    assert (home.run_dir("a") / "model.txt").exists() and not list(home.path.rglob("*.ckpt"))


def test_a_kept_run_is_extended_and_a_cleaned_one_starts_over(project):
    script = 'cd "$SWEEPER_RUN_DIR"; echo "$3" >> calls.txt; touch last.pt; echo "loss: ${1#*=}"'
    project.code(script, "t.sh")
    settings = {"command": ["sh", "t.sh"], "resume_args": ["--resume"], "identity": {"extend": "epochs"}}
    settings["metric"] = {"name": "loss"}
    project.config({"a": 1, "epochs": 2}, grid={"a": [1, 2]}, **settings)
    control(project)
    clean.carry_out(clean.plan(project.folder, 1))
    project.config({"a": 1, "epochs": 4}, grid={"a": [1, 2]}, **settings)
    with chdir(project.path):
        plan = make_plan(Request("s.yaml"))
    assert plan.tally() == "0 done, 1 to resume, 1 starts over, 0 new"
    assert plan.notes == ["Runs whose state `sweeper clean` deleted start over: 1."]
    control(project)
    kept, fresh = (project.folder.run_dir(project.by("a")[a].id) for a in (1, 2))
    assert [(one / "calls.txt").read_text() for one in (kept, fresh)] == ["\n--resume\n", "\n"]
    assert len(list(fresh.parent.glob("1-*/left-files/calls.txt"))) == 1


@pytest.mark.parametrize("stored", [{"metric": None}, {"goal_from": "default"}, {"goal_from": "wandb"}, {}])
def test_nothing_goes_on_a_guess(tmp_path, stored, capsys):
    writer = Writer(tmp_path / "s", grid(a=[1, 2]), metric={"name": "val_acc"})
    for run in writer.runs:
        attempt(writer, run, 1, metrics={"val_acc": run.params["a"]})
    record = grids.newest(writer.finish())
    del record["goal_from"]  # as an earlier release wrote it, with its default of minimize
    record["settings"] |= dict.fromkeys(stored.keys() & {"metric"})
    write_json(grids.paths(writer.folder)[-1], record | stored)
    command(str(writer.folder.path), 1, yes=True)
    assert (
        emptied(writer) == []
        and "sweeper.metric.name=val_acc sweeper.metric.goal=" in capsys.readouterr().out
    )


def test_the_best_at_every_length_keeps_its_files_and_none_passes_for_another_lengths(tmp_path):
    writer = Writer(tmp_path / "s", grid(a=range(4)), metric={"name": "loss"}, identity={"extend": "epochs"})
    runs = [replace(run, extent=4) for run in writer.runs]
    grids.save(writer.folder, replace(writer.sweep, runs=tuple(runs)))
    for run, loss in zip(runs, (1, 2, 3, 9), strict=True):
        attempt(writer, run, loss, extent=4)
    for run, loss in zip(runs, (0.9, 0.8, 0.1), strict=False):
        attempt(writer, run, loss, extent=8)
    clean.carry_out(clean.plan(writer.finish(), 1))
    assert emptied(writer) == [1, 3]
    first, *_, last = sweeper.load(writer.folder.path).best(4)
    with pytest.raises(SweeperError, match=r"Run a=0 was trained beyond the epochs .* from epochs=8"):
        first.dir.exists()
    with pytest.raises(SweeperError, match=r"Run a=3 lost samples\.npy, small\.pt to `sweeper clean`"):
        last.dir.exists()


def test_a_tie_and_a_config_whose_failed_seed_may_yet_win_keep_their_files(tmp_path):
    writer = Writer(tmp_path / "s", grid(a=range(4), seed=[0, 1]), metric={"name": "loss"})
    for run, loss in zip(writer.runs, (1, 1, 1, 1, 0, 0, 5, 5), strict=True):
        attempt(writer, run, loss, reason=Reason.CRASHED if run is writer.runs[5] else Reason.DONE)
    clean.carry_out(clean.plan(writer.finish(), 1))
    assert emptied(writer) == [6, 7]
