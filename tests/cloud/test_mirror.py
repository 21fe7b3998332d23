"""The laptop's copy and a bucket's, through the same tests."""

import io
import json
import os
import subprocess
import sys

import pytest

from sweeper.backends.remote import node_paths, payload
from sweeper.backends.remote.connection import Remote, Unreachable
from sweeper.store import steering
from sweeper.store.checkpoints import committed
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results
from sweeper.sync import mirror
from sweeper.sync.bucket import Bucket
from sweeper.sync.stream import Receiver
from tests.cloud.folder_provider import Work, new_sweep

LEASE = "sweeper-1"


@pytest.fixture
def work(tmp_path):
    work = Work(new_sweep(tmp_path / "machine"), LEASE)
    work.start("a")
    work.start("b")
    return work


@pytest.fixture
def home(tmp_path, work):
    """The laptop's folder, as it was at the launch."""
    folder = Folder(tmp_path / "laptop")
    before = {name: stamp for name, stamp in mirror.index(work.folder).items() if not mirror.is_log(name)}
    mirror.copy(work.folder, folder, mirror.Changes(before, []))
    return folder


def push(work, url, heavy):
    bucket = Bucket(url, work.folder)
    bucket.push(mirror.changes(History(work.folder), LEASE, bucket.have(), heavy))


@pytest.fixture(params=["stream", "bucket"])
def sync(request, tmp_path, work, home):
    if request.param == "bucket":
        url = f"memory://{tmp_path.name}"
        yield lambda heavy: (push(work, url, heavy), Bucket(url, home).pull())
        return
    argv = [sys.executable, "-m", "sweeper.sync.stream", work.folder.path, LEASE]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as machine:
        yield Receiver(home, machine.stdin, machine.stdout).pull


def files(folder, pattern="*"):
    return {
        str(path.relative_to(folder.path)): path.read_bytes()
        for path in folder.path.rglob(pattern)
        if path.is_file() and path.name != ".gitignore"  # each folder is made with its own
    }


def checkpoints(folder):
    return sorted(path.name for path in folder.path.rglob("*.ckpt"))


