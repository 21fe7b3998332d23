"""How `plan` puts fleets together and shows them."""

from dataclasses import replace

import pytest

from benchmarks import fleet as benchmark
from sweeper.backends.cloud.pricing import rank, spot_warning
from sweeper.cli.offers import offers_json
from sweeper.offer import Fleet, requests_usd
from sweeper.offers import ranking
from sweeper.offers.fleets import Planner
from sweeper.store.folder import Folder
from tests.cloud.markets import row, sell, sign_up, sweep_of
from tests.cloud.test_ranking import A10_HOUR, OVERHEAD_H, shown

HOURS = [4, 1, 1, 1]


@pytest.fixture
def ranked(url, tmp_path):
    sell("paperspace", row("A10", 1.0), row("A10", 5.0, count=4))

    def ranked(hours=HOURS, **cloud):
        cloud = {"results": url, "max_leases": 4, "finish_within": "4.5h"} | cloud
        tflop = [one * A10_HOUR for one in hours]
        sweep = sweep_of(tmp_path, len(hours), {"per_gpu": 1}, cloud=cloud, tflop=tflop)
        return rank(sweep, Folder(tmp_path / "sweep"), fleets=True)

    return ranked


def test_each_machine_is_paid_for_from_its_set_up_until_its_own_last_run(ranked):
    offers = ranked().offers
    fleet, single = offers[0], next(one for one in offers if not isinstance(one, Fleet))
    assert [one.est_hours - OVERHEAD_H for one in fleet.leases] == pytest.approx([4, 3])
    requests = sum(requests_usd(hours + OVERHEAD_H, 4 * hours / 7, machines=2) for hours in (4, 3))
    assert fleet.est_usd == pytest.approx(7 + 2 * OVERHEAD_H + requests)
    assert fleet.est_hours == pytest.approx(single.est_hours)
    assert single.est_usd == pytest.approx(2 * (4 + OVERHEAD_H) + requests_usd(4 + OVERHEAD_H, 4))
    assert fleet.est_usd_low < fleet.est_usd < fleet.est_usd_high


def test_without_a_deadline_one_machine_is_cheaper_than_a_fleet_of_its_kind(ranked):
    assert ranked(finish_within=None).offers[0].shape == "1×A10"


@pytest.mark.parametrize("limit", [{"max_leases": 3}, {"max_gpus": 3}, {"max_usd_per_hour": 3.5}])
def test_the_limits_are_on_the_whole_fleet(ranked, limit):
    offers = ranked(
        [1] * 12, **{"max_leases": 8, "finish_within": "1m", "max_gpus": 8, "max_usd_per_hour": 4.5} | limit
    ).offers
    assert max(len(one.leases) for one in offers if isinstance(one, Fleet)) == 3


@pytest.mark.parametrize("on_demand", [0, 1, 2])
def test_a_spot_fleet_keeps_machines_on_demand_unless_told_otherwise(ranked, on_demand):
    sell("aws", row("A10", 0.9, spot=0.3))
    told = {} if on_demand == 1 else {"min_on_demand": on_demand}
    offers = ranked([1] * 12, spot=True, **told).offers
    spot_fleets = [one for one in offers if isinstance(one, Fleet) and one.spot]
    assert min(sum(not one.spot for one in fleet.leases) for fleet in spot_fleets) == on_demand
    assert any(one.spot and not isinstance(one, Fleet) for one in offers) is (on_demand == 0)


def test_a_fleet_mixes_gpus_and_clouds_and_shows_what_it_is_made_of(ranked):
    sell("fluidstack", row("H100", 12.0))
    result = ranked([8, 1, 1], finish_within="3h")
    [first, *_] = offers_json(result)["offers"]
    assert (first["instance"], first["cloud"]) == ("fleet", "fluidstack+paperspace")
    assert [one["card"][:4] for one in first["leases"]] == ["H100", "A10", "A10"]
    assert first["est_usd"] == pytest.approx(sum(one["est_usd"] for one in first["leases"]), abs=1e-5)
    assert all(words in shown(result) for words in ("Mixed", "fleet of 3", " 2 × 1×A10", " 1×H100"))

    sign_up("paperspace")
    assert {one.cloud for one in ranked([8, 1, 1], finish_within="3h").rentable} == {"paperspace"}


