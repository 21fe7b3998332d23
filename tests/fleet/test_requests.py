"""What a rented machine asks of its bucket, and what it sends there."""

import json
import os
import random
import shutil
import time
from collections import Counter
from dataclasses import asdict

import fsspec
import pytest

from sweeper.backends.cloud.machine import rented_machine
from sweeper.backends.cloud.machine.fleet_link import FleetLink
from sweeper.backends.cloud.machine.rented_machine import RentedMachine
from sweeper.backends.cloud.machine.uploader import Uploader
from sweeper.backends.remote import node_paths
from sweeper.offer import LAPTOP_REQUESTS_USD, READ_USD, WRITE_USD, Host
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.remote.job import LAPTOP
from sweeper.store.remote.lease import FleetTerms
from sweeper.store.results import Results
from sweeper.sync import destination, mirror
from sweeper.sync.bucket import Bucket
from sweeper.sync.fleet import FleetBucket
from tests.cloud.folder_provider import Work, new_sweep, offer
from tests.standins.buckets.standin_bucket import StandinBucket

FLEET = FleetTerms("abc", 5.0, 2.0, 0.0)


@pytest.fixture
def asked(url):
    """Counts the bucket's requests, and the bytes that it is sent."""
    asked = Counter()

    class Counting(StandinBucket):
        def pipe_file(self, path, value, **options):
            asked.update(writes=1, sent=len(value))
            super().pipe_file(path, value, **options)

        def cat_file(self, path, start=None, end=None, **_):
            # Without a range, s3fs asks for the size first (`_cat_file` in its core.py).
            asked.update(reads=1 if start is not None else 2)
            return super().cat_file(path, start, end)

    fsspec.register_implementation("standin", Counting, clobber=True)
    return asked


class Rented:
    """Is a machine on which run `a` has begun, and the laptop's folder as it was at the launch."""

    def __init__(self, path, url, in_fleet=False, **shape):
        self.laptop, folder = new_sweep(path / "laptop/demo"), Folder(path / "machine" / node_paths.SWEEP)
        terms = dict.fromkeys(("limit", "boot_by", "paid_until"), time.time() + 3600)
        terms |= {"offer": asdict(offer(**shape)), "setup_s": 600.0, "checkpoints_every_s": 60.0}
        terms |= {"fleet": asdict(FLEET)} if in_fleet else {}
        self.lease = leases.order("sweeper-1", self.laptop, results=url, **terms)
        shutil.copytree(self.laptop.path, folder.path)
        if in_fleet:
            folder.share()
        self.work = Work(folder, self.lease.id)
        self.work.start("a")
        self.machine = RentedMachine(leases.get(self.lease.id, folder), path / "machine")

    def add(self, name, content, mode="ab"):
        (path := self.work.folder.path / name.format(self.work.name)).parent.mkdir(exist_ok=True)
        before = path.stat().st_mtime if path.exists() else 0
        with open(path, mode) as file:
            file.write(content)
        os.utime(path, (before + 1,) * 2)

    def pull(self):
        destination.of(self.lease).pull()
        return contents(self.laptop)


def contents(folder):
    names = mirror.stamps(folder.path, "runs", "journal")
    return {name: (folder.path / name).read_bytes() for name in names}


def lines(chance, count):
    return "".join(f"step {step:6d} loss {chance.random():.4f}{' ' * 35}\n" for step in range(count)).encode()


@pytest.mark.parametrize("name", ["runs/a/{}/output.log", "runs/a/files/events.out"])
@pytest.mark.parametrize("in_fleet", [False, True])
def test_a_growing_file_is_not_sent_again_and_again(tmp_path, url, asked, name, in_fleet):
    rented, chance = Rented(tmp_path, url, in_fleet), random.Random(0)
    for _ in range(60):
        rented.add(name, lines(chance, 1000))
        rented.work.log("a", step=0, values={"loss": chance.random()})
        rented.machine.report("beat")
        rented.machine.upload(heavy=True)
    assert asked["sent"] < 3.4e6  # the file's size. Sent whole each time, it is 103 MB
    assert asked["writes"] < (125 if in_fleet else 72)
    assert rented.pull() == contents(rented.work.folder)


@pytest.mark.parametrize("seed", range(6))
def test_a_pull_has_all_that_was_uploaded_whatever_files_and_uploads_do(tmp_path, url, monkeypatch, seed):
    rented, chance = Rented(tmp_path, url, in_fleet=seed % 2), random.Random(seed)
    real, names = StandinBucket.pipe_file, ["runs/a/{}/output.log", "runs/a/files/x", "runs/a/files/y"]

    def fail_some(self, *args, **options):
        if (luck := chance.random()) > 0.05:
            real(self, *args, **options)
        if luck < 0.1:  # before the write or after it
            raise ConnectionError

    monkeypatch.setattr(StandinBucket, "pipe_file", fail_some)
    for _ in range(40):
        for name in chance.sample(names, 2):
            mode = "ab" if name.endswith(".log") else chance.choice(["ab", "ab", "wb"])
            rented.add(name, chance.randbytes(chance.choice([1, 10, 3000, 70_000])), mode)
        if chance.random() < 0.1:  # its job is started again
            rented.machine = RentedMachine(rented.machine.lease, rented.machine.home)
        trouble = Uploader(rented.machine).push(heavy=True)
        if chance.random() < 0.5:
            pulled = rented.pull()
            assert trouble or pulled == contents(rented.work.folder)


