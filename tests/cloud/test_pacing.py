"""Many launches on one account, against the stand-ins' rate limits and on a simulated clock."""

import io
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sweeper.backends.cloud import lease_guard, machines, rent
from sweeper.backends.cloud.providers import direct, skypilot
from sweeper.backends.cloud.providers.rest import NotRented
from sweeper.backends.remote.provider import BadHost, NotLaunched
from sweeper.store import jsonl, leases
from tests.cloud.folder_provider import FolderProvider, new_sweep, offer, order, ordered
from tests.cloud.test_providers import BOOT, RTX4090, ranked
from tests.project import wait_for
from tests.standins.cloud.vast_api import ask


def refusals(api):
    return sum(status == 429 for _, status, _ in api.exchanges)


@pytest.mark.parametrize("cloud", direct.APIS)
def test_24_machines_are_rented_and_released_at_once_and_no_request_is_refused(account, tmp_path, cloud):
    api = account(cloud)
    if cloud == "vast":
        api.asks, api.boot_s = {number: ask(number, 0.3) for number in range(1, 25)}, 180
    if cloud == "runpod":
        api.types[RTX4090].hosts *= 24
    offers = ranked(tmp_path, cloud, to_rent=True).rentable
    offers = offers if cloud == "vast" else [replace(offers[0]) for _ in range(24)]
    ids, failures = {f"lease-{number}": [] for number in range(24)}, []

    def boot(pair):
        try:
            direct.rent(direct.APIS[cloud](), pair[0], pair[1], BOOT, 630, ids[pair[1]].append)
        except NotRented as error:
            failures.append(str(error))

    api.clock.side_by_side(boot, list(zip(offers, ids, strict=True)))
    booted_s = api.clock.now
    print(
        f"{cloud}: {len(failures)} failed, {len(api.instances)} rented, {refusals(api)} refused, {booted_s:.0f} s"
    )
    assert (failures, len(api.instances), refusals(api)) == ([], 24, 0)
    api.clock.side_by_side(
        lambda name: direct.terminate(direct.APIS[cloud](), name, ids[name], True), list(ids)
    )
    print(f"released in {api.clock.now - booted_s:.0f} s")
    assert (api.instances, refusals(api)) == ({}, 0)
    assert booted_s < 400 and api.clock.now - booted_s < 130


@pytest.mark.parametrize("refused", ["/instances", "/ssh"])
def test_minutes_of_refusals_lose_no_machine_that_is_rented(account, tmp_path, refused):
    """Another program may be using the same key."""
    api = account("vast")
    [one], serve = ranked(tmp_path, "vast").rentable, api._answer
    api._answer = lambda request: (
        (429, b"too frequent") if refused in request.path and api.clock.now < 400 else serve(request)
    )
    [machine] = direct.rent(direct.APIS["vast"](), one, "ours", BOOT, 630, lambda _: None)
    assert list(api.instances) == list(api.attached) == [int(machine.id)]


def test_refusals_without_end_are_not_held_against_the_host(account, tmp_path):
    api = account("vast")
    [one] = ranked(tmp_path, "vast").rentable

    def refuse(_):
        api.failure = 429, b"too frequent"

    with pytest.raises(NotRented, match="429") as failure:
        direct.rent(direct.APIS["vast"](), one, "ours", BOOT, 630, refuse)
    assert not failure.value.avoid_days and not failure.value.of_account


@pytest.fixture
def provider(monkeypatch):
    """Is the real provider, with SkyPilot's own steps left out. Each set-up runs `set_up`."""

    def request(step, lease):
        if step == "prepare":
            found = {"suffix": "-user", "public_key": BOOT.public_key}
            jsonl.write_json(leases.private_dir(lease.id) / skypilot.PREPARED, found)
        else:
            provider.set_up(lease)

    monkeypatch.setattr(skypilot, "_request", request)
    monkeypatch.setattr(lease_guard.LaunchGuard, "add", lambda *_: None)
    provider = skypilot.SkyPilot()
    return provider


