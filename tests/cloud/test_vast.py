"""Searching and renting on Vast, against a stand-in for its API."""

import subprocess
import sys
import time
from dataclasses import asdict

import pytest

from sweeper.backends.cloud.machine import gpu_speed
from sweeper.backends.cloud.pricing import rank
from sweeper.backends.cloud.providers import direct
from sweeper.backends.cloud.providers.rest import Boot, NotRented
from sweeper.backends.cloud.providers.vast import marketplace
from sweeper.backends.cloud.providers.vast.api import Vast
from sweeper.backends.cloud.quote import quote
from sweeper.errors import SweeperError
from sweeper.offers import bad_hosts, gpu_specs, prices
from sweeper.store import leases
from sweeper.store.folder import Folder
from tests.cloud.markets import as_csv, put, row, sell, sweep_of
from tests.standins.cloud.vast_api import KEY, ask

HOUR = 165.2 / 2 * 0.5 * 3600  # the TFLOP that an RTX 4090 does in an hour without bf16, at half of its peak
BOOT = Boot("ssh-ed25519 AAAA me@laptop", "an/image", 0)


@pytest.fixture
def api(account):
    api = account("vast")
    api.asks.clear()
    return api


@pytest.fixture
def ranked(api, tmp_path):
    def ranked(*asks, hours=10, resources=None, **cloud):
        api.asks |= {one["id"]: one for one in asks}
        sweep = sweep_of(tmp_path, 1, tflop=hours * HOUR, cloud=cloud, resources=resources)
        return rank(sweep, Folder(tmp_path / "sweep"))

    return ranked


def order(ranked):
    return [int(offer.instance) for offer in ranked.rentable]


def rent(offer, boot_s=60, name="ours"):
    """Rent as a launch does, and release whatever a failure leaves."""
    ids = []
    try:
        return int(direct.rent(Vast(), offer, name, BOOT, boot_s, ids.append)[0].id)
    except NotRented:
        direct.terminate(Vast(), name, ids, all_known=True)
        raise


FLAWS = [
    ({"reliability": 0.9}, {}, "min_reliability"),
    ({"inet_down": 150.0}, {}, "min_download_mbps"),
    ({"cuda_max_good": 12.0}, {}, "driver"),
    ({"dlperf": 60.0}, {"min_dlperf": 80}, "min_dlperf"),
    ({"disk_space": 20.0}, {}, "disk"),
    ({"cpu_cores_effective": 1.0}, {}, "cores"),
    ({"cpu_ram": 4000}, {}, "memory"),
    ({"gpu_ram": 12288}, {"min_gpu_memory_gib": 24}, "GPU memory"),
    ({"gpu_name": "RTX 3090"}, {"cards": ["RTX4090"]}, "cards"),
    ({"gpu_name": "Tesla V100", "compute_cap": 700}, {}, "Volta"),
    ({"num_gpus": 4}, {"max_gpus": 2}, "max_gpus"),
    ({"dph_base": 2.0}, {"max_usd_per_hour": 1}, "max_usd_per_hour"),
    ({"bw_nvlink": 0.0}, {"nvlink": True}, "NVLink"),
    ({"hosting_type": 0}, {"datacenter_only": True}, "data centre"),
    ({"geolocation": "Norway, NO"}, {"regions": ["us"]}, "regions"),
]


@pytest.mark.parametrize(("flaw", "limits", "reason"), FLAWS)
def test_each_limit_is_sent_as_a_filter_and_checked_again(api, ranked, flaw, limits, reason):
    good = ask(1, 0.4, gpus=2, bw_nvlink=50.0, hosting_type=1)
    result = ranked(good | {"id": 2} | flaw, good, **limits)
    assert (order(result), result.rejected) == ([1], [])
    api.ignores_filters = True
    result = ranked(**limits)
    assert order(result) == [1]
    assert [reason in item.reason for item in result.rejected] == [True]


def test_an_api_that_ignores_the_filters_and_lists_eight_h200s_first_rents_us_what_we_chose(api, ranked):
    api.ignores_filters = True
    best = ranked(ask(1, 21.0, "H200", gpus=8), ask(2, 0.3), cards="RTX4090").rentable[0]
    rent(best)
    [instance] = api.instances.values()
    assert (instance["gpu_name"], instance["num_gpus"]) == ("RTX 4090", 1)
    assert (
        instance["dph_total"]
        == pytest.approx(best.usd_per_hour)
        == pytest.approx(0.3 + 0.18 * best.disk_gib / 720)
    )


def test_every_gpu_is_asked_for_by_a_name_that_means_it():
    for name, card in gpu_specs.GPU_SPECS.items():
        assert {gpu_specs.find(spelled, card.memory_gib).name for spelled in marketplace._names(name)} == {
            name
        }