@pytest.mark.parametrize("first_vanished", [False, True])
def test_at_the_end_the_copy_is_a_plain_sweep_folder(tmp_path, url, first_vanished):
    rented, chance = Rented(tmp_path, url), random.Random(0)
    for _ in range(3):
        rented.add("runs/a/{}/output.log", chance.randbytes(50_000))
        rented.add("runs/a/files/own.log", b"a line\n")
        rented.machine.upload(heavy=False)
    expected = contents(rented.work.folder)
    if first_vanished:  # the next machine has none of its files
        shutil.rmtree(rented.work.folder.runs)
        Bucket(url, rented.work.folder).push(mirror.Changes({}, []))
    else:
        rented.machine.report("ended", why="")
        rented.machine.upload(heavy=True)
    [copy] = map(Folder, (tmp_path / "bucket").iterdir())
    assert contents(copy) == expected and not list(copy.path.glob(".parts/*"))
    assert {len(entry) for entry in json.loads((copy.path / ".index.json").read_text()).values()} == {2}
    assert Results(copy).runs[0].attempts


def test_an_index_that_has_not_changed_is_not_read_again(tmp_path, url, asked):
    rented = Rented(tmp_path, url, in_fleet=True)
    bucket, reads = FleetBucket.of(rented.lease), []
    for has_news in (True, False, True):
        if has_news:
            rented.work.log("a", step=0, values={})
            rented.machine.upload(heavy=True)
        asked.clear()
        bucket.pull(History(rented.laptop), LAPTOP)
        reads.append(asked["reads"])
    assert reads == [1, 0, 1] and contents(rented.laptop) == contents(rented.work.folder)


def test_the_heartbeat_goes_out_while_transfers_take_up_every_connection(tmp_path, url):
    beats = []

    class Throttled(StandinBucket):
        """Has one connection for each client, where botocore has ten. A transfer lasts until a heartbeat is out."""

        is_busy = False

        def _reach(self, path):
            assert not self.is_busy, "it would wait for the transfer"
            return super()._reach(path)

        def hold(self):
            self.is_busy = True
            link._beat()
            beats.append(self)
            self.is_busy = False

        def put_file(self, *paths, **_):
            self.hold()
            super().put_file(*paths)

        def get_file(self, *paths, **_):
            self.hold()
            super().get_file(*paths)

    fsspec.register_implementation("standin", Throttled, clobber=True)
    rented = Rented(tmp_path, url, in_fleet=True)
    link = FleetLink(rented.machine, Uploader(rented.machine), lambda: 700.0)
    rented.work.save("a", 1)
    rented.machine.upload(heavy=True)
    next(rented.work.folder.path.rglob("*.ckpt")).unlink()
    link._bucket.pull(History(rented.work.folder), "another")
    assert len(set(map(id, beats))) == 2 and list(tmp_path.glob("bucket/*/*/journal/*.live.json"))


def test_the_bill_has_received_traffic_and_every_request(tmp_path, url, asked, monkeypatch):
    monkeypatch.setattr(rented_machine, "_traffic", lambda: (0, 30e9))
    host = Host(1, 1.0, 500.0, 1.0, 12.8, False, 100.0, 100.0, usd_per_gb_in=0.02)
    rented = Rented(tmp_path, url, host=host, usd_to_start=0.1)
    rented.machine.upload(heavy=True)
    rented.machine.report("beat", **rented.machine.usage()._asdict())
    # After a restart the counters begin again.
    monkeypatch.setattr(rented_machine, "_traffic", lambda: (0, 5e9))
    machine = RentedMachine(leases.reread(rented.machine.lease), rented.machine.home)
    machine.report("beat", **machine.usage()._asdict())
    cost = Results(machine.folder).cost
    assert cost.line_usd("traffic") == pytest.approx(35 * 0.02)
    least = asked["writes"] * (WRITE_USD + READ_USD) + asked["reads"] * READ_USD
    assert least <= cost.line_usd("requests") - LAPTOP_REQUESTS_USD < 1.05 * least
    assert sum(cost.lines.values()) == cost.bill


def test_a_runs_own_log_is_sent_though_it_has_grown_since_the_folder_was_listed(tmp_path, url, monkeypatch):
    rented = Rented(tmp_path, url)
    path, real = rented.work.folder.run_dir("a") / "train.csv", mirror.for_upload
    path.write_text("1\n")
    rented.machine.upload(heavy=True)

    def after_a_line(*given):
        path.write_text("1\n2\n3\n")
        os.utime(path, (0, time.time() + 5))
        return real(*given)

    path.write_text("1\n2\n")
    monkeypatch.setattr(mirror, "for_upload", after_a_line)
    assert Uploader(rented.machine).push(heavy=True) is None
    assert rented.pull()["runs/a/files/train.csv"] == b"1\n2\n3\n"
