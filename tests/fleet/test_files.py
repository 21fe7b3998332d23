"""How files pass among a fleet's machines, each of which has its own copy of the sweep folder."""

import shutil
import time
from dataclasses import asdict

import pytest

from sweeper.store import leases, steering
from sweeper.store.folder import Folder
from sweeper.store.journal import History, Journal
from sweeper.store.jsonl import write_json
from sweeper.store.remote.job import LAPTOP
from sweeper.store.remote.lease import FleetTerms
from sweeper.sync import mirror
from sweeper.sync.fleet import FleetBucket, MachineCopy
from tests.cloud.folder_provider import Work, new_sweep, offer

FLEET = FleetTerms("abc", 5.0, 2.0, 0.0)


class Machine(Work):
    def __init__(self, lease, path):
        shutil.copytree(lease.folder.path, path)
        self.folder, self.lease = Folder(path), leases.get(lease.id, Folder(path))
        (path / "claims").mkdir()
        self.journal = Journal(self.folder)
        self.journal.write("start", usd_per_hour=1.0, lease=lease.id, start=FLEET.start)

    def begin(self, number, note):
        self.name = f"{number}-{self.journal.session[5:]}"
        self.journal.write("attempt", run_id="a", name=self.name, machine="m", gpus=[], claim=number)
        self.folder.run_dir("a").mkdir(parents=True, exist_ok=True)
        (self.folder.run_dir("a") / "note.txt").write_text(note)

    def push(self, heavy=True):
        copy = MachineCopy(self.lease, history := History(self.folder))
        copy.push(mirror.changes(history, self.lease.id, copy.have(), heavy))

    def pull(self):
        FleetBucket.of(self.lease).pull(History(self.folder), self.lease.id)


@pytest.fixture
def fleet(url, tmp_path):
    folder, terms = new_sweep(tmp_path / "laptop/demo"), {"results": url, "fleet": asdict(FLEET)}
    terms |= dict.fromkeys(("limit", "boot_by", "paid_until"), time.time() + 3600)
    terms |= {"offer": asdict(offer()), "setup_s": 600.0, "checkpoints_every_s": 60.0}
    ordered = [leases.order(f"sweeper-{number}", folder, **terms) for number in (1, 2)]
    return FleetBucket(url, folder, FLEET), *(Machine(one, tmp_path / one.id / "demo") for one in ordered)


def brought_home(laptop):
    laptop.pull(History(laptop.folder), LAPTOP)
    return {path.name: path.read_text() for path in laptop.folder.run_dir("a").iterdir()}


def checkpoints(folder):
    return sorted(path.name for path in folder.path.rglob("*.ckpt"))


@pytest.mark.parametrize("stale_first", [False, True])
def test_a_machine_that_was_taken_for_dead_overwrites_nothing_of_its_successors(fleet, stale_first):
    laptop, first, second = fleet
    first.begin(1, "first")
    first.save("a", 3)
    first.push()
    second.pull()
    assert checkpoints(second.folder) == checkpoints(first.folder) != []
    second.begin(2, "second")
    second.finish("a")
    (first.folder.run_dir("a") / "note.txt").write_text("stale, and the newest")
    (first.folder.run_dir("a") / "extra.txt").write_text("stale")
    for machine in (first, second) if stale_first else (second, first):
        machine.push()
        files = brought_home(laptop)
    assert files == {"note.txt": "second", "model.txt": "model"}


def test_a_run_that_is_put_back_leaves_with_its_checkpoint_at_once(fleet):
    _, first, second = fleet
    first.begin(1, "first")
    first.save("a", 3)
    first.push(heavy=False)
    second.pull()
    assert not checkpoints(second.folder)
    first.journal.write(
        "end", ended=time.time(), run_id="a", name=first.name, reason="paused", state="waiting"
    )
    first.push(heavy=False)
    second.pull()
    assert checkpoints(second.folder)


def test_a_machine_uploads_nothing_that_it_has_from_another(fleet):
    laptop, first, second = fleet
    first.begin(1, "first")
    first.finish("a")
    first.push()
    second.pull()
    second.push()
    assert list(laptop.listing(second.lease.id).files) == [f"journal/{second.journal.session}.jsonl"]


def test_the_laptops_requests_reach_every_machine(fleet):
    laptop, *machines = fleet
    write_json(*steering.draft(laptop.folder, "stop", ["b"], {}))
    laptop.publish()
    for machine in machines:
        machine.pull()
        assert len(steering.paths(machine.folder)) == 1
