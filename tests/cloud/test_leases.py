"""The life of a lease, on a provider that remembers what is billing."""

import itertools
import shutil
import time
from contextlib import suppress

import pytest

from sweeper.backends.cloud import billing, rent
from sweeper.backends.remote import follow, readiness, release
from sweeper.backends.remote.provider import CloudUnusable, NotLaunched
from sweeper.cli import listener as cli
from sweeper.errors import SweeperError, Unfinished
from sweeper.offer import Host
from sweeper.offers import bad_hosts
from sweeper.store import jsonl, leases
from sweeper.store.folder import Folder
from sweeper.store.journal import History
from sweeper.store.results import Results
from sweeper.sync import mirror
from sweeper.sync.bucket import Bucket
from tests.cloud.folder_provider import FolderProvider, new_sweep, offer, order, ordered

EAST, WEST = offer("east"), offer("west")


def quiet(text):
    pass


@pytest.fixture(autouse=True)
def hurried(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(release, "PAUSES_S", (0, 0))
    monkeypatch.setattr(readiness, "POLL_S", 0)
    for name in ("ROUND_S", "RECONNECT_S", "PATIENCE_S"):
        monkeypatch.setattr(follow, name, 0)
    monkeypatch.setattr(jsonl.os, "fsync", lambda descriptor: None)


@pytest.fixture
def provider(tmp_path):
    return FolderProvider(tmp_path / "machines")


@pytest.fixture
def folder(tmp_path):
    return new_sweep(tmp_path / "s")


def states(folder):
    return [run.state for run in Results(folder).runs]


class Died(BaseException):
    """The process is gone: no handler of its own gets to do anything."""


@pytest.mark.parametrize("fault", [Died, KeyboardInterrupt, OSError])
def test_a_fault_between_any_two_steps_leaves_no_machine_and_loses_no_result(tmp_path, monkeypatch, fault):
    append, hit = leases._append, set()
    for at in itertools.count():
        monkeypatch.setenv("HOME", str(home := tmp_path / str(at)))
        folder, provider, steps = new_sweep(home / "s"), FolderProvider(home / "machines"), []
        provider.fates += ["sold out", NotLaunched("no runtime"), "failed check"]

        def step(name, steps=steps, at=at):
            steps.append(name)
            if len(steps) == at + 1 or (fault is Died and len(steps) > at):
                hit.add(name)
                raise fault

        def stepped(path, event, values, home=home):
            ours = home / ".sweeper" in path.parents
            ours and step(f"before {event}")
            append(path, event, values)
            ours and step(f"after {event}")

        provider.step, lease = step, None
        monkeypatch.setattr(leases, "_append", stepped)
        with suppress(fault):
            lease = rent.rent([EAST, WEST, EAST, offer(instance="two")], order(folder), provider, quiet)
            follow.follow(lease, provider, quiet)
        provider.step = quiet
        monkeypatch.setattr(leases, "_append", append)

        where = f"at step {at}, {steps[at : at + 1]}"
        assert set(provider.billing) <= {one.id for one in leases.open_of_user()}, where
        if fault is not Died and lease is None:
            assert not provider.billing, where
        for one in leases.open_of_user():
            follow.end(one, provider, quiet)
        assert not provider.billing and not leases.open_of_user(), where
        if lease:
            assert states(folder) == ["done", "done"], where
        if len(steps) <= at:
            break
    events = ("ordered", "rented", "refused", "launched", "ready", "cancelled", "released", "collected")
    assert {"boot", "ssh", "terminated", *(f"after {event}" for event in events)} <= hit


def test_it_falls_down_the_list_and_pays_only_for_machines_that_it_got(provider, folder):
    provider.fates += ["sold out", "failed check"]
    provider.setup_log, said = "its GPU is Tesla T4, not A10", []
    lease = rent.rent([offer("a"), offer("b"), offer("c"), offer("d")], order(folder), provider, said.append)
    assert list(provider.billing) == [lease.id] and provider.rented == ["b", "c"]
    assert "Gave up on 1×A10 on lambda in b: its GPU is Tesla T4, not A10." in said
    assert [one.usd(time.time()) > 0 for one in leases.of_sweep(folder)] == [False, True, True]


def test_a_host_that_fails_its_checks_is_avoided_in_all_its_offers(provider, folder):
    provider.fates += ["sold out", "failed torch"]
    provider.setup_log = "it is far slower than promised"
    hosts = [Host(number, 1, 900, 90, 13, False, 99, 99, 0) for number in (1, 2, 2, 3)]
    offers = [offer(name, cloud="vast", host=host) for name, host in zip("abcd", hosts, strict=True)]
    rent.rent(offers, order(folder), provider, quiet)
    assert provider.rented == ["b", "d"]
    assert bad_hosts.avoided() == {2: "its torch step failed (it is far slower than promised)"}


def test_it_stops_after_three_paid_failures(provider, folder):
    provider.fates += [NotLaunched("no runtime")] * 5
    with pytest.raises(Unfinished, match=r"after trying 3 of 5 offers\. Nothing is billing"):
        rent.rent([offer(instance=name) for name in "abcde"], order(folder), provider, quiet)
    assert not provider.billing


def test_where_the_stock_is_not_known_the_type_is_varied_before_the_region(provider, folder):
    provider.fates += ["sold out"] * 3
    offers = [offer(region, instance=name) for name in "abc" for region in ("east", "west", "north")]
    rent.rent(offers, order(folder), provider, quiet)
    tried = [(one.offer.instance, one.offer.region) for one in leases.of_sweep(folder)]
    assert tried == [("a", "east"), ("b", "east"), ("c", "east"), ("a", "west")]


@pytest.mark.parametrize(("stage", "rented"), [("driver", ["a", "other"]), ("check", ["a", "b", "other"])])
def test_an_unsuitable_type_is_not_paid_for_three_times(provider, folder, stage, rented):
    provider.fates += [f"failed {stage}"] * (len(rented) - 1)
    rent.rent(
        [offer("a"), offer("b"), offer("c"), offer("other", instance="two")], order(folder), provider, quiet
    )
    assert provider.rented == rented


def test_a_machine_that_cannot_see_itself_is_released_and_its_cloud_is_left(provider, folder):
    provider.fates.append("failed release")
    provider.setup_log, said = "curl: (22) The requested URL returned error: 401", []
    lease = rent.rent([EAST, WEST, offer("other", cloud="aws")], order(folder), provider, said.append)
    assert provider.rented == ["east", "other"] and list(provider.billing) == [lease.id]
    assert "could not have released itself (curl: (22)" in said[1]


def test_a_cloud_whose_account_fails_is_tried_once(provider, folder):
    provider.fates += [CloudUnusable("bad key")]
    rent.rent([EAST, WEST, offer("other", cloud="aws")], order(folder), provider, quiet)
    assert provider.rented == ["east", "other"]


@pytest.mark.parametrize(("stage", "log"), [("setup", "oops"), ("install", "No solution found for foo")])
def test_a_fault_of_the_project_is_not_paid_for_twice(provider, folder, stage, log):
    provider.fates.append(f"failed {stage}")
    provider.setup_log = log
    with pytest.raises(SweeperError, match=log) as raised:
        rent.rent([EAST, WEST], order(folder), provider, quiet)
    assert raised.value.exit_status == 2 and provider.rented == ["east"] and not provider.billing


@pytest.mark.parametrize(
    ("fate", "clock_s", "why"), [("install", 0, "setup_timeout"), ("ready", 99, "clock")]
)
def test_a_slow_set_up_and_a_wrong_clock_are_given_up(provider, folder, fate, clock_s, why):
    provider.fates.append(fate)
    provider.clock_error_s = clock_s
    with pytest.raises(Unfinished):
        rent.rent([EAST], order(folder, setup_s=0.01), provider, quiet)
    assert why in leases.of_sweep(folder)[0].reason and not provider.billing


def test_the_budget_covers_all_leases_together(provider, folder):
    first = ordered(folder, usd_per_gb_out=1.0)
    leases.report(folder, first.id, "beat", bytes_out=3e9)
    rent.give_up(first, provider, "")
    dear, fits = offer("dear", est_usd=2.5), offer("fits", 2.0, est_usd=1.5)
    lease = rent.rent([dear, fits], order(folder, budget_usd=5), provider, quiet)
    assert provider.rented == ["fits"]
    assert lease.limit - lease.ordered == pytest.approx(3600, abs=30)
    assert rent.affordable(dear, 2.0, partial=True) and not rent.affordable(dear, 0.01, partial=True)


def test_a_release_is_retried_and_harmless_twice(provider, folder):
    lease = rent.rent([EAST], order(folder), provider, quiet)
    provider.failing_terminations = 2
    released = release.release(lease, provider, "first")
    assert not provider.billing and released.exact
    assert release.release(lease, provider, "second") == released


def test_a_release_that_is_not_confirmed_is_loud_and_stays_on_record(provider, folder, capsys):
    lease = rent.rent([EAST], order(folder), provider, quiet)
    cli.warn_of_overdue()
    assert capsys.readouterr().err == ""
    provider.failing_terminations = 3
    with pytest.raises(Unfinished, match=f"(?s)STILL BE BILLING.*500 Internal.*{lease.id}"):
        release.release(lease, provider, "")
    cli.warn_of_overdue()
    assert "sweeper down --all" in capsys.readouterr().err


def test_no_second_machine_is_rented_while_the_first_may_be_billing(provider, folder):
    provider.fates.append(NotLaunched("no runtime"))
    provider.failing_terminations = 99
    with pytest.raises(release.StillBilling):
        rent.rent([EAST, WEST], order(folder), provider, quiet)
    assert provider.rented == ["east"]


@pytest.mark.parametrize("discard", [False, True])
def test_down_pulls_first_unless_told_to_discard(provider, folder, discard):
    provider.finishes = False
    follow.end(rent.rent([EAST], order(folder), provider, quiet), provider, quiet, discard)
    assert not provider.billing and not leases.unsettled(folder)
    assert states(folder) == ["waiting" if discard else "done", "waiting"]
    assert bool(list(folder.path.rglob("3.ckpt"))) is not discard


def test_down_keeps_a_machine_whose_results_it_cannot_reach(provider, folder):
    lease = rent.rent([EAST], order(folder), provider, quiet)
    provider.reachable = False
    with pytest.raises(Unfinished, match="--discard"):
        follow.end(lease, provider, quiet)
    assert provider.billing


def test_a_look_leaves_a_waiting_machine_and_a_pull_releases_it(provider, folder):
    lease = rent.rent([EAST], order(folder), provider, quiet)
    assert Results(folder).state == "running"
    lease, fresh = follow.refresh(lease, provider)
    assert (
        fresh
        and provider.billing
        and "sweeper pull" in " ".join(billing.status_lines(leases.of_sweep(folder)))
    )
    follow.refresh(lease, provider, pull=True)
    assert not provider.billing and Results(folder).state == "finished"


def test_a_machine_that_outstayed_its_budget_is_pulled_before_it_is_released(provider, folder, monkeypatch):
    lease = rent.rent([EAST], order(folder), provider, quiet)
    monkeypatch.setattr(time, "time", lambda: lease.limit + 1)
    assert follow.refresh(lease, provider)[0].reason == "it was overdue"
    assert not provider.billing and states(folder) == ["done", "done"]


def test_a_vanished_machine_is_not_running(provider, folder):
    provider.finishes = False
    lease, _ = follow.refresh(rent.rent([EAST], order(folder), provider, quiet), provider)
    assert states(folder) == ["done", "running"]
    provider.billing.clear()
    lease = follow.follow(lease, provider, quiet)
    assert (lease.reason, lease.exact) == ("it was gone", False)
    assert states(folder) == ["done", "waiting"] and Results(folder).state == "stopped"


def test_results_that_could_not_be_fetched_are_not_forgotten(provider, folder, tmp_path):
    lease = rent.rent([EAST], order(folder, results=f"file://{tmp_path}/bucket"), provider, quiet)
    (tmp_path / "bucket").write_text("a file where the bucket should be")
    provider.billing.clear()
    with pytest.raises(Unfinished, match="sweeper pull"):
        follow.follow(lease, provider, quiet)
    assert leases.unsettled(folder) and not leases.open_of_user()
    (tmp_path / "bucket").unlink()
    follow.refresh(lease, provider)
    assert not leases.unsettled(folder)


def test_a_sweep_that_ended_while_the_laptop_slept_through_its_set_up_is_not_run_again(
    provider, folder, tmp_path
):
    url = f"memory://{tmp_path.name}"

    def sleep(step):
        for name, machine in list(provider.billing.items()) if step == "ssh" else []:
            leases.report(machine.folder, name, "left")
            Bucket(url, machine.folder).push(mirror.changes(History(machine.folder), name, {}, heavy=True))
            del provider.billing[name]

    provider.step = sleep
    lease = rent.rent([EAST, WEST], order(folder, results=url), provider, quiet)
    assert lease.released and not lease.vanished and provider.rented == ["east"]
    assert states(folder) == ["done", "done"]


def test_a_lease_outlives_its_folder(provider, folder):
    rent.rent([EAST], order(folder), provider, quiet)
    shutil.rmtree(folder.path)
    [lease] = leases.open_of_user()
    follow.end(lease, provider, quiet)
    assert not provider.billing and states(folder) == ["done", "done"]


def test_a_moved_folder_keeps_its_lease(provider, folder, tmp_path):
    rent.rent([EAST], order(folder), provider, quiet)
    moved = Folder(folder.path.rename(tmp_path / "moved"))
    follow.end(*leases.unsettled(moved), provider, quiet)
    assert not provider.billing and states(moved) == ["done", "done"] and not folder.path.exists()


def test_a_copied_folder_does_not_call_another_computers_machine_released(
    provider, folder, tmp_path, monkeypatch
):
    rent.rent([EAST], order(folder), provider, quiet)
    monkeypatch.setenv("HOME", str(tmp_path / "elsewhere"))
    with pytest.raises(Unfinished, match="another computer"):
        follow.end(*leases.unsettled(folder), provider, quiet)
    assert provider.billing and leases.unsettled(folder)