def test_a_fleet_that_ends_early_is_preferred_if_it_costs_about_the_same(ranked, monkeypatch):
    monkeypatch.setattr(ranking, "_MACHINES", ())  # as on a marketplace
    assert (
        len(ranked([1] * 12, finish_within="4.2h", max_gpus=4).offers[0].leases) == 4
    )  # three would take 4.13 h


def test_without_a_bucket_single_leases_are_offered(ranked):
    result = ranked(results="wandb")
    assert not any(isinstance(one, Fleet) for one in result.offers)
    assert "A fleet needs a bucket in sweeper.cloud.results" in " ".join(result.notes)


def test_by_default_a_line_says_when_a_fleet_would_be_clearly_better(ranked, monkeypatch):
    monkeypatch.setattr(ranking, "_MACHINES", ())  # as on a marketplace
    result = ranked(max_leases=1)
    assert not any(isinstance(one, Fleet) for one in result.offers)
    assert "With sweeper.cloud.max_leases=2, a fleet of 2 would take about 4.13 h for $7.29." in result.notes
    assert "fleet" not in " ".join(ranked([1], max_leases=1).notes)


def test_a_rough_estimate_gets_more_time_to_spare_and_a_line_says_when_that_is_not_enough(
    ranked, monkeypatch
):
    monkeypatch.setattr(ranking, "_MACHINES", ())  # as on a marketplace
    roomy = ranked([1] * 12, finish_within="4.2h", max_leases=12)
    assert len(roomy.offers[0].leases) > 4 and roomy.offers[0].chance > 0.9
    assert "times in 10" not in " ".join(roomy.notes)
    tight = ranked([1] * 12, finish_within="4.2h", max_leases=3, max_gpus=3)
    assert "With this computer off, finish_within is met about 5 times in 10." in " ".join(tight.notes)


@pytest.mark.parametrize(("spot_usd", "is_chosen"), [(0.3, True), (0.9, False)])
def test_spot_is_chosen_only_where_it_saves_and_then_with_a_warning(ranked, spot_usd, is_chosen):
    sell("aws", row("A10", 1.1, spot=spot_usd))
    result = ranked([1] * 12, spot=True, max_leases=8)
    assert result.offers[0].spot is is_chosen
    assert ("Only this computer replaces a lost spot machine" in " ".join(result.notes)) is is_chosen


def test_the_disks_of_outbid_machines_are_in_the_price_and_in_the_warning():
    market = benchmark.Market(seed=0, size=21)
    needs, pricer = benchmark.pricing(21, benchmark.Terms(spot=True))
    spot = [pricer.priced(one) for one in market.offers if one.spot]
    deleted = [replace(one, host=replace(one.host, bid_usd_per_hour=None)) for one in spot]
    limits = needs.limits.model_copy(update={"finish_within": 200 * 3600, "min_on_demand": 0})
    dearer, cheaper = (Planner(offers, limits, pricer).fleets()[-1] for offers in (spot, deleted))
    assert dearer.est_usd > 1.2 * cheaper.est_usd
    assert "disk bills up to $0.38 a day" in spot_warning(spot) and "disk" not in spot_warning(deleted)


def test_on_a_marketplace_the_plan_is_in_time_where_a_plain_one_is_late():
    market = benchmark.Market(seed=5, size=21)
    planned, plain = (market.play(benchmark.Terms(is_plain=is_plain)) for is_plain in (False, True))
    assert planned.hours < 3 < plain.hours
    assert planned.usd < market.play(benchmark.Terms(as_fleet=False)).usd


def test_an_attached_laptop_replaces_a_slow_host_with_one_that_is_fast_enough_for_the_longest_run():
    market, terms = benchmark.Market(seed=0, size=21), benchmark.Terms(is_attached=True)
    market.slow = {one.instance for one in market.plan(terms).best.leases if one.card == "RTX5090"}
    assert market.play(terms).hours < 3 < market.play(benchmark.Terms()).hours
