"""The cap on a fleet: the bucket's conditional writes, the funds, and whole fleets under simulated faults."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from sweeper.backends.cloud import fleet, instalments
from sweeper.backends.cloud.machine import job
from sweeper.model import Run
from sweeper.offers import budget
from sweeper.settings.cloud import Cloud
from sweeper.store.funds import Funds
from sweeper.sync import bucket_storage
from sweeper.sync.bucket_storage import BucketStorage, race
from sweeper.sync.client import Client
from sweeper.worker import supervisor
from tests.cloud.folder_provider import offer
from tests.fleet import simulator

SEEDS = [*range(60), 893]  # in the last, a machine leaves before the others have its journal


@pytest.fixture
def storage(url):
    return lambda **patience: BucketStorage(Client(url), **patience)


def test_a_race_passes_only_a_bucket_that_lets_one_writer_win_and_leaves_nothing(url, tmp_path):
    race(url)
    (tmp_path / "ignores-conditions").touch()
    with pytest.raises(OSError, match="8 of 8 writers"):
        race(url)
    assert not [path for path in (tmp_path / "bucket").rglob("*") if path.is_file()]


def test_a_write_whose_reply_was_lost_is_told_from_a_rivals_of_the_same_record(storage, tmp_path):
    (tmp_path / "loses-replies").touch()
    assert [storage().create("claims/a/1", {"session": "s"}) for _ in range(2)] == [True, False]
    assert storage().read("claims/a/1") == {"session": "s"}


def test_a_call_outlasts_a_short_outage_and_a_long_one_is_no_answer(storage, tmp_path, monkeypatch):
    (away := tmp_path / "away").touch()
    for call in (lambda one: one.read("a"), lambda one: one.list("a"), lambda one: one.create("a", {})):
        with pytest.raises(OSError, match="Could not connect"):
            call(storage())
    monkeypatch.setattr(bucket_storage.time, "sleep", lambda _: away.unlink())
    assert storage(patience_s=60).create("a", {})


def test_a_record_that_is_replaced_by_none_is_gone(storage):
    for record in ({"t": 1.0}, None):
        storage().replace("beat", record)
        assert storage().read("beat") == record


def test_leases_that_draw_at_once_get_the_cap_between_them(storage):
    with ThreadPoolExecutor(8) as pool:
        granted = list(pool.map(lambda name: Funds(storage(), 5.0).hold(name, 1.5), "abcdefgh"))
    assert sorted(granted) == [0, 0, 0, 0, 0.5, 1.5, 1.5, 1.5]
    assert sum(Funds(storage(), 5.0).held().values()) == 5


def test_a_closed_lease_frees_the_rest_and_can_draw_no_more(storage):
    machine, laptop = Funds(storage(), 5.0), Funds(storage(), 5.0)
    assert machine.hold("a", 4.0) == 4.0
    laptop.close("a", 1.0)
    assert machine.hold("a", 4.5) == 1.0 and laptop.hold("b", 9.0) == 4.0


def test_an_outage_in_the_middle_of_reading_the_funds_hides_no_grant(storage, monkeypatch):
    funds = Funds(ours := storage(), 5.0)
    funds.hold("a", 1.0)
    Funds(storage(), 5.0).hold("b", 3.0)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(ours, "read", Mock(side_effect=[ours.read("claims/funds/2"), OSError()]))
        funds.held()
    assert funds.hold("a", 5.0) == 2.0


def test_under_faults_the_cap_holds_and_nothing_is_left_billing():
    counts = sum((simulator.schedule(seed).counts for seed in SEEDS), Counter())
    seen = [*simulator.FAULTS, "rejoined", "resumed elsewhere"]
    seen += ["replaced as slow", f"halting: {job._SPENT}", f"halting: {job._CUT_OFF}", "ended: The job died."]
    seen += ["ended: The controller hung, and was ended.", "ended: The controller died, of signal 9."]
    assert all(counts[name] for name in seen), counts


@pytest.mark.parametrize("upload_lag_s", [0, 60])  # by which its last upload is older than its last heartbeat
def test_a_machine_that_ends_its_run_just_after_another_was_lost_stays_to_finish_that_ones(upload_lag_s):
    runs = [
        Run(name, {}, {}, tflop=size, min_seconds=60.0) for name, size in (("long", 2e5), ("short", 1.5e5))
    ]
    planned = [offer(instance="guard"), offer(instance="spot", spot=True)]
    world = simulator.World(0, runs, planned, 50.0, Cloud(max_leases=2))
    world.setup_s = iter([500.0, 400.0]).__next__

    def lose_it():
        provider.sleep(500 + world.seconds(runs[1], planned[0]) - 100)
        world.machines[1].power_off(world.now)
        copy = world.copies[world.machines[1].lease.id]
        copy.lease.machine.heard -= upload_lag_s

    provider = simulator.Actor(world, simulator.Reader(world), lambda: (provider.sleep(1), lose_it()))
    assert world.play().is_finished and world.counts["resumed elsewhere"] == 1


def test_a_run_whose_machine_is_lost_between_its_claim_and_its_upload_is_done_again(monkeypatch):
    def play():
        runs = [Run(name, {}, {}, tflop=size) for name, size in (("long", 2e5), ("short", 2e4))]
        planned = [offer(instance="a"), offer(instance="b")]
        world = simulator.World(0, runs, planned, 50.0, Cloud(max_leases=2), faults=["lose"], fault_rate=1.0)
        strike = world.maybe_strike
        world.maybe_strike = lambda actor, weight=1: weight > 1 and strike(actor)  # only at a run's end
        return world.play()

    world = play()
    assert world.is_finished and world.counts["lose"] == 1
    monkeypatch.setattr(simulator.Machine, "fetch", None)  # the claims are then trusted, as on a shared disk
    with pytest.raises(AssertionError, match="counts as done without its files"):
        play()


def test_a_machine_that_never_reaches_the_bucket_does_not_wait_with_the_money_for_its_set_up():
    world = simulator.World(0, [Run("a", {}, {}, tflop=2e4)], [offer()], 50.0, Cloud(max_leases=2))

    def setup_s():
        world.away_until = math.inf
        return 400.0

    world.setup_s = setup_s
    assert world.play().hours * 3600 < 400 + instalments.MOST_AHEAD_S + 300


def spend_what_was_asked_for(allowance, limit):
    allowance._funds.hold(allowance._lease.id, allowance._lease.usd_until(limit))
    allowance._timer.limit = limit


def free_all_its_money(funding, lease):
    funding._funds.close(lease.id, 0.0)


def stay_for_ever(cloud_job, exit):
    while True:
        cloud_job.tick()


@pytest.mark.parametrize(
    ("part", "name", "mistake", "found"),
    [
        (instalments.Allowance, "_hold_until", spend_what_was_asked_for, "the cap can be passed"),
        (fleet._FleetFunding, "settle", free_all_its_money, "the cap can be passed"),
        (supervisor, "HUNG_AFTER_CHECKS", math.inf, "left billing"),
        (job.CloudJob, "after", stay_for_ever, "left billing"),
        (job, "_WATCHDOG_S", math.inf, "left billing"),
        (simulator.Watchdog, "fires_at", property(lambda one: one.limit - budget.RELEASE_S), "left billing"),
    ],
)
def test_the_schedules_find_a_mistake(monkeypatch, part, name, mistake, found):
    monkeypatch.setattr(part, name, mistake)
    with pytest.raises(AssertionError, match=found):
        for seed in range(200):
            simulator.schedule(seed)