@pytest.mark.parametrize(
    "flaw", [{"dlperf": 70.0}, {"storage_cost": 1.0}, {"inet_down_cost": 0.1}, {"inet_down": 10.0}]
)
def test_a_host_that_is_cheaper_by_the_hour_can_lose_on_the_whole_sweep(ranked, flaw):
    assert order(ranked(ask(1, 0.29), ask(2, 0.3), ask(3, 0.31), min_download_mbps=0)) == [1, 2, 3]
    assert order(ranked(ask(1, 0.29, **flaw), min_download_mbps=0)) == [2, 3, 1]


def test_live_offers_are_ranked_among_the_other_clouds_in_place_of_the_catalog(ranked):
    sell("runpod", row("RTX4090", 0.4))
    sell("vast", row("RTX4090", 0.01))
    found = [(offer.cloud, offer.instance) for offer in ranked(ask(1, 0.3), ask(2, 0.5)).offers]
    assert found == [("vast", "1"), ("runpod", "1x_RTX4090"), ("vast", "2")]


def test_a_host_that_ends_before_the_sweep_is_rejected(ranked):
    result = ranked(ask(1, 0.3, duration=5 * 3600.0))
    assert result.offers == [] and "take it back" in result.rejected[0].reason


@pytest.mark.parametrize(
    "damage",
    [{"reliability": None, "reliability2": None}, {"gpu_name": None}, {"num_gpus": "1"}, {"rented": True}],
)
def test_a_row_with_holes_in_it_is_not_rented(api, ranked, damage):
    api.ignores_filters = True
    assert order(ranked(ask(1, 0.1) | damage, ask(2, 0.3))) == [2]


@pytest.mark.parametrize(
    ("failure", "note"),
    [
        ((429, {"error": "search_quota_exceeded"}), "429: search_quota_exceeded"),
        ((401, {"msg": f"Invalid user key {KEY}"}), "vastai set api-key"),
        ((200, {"offers": None}), "cannot be read"),
    ],
)
def test_when_the_search_fails_the_catalog_is_shown_but_never_rented_from(api, ranked, failure, note):
    put(prices.path("vast"), as_csv(row("RTX4090", 0.3)))
    api.failure = failure
    result = ranked()
    assert (len(result.offers), result.rentable) == (1, [])
    assert note in result.notes[0] and KEY not in result.notes[0]


def test_an_interruptible_offer_gets_a_real_bid(api, ranked):
    best = ranked(ask(1, 0.4), ask(2, 0.4, min_bid=0.0), spot=True).rentable[0]
    assert (best.instance, best.spot) == ("1", True)
    rent(best)
    assert (api.orders[0]["price"], api.orders[0]["cancel_unavail"]) == (0.24, True)
    assert [instance["dph_total"] for instance in api.instances.values()] == [
        pytest.approx(best.usd_per_hour)
    ]


def test_the_ssh_key_is_registered_so_that_it_outlasts_vasts_rewriting(api, ranked):
    instance = rent(ranked(ask(1, 0.3)).rentable[0])
    assert api.attached == {instance: BOOT.public_key}


def test_an_offers_memory_is_already_its_share_of_the_hosts(ranked):
    found = ranked(ask(1, 0.3), ask(2, 0.2, cpu_cores_effective=4.0, cpu_ram=16384))
    assert sorted(round(offer.memory_gib) for offer in found.offers) == [16, 63]


def test_an_older_driver_will_do_where_torch_has_a_build_for_it_and_the_gpu(api, ranked):
    blackwell = {"gpu_name": "RTX 5090", "compute_cap": 1200, "gpu_ram": 32607}
    found = ranked(ask(1, 0.3, cuda_max_good=12.8), ask(2, 0.1, cuda_max_good=12.8, **blackwell))
    assert order(found) == [1] and "too old for CUDA 13.0" in found.rejected[0].reason


def test_the_key_is_read_from_where_vasts_client_puts_it(api, ranked, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str((tmp_path / ".config").rename(tmp_path / "xdg")))
    assert order(ranked(ask(1, 0.3))) == [1]


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"two_factor": True}, "Log in to Vast's console with your second factor"),
        ({"permissions": {"misc"}}, "instance_read and instance_write"),
        ({"permissions": {"misc", "instance_read"}}, "instance_read and instance_write"),
    ],
)
def test_a_key_that_can_search_and_not_rent_is_found_out_before_the_confirmation(
    api, tmp_path, change, advice
):
    api.asks[1] = ask(1, 0.3)
    vars(api).update(change)
    sweep = sweep_of(tmp_path, 1, cloud={"budget_usd": 5})
    assert order(rank(sweep, Folder(tmp_path / "sweep"))) == [1]
    with pytest.raises(SweeperError, match=advice):
        quote(sweep, Folder(tmp_path / "sweep"), retry_failed=False, partial=False)


def test_searches_are_paced_and_renting_waits_for_the_limit(api, ranked):
    for _ in range(3):
        found = ranked(ask(1, 0.3), spot=True)
    assert len(found.rentable) == 2 and 429 not in [status for _, status, _ in api.exchanges]
    assert [rent(found.rentable[0])] == list(api.instances)
    assert "ask_contract_id" in api.searches[-1]


