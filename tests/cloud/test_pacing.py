"""Many launches on one account, against the stand-ins' rate limits and on a simulated clock."""

from dataclasses import replace

import pytest

from sweeper.backends.cloud.providers import direct
from sweeper.backends.cloud.providers.rest import NotRented
from tests.cloud.test_providers import BOOT, RTX4090, ranked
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

    def rent(pair):
        try:
            direct.rent(direct.APIS[cloud](), pair[0], pair[1], BOOT, 630, ids[pair[1]].append)
        except NotRented as error:
            failures.append(str(error))

    api.clock.side_by_side(rent, list(zip(offers, ids, strict=True)))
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
    [offer], serve = ranked(tmp_path, "vast").rentable, api._answer
    api._answer = lambda request: (
        (429, b"too frequent") if refused in request.path and api.clock.now < 400 else serve(request)
    )
    [machine] = direct.rent(direct.APIS["vast"](), offer, "ours", BOOT, 630, lambda _: None)
    assert list(api.instances) == list(api.attached) == [int(machine.id)]


def test_refusals_without_end_are_not_held_against_the_host(account, tmp_path):
    api = account("vast")
    [offer] = ranked(tmp_path, "vast").rentable

    def refuse(_):
        api.failure = 429, b"too frequent"

    with pytest.raises(NotRented, match="429") as failure:
        direct.rent(direct.APIS["vast"](), offer, "ours", BOOT, 630, refuse)
    assert not failure.value.avoid_days and not failure.value.of_account