def test_a_copy_follows_the_folder(work, home, sync):
    for name in ("plain.txt", "with [brackets] *?.txt", "ünï/new\nline"):
        (path := work.folder.run_dir("a") / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
    for step in range(3):
        work.log("a", step=step, values={"loss": step})
        sync(False)
        assert files(home) == files(work.folder)


def test_checkpoints_go_on_their_own_interval_and_supersede_each_other(work, home, sync):
    work.save("a", 1)
    work.save("a", 2)
    (work.folder.run_dir("a") / "own.pt").write_bytes(bytes(mirror.HEAVY_BYTES + 1))
    sync(False)
    assert checkpoints(home) == [] and files(home, "own.pt") == {}
    sync(True)
    assert checkpoints(home) == ["2.ckpt"] and files(home, "own.pt")
    work.save("a", 3)
    for old in (1, 2):
        work.folder.attempt("a", work.name).checkpoint(old).unlink()
    sync(False)
    assert checkpoints(home) == ["2.ckpt"]  # until its successor is there
    sync(True)
    assert checkpoints(home) == ["3.ckpt"]


def test_a_run_that_is_called_done_has_all_its_files(work, home, sync):
    (work.folder.run_dir("a") / "final.pt").write_bytes(bytes(mirror.HEAVY_BYTES + 1))
    work.save("a", 9)
    work.finish("a")
    sync(False)
    assert files(home) == files(work.folder)


def test_a_copy_that_is_cut_off_anywhere_claims_no_result_that_it_lacks(work, tmp_path):
    work.finish("a")
    changes = mirror.changes(History(work.folder), LEASE, {}, heavy=False)
    work.finish("b")  # while the copy is being made
    names, done = list(changes.files), []
    for count in range(len(names) + 1):
        copy = Folder(tmp_path / str(count))
        mirror.copy(
            work.folder, copy, mirror.Changes({name: changes.files[name] for name in names[:count]}, [])
        )
        done = [one.run_id for one in History(copy).all_attempts() if one.state == "done"]
        for run_id in done:
            assert (copy.run_dir(run_id) / "model.txt").exists() and copy.attempt(
                run_id, work.name
            ).metrics.exists()
    assert done == ["a"]


def test_a_copy_that_is_cut_off_anywhere_has_the_output_from_before_its_checkpoint(work, tmp_path):
    work.save("a", 1)
    work.folder.attempt("a", work.name).output.write_text("printed")
    changes = mirror.changes(History(work.folder), LEASE, {}, heavy=True)
    copy = Folder(tmp_path / "copy")
    attempt = copy.attempt("a", work.name)
    for name, stamp in changes.files.items():
        mirror.copy(work.folder, copy, mirror.Changes({name: stamp}, []))
        assert attempt.output.exists() or not committed([attempt])
    assert committed([attempt])


def test_a_checkpoint_stays_if_its_successor_went_away_during_the_copy(work, home):
    work.save("a", 1)
    mirror.copy(work.folder, home, mirror.changes(History(work.folder), LEASE, mirror.index(home), True))
    work.save("a", 2)
    changes = mirror.changes(History(work.folder), LEASE, mirror.index(home), True)
    work.folder.attempt("a", work.name).checkpoint(2).unlink()
    mirror.copy(work.folder, home, changes)
    assert checkpoints(home) == ["1.ckpt"]


def test_a_checkpoint_takes_no_room_on_its_way_out(work, home):
    work.save("a", 1)
    mirror.copy(work.folder, home, mirror.changes(History(work.folder), LEASE, {}, True))
    assert (
        home.attempt("a", work.name).checkpoint(1).samefile(work.folder.attempt("a", work.name).checkpoint(1))
    )


def test_an_older_bucket_does_not_undo_newer_results(work, home, tmp_path):
    url, model = f"memory://{tmp_path.name}", work.folder.run_dir("a") / "model.txt"
    model.write_text("old")
    os.utime(model, (1, 1))
    work.save("a", 1)
    push(work, url, True)
    work.save("a", 2)
    work.finish("a")
    mirror.copy(work.folder, home, mirror.changes(History(work.folder), LEASE, {}, True))
    Bucket(url, home).pull()
    assert files(home) == files(work.folder)


def test_an_older_copy_on_another_host_does_not_undo_newer_results(work, home, tmp_path):
    older, model = Folder(tmp_path / "older"), work.folder.run_dir("a") / "model.txt"
    model.write_text("old")
    os.utime(model, (1, 1))
    work.save("a", 1)
    work.save("b", 1)
    mirror.copy(work.folder, older, mirror.changes(History(work.folder), LEASE, {}, True))
    work.save("a", 2)
    model.write_text("new")
    mirror.copy(work.folder, home, mirror.changes(History(work.folder), LEASE, {}, True))
    next(home.run("b").rglob("*.ckpt")).unlink()
    argv = [sys.executable, "-m", "sweeper.sync.stream", older.path, LEASE]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        Receiver(home, host.stdin, host.stdout).pull(heavy=True, may_be_older=True)
    assert (home.run_dir("a") / "model.txt").read_text() == "new"
    assert checkpoints(home) == ["1.ckpt", "1.ckpt", "2.ckpt"]


def test_a_later_lease_leaves_earlier_runs_files_in_the_copy(work, home):
    work.save("a", 9)
    work.finish("a")
    work.save("b", 1)
    work.save("b", 2)
    sent = payload.sweep_files(Results(work.folder))
    assert [name.rpartition("/")[2] for name in sent if mirror.state_of(name)] == ["2.ckpt"]

    have = mirror.index(work.folder)
    mirror.copy(work.folder, home, mirror.Changes({name: have[name] for name in sent}, []))
    Work(home, "sweeper-2").start("b")
    assert [
        name.rpartition("/")[2] for name in mirror.changes(History(home), "sweeper-2", have, True).gone
    ] == ["1.ckpt"]


@pytest.mark.parametrize(
    "name", ["../escaped", "/absolute", "runs/../../escaped", "leases/sweeper-1.jsonl", ".lock"]
)
def test_a_machine_cannot_write_outside_its_part_of_the_folder(home, name):
    lines = [{"file": name, "stamp": [1, 1], "offset": 0}, {"size": 0}, {"gone": []}]
    replies = io.BytesIO(
        b"Welcome!\nsweeper-mirror-1\n" + b"".join(json.dumps(line).encode() + b"\n" for line in lines)
    )
    with pytest.raises(EOFError, match="no part of a sweep folder"):
        Receiver(home, io.BytesIO(), replies).pull(False)


def set_aside(run_id, home, machine=None):
    """Do to the folders what `redo` does."""
    path, record = steering.draft(home, "redo", [run_id], History(home).sessions)
    for folder in filter(None, (machine, home)):
        write_json(folder.request(path.stem), record)
    History(home).steering.put_away(run_id)


def test_what_was_set_aside_on_a_live_machine_does_not_come_back(work, home, sync):
    work.finish("a")
    sync(True)
    set_aside("a", home, work.folder)
    sync(True)
    assert not home.run("a").exists() and not Results(home).runs[0].attempts
    assert [path.name for path in home.path.glob("set-aside/*/a/files/*")] == ["model.txt"]


def test_what_was_set_aside_stays_so_after_a_pull_and_a_second_lease(tmp_path, work, home):
    url = f"memory://{tmp_path.name}"
    work.save("a", 3)
    work.finish("a")
    push(work, url, True)
    Bucket(url, home).pull()
    set_aside("a", home)
    Bucket(url, home).pull()
    assert not home.run("a").exists()

    second = Folder(tmp_path / "second")
    sent = payload.sweep_files(Results(home))
    assert not any("/a/" in name for name in sent)
    mirror.copy(home, second, mirror.Changes({name: mirror.index(home)[name] for name in sent}, []))
    again = Work(second, LEASE)
    again.start("a")
    (second.run_dir("a") / "new.txt").touch()
    push(again, url, False)
    Bucket(url, home).pull()
    assert [path.name for path in home.run("a").rglob("*") if path.is_file()] == ["new.txt"]
    assert [one.name for one in Results(home).runs[0].attempts] == [again.name]
    assert len(list(home.path.glob("set-aside/*/a/*/checkpoints/3.ckpt"))) == 1


def test_files_are_sent_only_to_the_leases_own_machine(tmp_path, work):
    there = tmp_path / node_paths.SWEEP
    there.mkdir(parents=True)
    remote = Remote(["env", f"HOME={tmp_path}", "sh"], ["-c"], LEASE)  # a shell, as sshd would start
    work.finish("a")
    arguments = work.folder, ["runs/a/files/model.txt"], "requests/0001-abcdef.json", b"{}"
    with pytest.raises(Unreachable):
        remote.send(*arguments)
    (tmp_path / node_paths.mark(LEASE)).touch()
    remote.send(*arguments)
    assert files(Folder(there)) == {"runs/a/files/model.txt": b"model", "requests/0001-abcdef.json": b"{}"}
