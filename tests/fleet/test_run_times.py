"""How long a fleet at work expects its runs to take."""

from dataclasses import asdict, replace

import pytest

from sweeper.model import GIB, Run, Sweep
from sweeper.offers.work import work_left
from sweeper.settings import Settings
from sweeper.store import grids, leases
from sweeper.store.folder import Folder
from sweeper.store.journal import Journal
from sweeper.store.remote.lease import FleetTerms
from sweeper.store.results import Results
from sweeper.worker.fleet_view import FleetView
from tests.cloud.folder_provider import offer

TERMS = FleetTerms("abc", 5.0, 2.0, 0.0)
A10, H100, CPU = offer(), offer(card="H100", gpu_memory_gib=80), offer(card=None, gpus=0, gpu_memory_gib=0)


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


class Fleet:
    """Is a sweep of four runs, named by their widths, with a lease for each of `offers`."""

    def __init__(self, path, offers, takes=None, **declared):
        self.folder, self.offers = Folder(path / "sweep"), offers
        self.folder.create()
        takes = {"takes": {"gpu": takes, "time": "1h"}} if takes else {}
        settings = Settings.model_validate({"entry": "train:main", **takes})
        runs = tuple(Run(str(width), {"width": width}, {}, **declared) for width in (1, 2, 4, 8))
        self.sweep = Sweep("sweep", "s.yaml", path, settings, ("width",), runs)
        grids.save(self.folder, self.sweep)
        times = {"limit": 1e12, "boot_by": 1e12, "setup_s": 600.0, "checkpoints_every_s": 600.0}
        for name, one in offers.items():
            leases.order(name, self.folder, offer=asdict(one), results="laptop", fleet=asdict(TERMS), **times)

    def measure(self, machine, seconds):
        journal, rented = Journal(self.folder), self.offers[machine]
        journal.write("start", usd_per_hour=1.0, lease=machine, cloud=rented.cloud, start=TERMS.start)
        for run_id, taken_s in seconds.items():
            journal.write("measured", run_id=run_id, card=rented.card, seconds=taken_s, peak_gpu_bytes=GIB)
        journal.close()

    def view(self, since=None):
        return FleetView(Results(self.folder), TERMS, 0.0, since)

    def seconds(self, run_id, machine, rented=None):
        return self.view().candidate(machine, rented or self.offers[machine]).load(run_id).alone_s


@pytest.mark.parametrize(
    ("takes", "declared", "rented"),
    [
        ("H100", {"takes_s": 3600.0}, A10),
        ("T4", {"takes_s": 3600.0}, H100),
        ("H100", {"takes_s": 3600.0}, H100),
        ("cpu", {"takes_s": 3600.0, "gpus": 0}, CPU),
        (None, {"tflop": 1e5, "min_seconds": 600.0}, A10),
    ],
)
def test_a_fleet_expects_the_time_that_plan_gave(tmp_path, takes, declared, rented):
    fleet = Fleet(tmp_path, {"one": rented}, takes, **declared)
    one_run = replace(fleet.sweep, runs=fleet.sweep.runs[:1])
    planned_s = work_left(one_run, fleet.folder).estimate(rented).hours * 3600
    assert fleet.seconds("1", "one") == pytest.approx(planned_s)


def test_a_time_on_a_cpu_says_nothing_of_a_gpu(tmp_path):
    assert not Fleet(tmp_path, {"one": A10}, "cpu", takes_s=3600.0).view().times.are_known


def test_runs_that_were_not_timed_follow_their_neighbours(tmp_path):
    fleet = Fleet(tmp_path, {"one": A10})
    fleet.measure("one", {"1": 100.0, "2": 200.0, "8": 800.0})
    assert fleet.seconds("4", "one") == pytest.approx(400, rel=0.05)


def test_what_was_timed_corrects_the_config_for_every_run_and_machine(tmp_path):
    fleet = Fleet(tmp_path, {"one": A10}, "A10", takes_s=3600.0)
    fleet.measure("one", {"8": 7200.0})
    assert [fleet.seconds("1", "one"), fleet.seconds("1", "new", A10)] == pytest.approx([7200, 7200])


@pytest.mark.parametrize(("takes", "slowness"), [({"takes": "A10", "takes_s": 100.0}, 3.0), ({}, 1.0)])
def test_a_machine_is_blamed_for_a_long_run_only_if_the_config_says_that_runs_are_alike(
    tmp_path, takes, slowness
):
    fleet = Fleet(tmp_path, {"one": A10, "two": A10}, **takes)
    fleet.measure("one", {"1": 100.0})
    fleet.measure("two", {"2": 300.0})
    assert fleet.seconds("4", "two") / fleet.seconds("4", "one") == pytest.approx(slowness)
    assert fleet.seconds("2", "two") == pytest.approx(300)


def test_without_a_config_a_slow_machine_shows_once_runs_have_proved_alike(tmp_path):
    fleet = Fleet(tmp_path, {"one": A10, "two": A10})
    fleet.measure("one", {"1": 100.0, "8": 100.0})
    fleet.measure("two", {"2": 300.0})
    assert [fleet.seconds("4", "one"), fleet.seconds("4", "two")] == pytest.approx([100, 300])


def test_a_run_keeps_its_own_time_whatever_another_gpu_has_timed(tmp_path):
    fleet = Fleet(tmp_path, {"one": A10, "two": H100})
    fleet.measure("one", {"1": 100.0, "8": 800.0})
    fleet.measure("two", {"2": 1000.0})
    assert fleet.seconds("2", "two") == pytest.approx(1000)
    assert fleet.seconds("2", "one") > 1000


def test_the_times_are_worked_out_again_only_after_news(tmp_path):
    fleet = Fleet(tmp_path, {"one": A10})
    first = fleet.view()
    assert fleet.view(first).times is first.times
    fleet.measure("one", {"1": 100.0})
    assert fleet.view(first).times.are_measured