def test_set_ups_take_turns_unless_a_machines_time_is_running_out(account, provider, tmp_path):
    folder, begun, go = new_sweep(tmp_path / "s"), [], threading.Event()
    provider.set_up = lambda lease: (begun.append(lease.id), go.wait(), leases.write(lease, "launched"))
    names = [f"lease-{number}" for number in range(skypilot.SET_UPS + 1)]
    launches = [ordered(folder, name, cloud="paperspace") for name in names]
    late = ordered(folder, "late", cloud="paperspace")
    launches.append(replace(late, ordered=late.ordered - 3600))
    threads = [threading.Thread(target=provider.launch, args=(one, {}), daemon=True) for one in launches]
    for count, thread in enumerate(threads, 1):
        thread.start()
        wait_for(lambda count=count: len(begun) >= min(count, skypilot.SET_UPS))
    wait_for(lambda: "late" in begun)
    assert begun == [*names[:-1], "late"]
    go.set()
    wait_for(lambda: not any(thread.is_alive() for thread in threads))
    assert all(one.launched for one in leases.of_sweep(folder))


def test_no_host_is_blamed_when_skypilot_fails_on_this_computer(account, provider, tmp_path):
    api, folder = account("vast"), new_sweep(tmp_path / "s")
    lease = rent.write_down("lease", ranked(tmp_path, "vast").rentable[0], 5.0, order(folder))
    provider.set_up = lambda _: None
    with pytest.raises(NotLaunched) as failure:
        provider.launch(lease, {"resources": {"image_id": "docker:my/image"}})
    assert not isinstance(failure.value, BadHost)
    assert [(one["label"], one["image"]) for one in api.orders] == [("lease-user-head", "my/image")]
    assert provider.terminate(lease) and not api.instances


def test_a_launch_that_is_cancelled_while_it_waits_to_rent_rents_nothing(account, provider, tmp_path):
    api, folder = account("vast"), new_sweep(tmp_path / "s")
    lease = rent.write_down("lease", ranked(tmp_path, "vast").rentable[0], 5.0, order(folder))
    api.clock.sleep = lambda _: leases.write(lease, "cancelled")
    with direct.APIS["vast"]().account.renting, pytest.raises(NotLaunched, match="released"):
        provider.launch(lease, {"resources": {}})
    assert not api.orders and not leases.reread(lease).rented


def test_no_more_machines_are_rented_than_can_soon_be_set_up(account, tmp_path):
    provider, folder, go = FolderProvider(tmp_path / "m"), new_sweep(tmp_path / "s"), threading.Semaphore(0)
    provider.step = lambda name: name == "boot" and go.acquire()
    provider.fates += ["install"] * 24
    fleet = machines.Machines(folder, provider, SimpleNamespace(say=print), print)
    fleet.trials = SimpleNamespace(why_not=lambda *_: "", wait=lambda: None)
    for _ in range(24):
        fleet.rent([offer()], order(folder))
    try:
        for expected in (12, 13):
            wait_for(lambda expected=expected: len(provider.rented) >= expected)
            assert len(leases.of_sweep(folder)) == expected
            go.release()
    finally:
        go.release(24)
        fleet.close(everything=True)
    assert not provider.billing


def test_a_killed_command_has_its_launches_released_and_no_machine_that_is_launched(account, tmp_path):
    folder = new_sweep(tmp_path / "s")
    cut_short, launched, others = (ordered(folder, name) for name in "abc")
    leases.write(launched, "launched")
    code = (
        "import os; from sweeper.backends.cloud.lease_guard import LaunchGuard, leases\n"
        "guard = LaunchGuard(); guard.add(leases.get('a')); guard.add(leases.get('b')); os.killpg(0, 9)"
    )
    subprocess.run([sys.executable, "-c", code], start_new_session=True)
    wait_for(lambda: leases.reread(cut_short).collected)
    assert [one.id for one in leases.open_of_user()] == [launched.id, others.id]


def test_the_guard_finishes_a_release_and_leaves_the_results_to_be_fetched(tmp_path, monkeypatch):
    lease = ordered(new_sweep(tmp_path / "s"), "a")
    for event in ("launched", "cancelled"):
        leases.write(lease, event)
    monkeypatch.setattr(skypilot.SkyPilot, "terminate", lambda *_: True)
    monkeypatch.setattr(sys, "stdin", io.StringIO("a"))
    monkeypatch.setattr(sys, "argv", ["lease-guard"])
    lease_guard.main()
    assert leases.reread(lease).released and not leases.reread(lease).collected
