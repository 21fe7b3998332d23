"""A machine can be lost between any two calls. tests/app/test_cluster.py loses a real Ray node."""

from contextlib import suppress
from itertools import count
from types import SimpleNamespace

from sweeper.engine.ray import transfer
from sweeper.store import checkpoints
from sweeper.store.folder import Folder
from tests.cloud.folder_provider import Work, new_sweep


def lost_after(calls):
    disk, made = transfer.RemoteDisk(), count()

    def answer(method):
        def call(*arguments):
            if next(made) >= calls:
                raise ConnectionError
            return method(*arguments)

        return call

    return SimpleNamespace(stamps=answer(disk.stamps), read=answer(disk.read))


def test_a_checkpoint_counts_only_once_all_that_came_before_it_is_home(tmp_path):
    work = Work(new_sweep(tmp_path / "machine"), "lease")
    work.start("a")
    (work.folder.run_dir("a") / "own.txt").write_text("own")
    work.save("a", 1)
    work.folder.attempt("a", work.name).output.write_text("printed")
    saved = []
    for calls in range(12):
        home = Folder(tmp_path / str(calls))
        with suppress(ConnectionError):
            transfer.RunFiles(lost_after(calls), home, work.folder, "a", [work.name]).pull()
        attempt = home.attempt("a", work.name)
        saved.append(bool(checkpoints.committed([attempt])))
        if saved[-1]:
            assert attempt.output.read_text() == "printed"
            assert (home.run_dir("a") / "own.txt").read_text() == "own"
    assert saved[-1] and not saved[0]