def test_an_instance_is_found_beyond_the_first_page(api, ranked):
    for offer in ranked(*(ask(number, 0.3 + number / 100) for number in range(1, 28))).rentable:
        rent(offer)
    assert len(Vast().named("ours-head")) == 27


def test_a_rental_whose_answer_was_lost_is_found_by_its_label(api, ranked):
    [offer] = ranked(ask(1, 0.3)).rentable
    api.lost_answers = 1
    assert [rent(offer)] == list(api.instances)


@pytest.mark.parametrize(
    ("change", "spot", "reason", "rented"),
    [
        (lambda api: api.asks.clear(), False, "was gone", 0),
        (lambda api: api.taken.add(1), False, "was gone", 0),
        (lambda api: api.asks[1].update(dph_base=0.31), False, "price rose", 0),
        (lambda api: api.asks[1].update(storage_cost=0.5), True, "price rose", 0),
        (lambda api: api.asks[1].update(inet_up_cost=0.1), False, "traffic rose", 0),
        (lambda api: api.asks[1].update(gpu_name="RTX 3090"), False, "became one of 1×RTX3090", 0),
        (lambda api: api.asks[1].update(min_bid=0.29), True, "above ours", 0),
        (lambda api: setattr(api, "surcharge", 0.05), False, "price rose", 1),
        (lambda api: api.stuck.update({1: "exited"}), False, "exited before", 1),
        (lambda api: api.stuck.update({1: "unknown"}), False, "unknown before", 1),
        (lambda api: api.stuck.update({1: "offline"}), True, "offline before", 1),
        (lambda api: api.stuck.update({1: "stopped"}), True, "bid was beaten", 1),
    ],
)
def test_an_offer_that_is_not_as_shown_leaves_nothing_behind(api, ranked, change, spot, reason, rented):
    offer = ranked(ask(1, 0.3), spot=spot).rentable[0]
    change(api)
    with pytest.raises(NotRented, match=reason) as failure:
        rent(offer)
    assert failure.value.avoid_days
    assert (len(api.orders), api.instances) == (rented, {})


def test_a_host_that_does_not_boot_in_time_is_destroyed_and_other_instances_are_not(api, ranked):
    first, second = ranked(ask(1, 0.3), ask(2, 0.4)).rentable
    theirs = rent(second, name="theirs")
    api.stuck[1] = "loading"
    with pytest.raises(NotRented, match="did not boot"):
        rent(first, boot_s=0)
    assert list(api.instances) == [theirs]


def test_trouble_at_vast_is_not_held_against_the_host(api, ranked):
    [offer] = ranked(ask(1, 0.3)).rentable
    api.failure = 400, {"error": "insufficient_credit", "msg": "Your account lacks credit"}
    with pytest.raises(NotRented, match="lacks credit") as failure:
        rent(offer)
    assert failure.value.of_account and not failure.value.avoid_days


def test_a_remembered_host_is_avoided_in_all_its_offers_until_its_time_is_up(ranked, monkeypatch):
    bad_hosts.remember(1001, "it did not boot")
    with open(bad_hosts.path(), "a") as file:
        file.write('{"machine_id": 1002}\n{"machine_id": 10')
    result = ranked(ask(1, 0.3), ask(2, 0.4), ask(3, 0.35, machine_id=1001))
    assert order(result) == [2]
    assert {item.reason for item in result.rejected} == {"this host is being avoided: it did not boot"}
    later = time.time() + 31 * bad_hosts.DAY_S
    monkeypatch.setattr(time, "time", lambda: later)
    assert bad_hosts.avoided() == {}


@pytest.mark.slow
def test_skypilot_knows_a_leased_offer_through_the_plugin_and_not_without_it(api, ranked, tmp_path):
    """In a process of its own, as SkyPilot's state is global."""
    script = """
import sky
from sweeper.backends.cloud.providers.skypilot import provisioner

def price(region):
    resources = sky.Resources(infra=f"vast/{region}", instance_type="1")
    resources.validate()
    return resources.accelerators, round(resources.get_cost(3600), 3)

try:
    price("us-east-1")
except ValueError as error:
    print(error)
provisioner.replace_clients()
print(price("anywhere"))
"""
    terms = {"limit": 0, "boot_by": 0, "setup_s": 0, "results": "laptop", "checkpoints_every_s": 1}
    leases.order("lease", Folder(tmp_path / "sweep"), offer=asdict(ranked(ask(1, 0.3)).rentable[0]), **terms)
    sell("vast", row("RTX4090", 0.3))
    said = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path)
    assert "Invalid instance type" in said and said.endswith("({'RTX4090': 1}, 0.316)\n")


def test_a_host_is_far_too_slow_below_a_quarter_of_its_own_promise():
    assert gpu_speed.fault("RTX4090", 1.0, 80) is None
    assert "far slower than promised" in gpu_speed.fault("RTX4090", 1.0, 30)
    assert gpu_speed.fault("RTX4090", 0.5, 30) is None
    assert gpu_speed.fault("RTX4090", 1.0, gpu_speed.tflops("cpu", bf16=False, size=64, seconds=0))
