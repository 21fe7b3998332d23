import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from pydantic import ValidationError
from rich.console import Console

from sweeper import programs
from sweeper.backends.cloud.pricing import rank
from sweeper.backends.cloud.providers import accounts
from sweeper.cli.offers import offers_json, show_offers
from sweeper.errors import SweeperError
from sweeper.offers import prices, ranking
from sweeper.offers.clouds import TERMS
from sweeper.settings.cloud import CLOUDS, Cloud
from sweeper.store import leases
from sweeper.store.folder import Folder
from tests.cloud.markets import REAL_CATALOGS, Past, as_csv, put, row, sell, sign_up, sweep_of

OVERHEAD_H = (ranking.SETUP_S + ranking.ENDING_S) / 3600
A10_HOUR = 125 / 2 * 0.5 * 3600  # the TFLOP that an A10 does in an hour without bf16, at half of its peak


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "sweep")


@pytest.fixture
def ranked(tmp_path, folder):
    return lambda count=4, **options: rank(sweep_of(tmp_path, count, **options), folder)


def reasons(ranked):
    return {item.offer.instance: item.reason for item in ranked.rejected}


def shown(ranked):
    console = Console(file=io.StringIO(), width=80)
    show_offers(console, ranked)
    return console.file.getvalue()


def test_the_study_on_real_catalogs(ranked):
    if not REAL_CATALOGS.is_dir():
        pytest.skip("the rows of real catalogs are absent")
    shutil.copytree(REAL_CATALOGS, prices.path("aws").parents[1])
    sign_up("lambda", "api_key = a-key")
    tflop = [0.0435 * width**2 * 4000 for width in (1, 2, 4, 8, 16, 32, 64) for _ in range(3)]
    result = ranked(21, resources={"bf16": True}, tflop=tflop, min_seconds=1840, min_seconds_busy=True)
    why = reasons(result)
    assert "not built for Volta" in why["gpu_8x_v100"]
    assert why["g4dn.xlarge"] == why["gpu_1x_rtx6000"] == "no bf16 on Turing"
    assert "Arm host" in why["gpu_1x_gh200"]
    totals = [offer.est_usd for offer in result.offers]
    assert totals == sorted(totals) and 1 < totals[0] < 13
    assert {offer.cloud for offer in result.rentable} == {"lambda"}
    text = shown(result)
    assert all(
        word in text for word in ("cheapest", "fastest", "Lambda*", "rough", "Age of prices", "Nebius")
    )
    assert "…" not in text


@pytest.mark.parametrize(
    ("machine", "options", "reason"),
    [
        (row("MI300X", 1), {}, "not in sweeper's table"),
        (row("A10", 1, count=0.5), {}, "slice"),
        (row("A10", 1), {"gpus": 2}, "a run needs 2"),
        (row("A10", 1), {"gpu_memory_gib": 23}, "a run needs 23.0 GiB"),
        (row("A10", 1), {"cloud": {"min_gpu_memory_gib": 25}}, "min_gpu_memory_gib"),
        (row("A10", 1, cores=4), {"cpus": 6}, "too few cores"),
        (row("A10", 1, memory=4), {}, "too little memory"),
        (row("A10", 1), {"cloud": {"disk_gib": 600}}, "too little disk"),
        (row("A10", 1), {"cloud": {"cards": "A10G"}}, "cards"),
        (row("A10", 1, region="us-east-12"), {"cloud": {"regions": ["us-east-1", "eu"]}}, "regions"),
        (row("A10", 1, count=4), {"cloud": {"max_gpus": 2}}, "max_gpus"),
        (row("A10", 1), {"cloud": {"max_usd_per_hour": 0.99}}, "max_usd_per_hour"),
        (row("A100", 1, count=2), {"cloud": {"nvlink": True}}, "NVLink"),
        (row("GH200", 1), {}, "Arm host"),
    ],
)
def test_each_rejection_has_its_reason(ranked, machine, options, reason):
    sell("lambda", machine)
    result = ranked(**options)
    assert result.offers == []
    assert reason in reasons(result)[machine[0]]
    assert "No offer qualifies" in shown(result)


@pytest.mark.parametrize(
    ("machine", "limits"),
    [
        (row("A10", 1), {"min_gpu_memory_gib": 24, "max_usd_per_hour": 1, "max_gpus": 1, "regions": "US"}),
        (row("A100", 1, count=2, name="gpu_2x_a100_sxm4"), {"nvlink": True, "regions": "us-east"}),
        (row("GH200", 1), {"cards": ["GH200"]}),
    ],
)
def test_an_offer_at_the_limits_qualifies(ranked, machine, limits):
    sell("lambda", machine)
    assert [offer.instance for offer in ranked(cloud=limits).offers] == [machine[0]]


def test_a_long_sweep_goes_to_the_fast_card_and_a_short_one_to_the_cheap(ranked):
    sell("runpod", row("A10", 0.5), row("H100", 2))
    assert ranked(tflop=A10_HOUR).offers[0].card == "H100"
    assert ranked(tflop=A10_HOUR / 1000).offers[0].card == "A10"


def test_the_total_counts_set_up_the_idle_tail_and_the_disk(ranked):
    sell("runpod", row("A10", 1, count=2))
    [offer] = ranked(3, tflop=A10_HOUR, resources={"per_gpu": 1}).offers
    assert offer.basis == "spec"
    assert offer.est_hours == pytest.approx(2 + OVERHEAD_H)
    assert offer.est_usd == pytest.approx(offer.est_hours * (1 + offer.disk_gib * 0.10 / 730))


def test_finish_within_takes_the_cheapest_shape_that_meets_it(ranked):
    sell("lambda", row("A10", 1), row("A10", 8, count=4))

    def best(**limits):
        result = ranked(tflop=A10_HOUR, cloud=limits)
        return result.offers[0].shape, any("No offer meets" in note for note in result.notes)

    assert best() == ("1×A10", False)
    assert best(finish_within="4.2h") == ("2 × 1×A10", False)
    assert best(finish_within="3h") == ("4 × 1×A10", False)  # two would be late at the estimate's high end
    assert best(finish_within="90m") == ("4 × 1×A10", False)
    assert best(finish_within="90m", max_gpus=2) == ("2 × 1×A10", True)


def test_a_cloud_without_clusters_offers_single_machines(ranked):
    sell("runpod", row("A10", 1))
    assert [offer.machines for offer in ranked(tflop=A10_HOUR, cloud={"finish_within": "2h"}).offers] == [1]


def test_spot_pays_for_rework_which_without_checkpoints_can_outweigh_the_discount(ranked):
    sell("oci", row("A10", 1, spot=0.7))
    assert not any(offer.spot for offer in ranked(1, tflop=20 * A10_HOUR).offers)
    spot, steady = ranked(1, tflop=20 * A10_HOUR, cloud={"spot": True}).offers
    assert spot.spot and steady.est_hours < spot.est_hours < 1.05 * steady.est_hours
    assert not ranked(1, tflop=20 * A10_HOUR, command=["train"], cloud={"spot": True}).offers[0].spot


def test_unknown_work_gets_no_total_and_goes_by_price_per_throughput(ranked):
    sell("lambda", row("A10", 0.75), row("A100", 9, count=8), row("A100", 1.29), row("H100", 9))
    result = ranked(2)
    assert [offer.shape for offer in result.offers] == ["1×A100", "1×A10", "1×H100", "8×A100"]
    assert {(o.basis, o.est_hours, o.est_usd) for o in result.offers} == {("unknown", None, None)}
    assert "no total" in shown(result) and "sweeper.takes" in shown(result)


def test_a_sweep_without_gpus_gets_cpu_machines(ranked):
    sell(
        "aws",
        row("A10G", 0.01),
        row("", 0.02, name="t3.2xlarge", cores=8),
        row("", 0.3, name="m6a.2xlarge", cores=8),
        row("", 0.4, name="m6i.2xlarge", cores=8),
    )
    result = ranked(16, gpus=0)
    assert [(offer.instance, offer.card, offer.gpus) for offer in result.offers] == [("m6a.2xlarge", None, 0)]
    assert "burstable" in reasons(result)["t3.2xlarge"]


@pytest.mark.parametrize("where", [".", "bench/a10"])
def test_measurements_count_for_their_own_cloud_and_card_and_scale_to_the_rest(tmp_path, folder, where):
    sell("lambda", row("A10", 1), row("A100", 1))
    sell("runpod", row("A10", 1))
    sweep = sweep_of(tmp_path, 1, tflop=A10_HOUR)
    Past(folder.path / where, sweep, "lambda", "NVIDIA A10").measure(sweep.runs, 3600)
    found = {
        (o.cloud, o.card): (o.basis, round(o.est_hours - OVERHEAD_H, 2)) for o in rank(sweep, folder).offers
    }
    assert found == {
        ("lambda", "A10"): ("measured", 1),
        ("runpod", "A10"): ("scaled", 1),
        ("lambda", "A100"): ("scaled", 0.4),
    }


def test_one_card_measured_on_two_clouds_keeps_both_speeds(tmp_path, folder):
    sweep = sweep_of(tmp_path, 1)
    for cloud, price, seconds in (("lambda", 1, 3600), ("runpod", 0.7, 7200)):
        sell(cloud, row("A10", price))
        Past(folder.path, sweep, cloud, "NVIDIA A10").measure(sweep.runs, seconds)
    found = [(o.cloud, o.basis, round(o.est_hours - OVERHEAD_H)) for o in rank(sweep, folder).offers]
    assert found == [("lambda", "measured", 1), ("runpod", "measured", 2)]


def test_a_later_session_in_the_other_sharing_mode_replaces_no_measurement(tmp_path, folder):
    sell("lambda", row("A10", 1))
    sweep = sweep_of(tmp_path, 1)
    Past(folder.path, sweep, "lambda", "NVIDIA A10").measure(sweep.runs, 3600)
    later = Past(folder.path, sweep, "lambda", "NVIDIA A10", t=1.9e9)
    later.journal.write("measured", run_id=sweep.runs[0].id, card=later.card, seconds=60, sharing_mode="mps")
    [offer] = rank(sweep, folder).offers
    assert (offer.basis, offer.est_hours) == ("measured", pytest.approx(1 + OVERHEAD_H))


def test_the_table_and_the_json_have_ranges(ranked):
    sell("runpod", row("A10", 1))
    result = ranked(1, tflop=10 * A10_HOUR)
    [offer] = offers_json(result)["offers"]
    ends = [offer[f"est_hours{end}"] - OVERHEAD_H for end in ("_low", "", "_high")]
    assert ends == pytest.approx([20 / 3, 10, 20])
    assert offer["est_usd_high"] == pytest.approx(offer["est_hours_high"] * offer["usd_per_hour"], rel=1e-5)
    assert re.search(r"6\.[78]-20\.2 +~\$10\.22 +\$6\.8-20\.4 +spec", shown(result))


def test_a_time_on_the_cpu_says_nothing_of_a_card(tmp_path, folder):
    sell("lambda", row("A10", 1))
    sweep = sweep_of(tmp_path, 1)
    Past(folder.path, sweep, None, None).measure(sweep.runs, 3600, gpu_gib=0)
    assert rank(sweep, folder).offers[0].basis == "unknown"


def test_measured_set_up_replaces_the_assumed(tmp_path, folder):
    sell("lambda", row("A10", 1))
    sweep = sweep_of(tmp_path, 1)
    folder.create()
    terms = {"limit": 0, "boot_by": 0, "setup_s": 0, "results": "laptop", "checkpoints_every_s": 1}
    lease = leases.write(
        leases.order("one", folder, offer=asdict(rank(sweep, folder).offers[0]), **terms), "rented"
    )
    Past(folder.path, sweep, "lambda", "NVIDIA A10", lease="one", t=lease.start + 90).measure(sweep.runs, 600)
    assert rank(sweep, folder).offers[0].est_hours * 3600 == pytest.approx(90 + 600 + ranking.ENDING_S)


def test_measured_memory_needs_headroom_and_takes_the_place_of_the_guess(tmp_path, folder):
    sell("lambda", row("A10", 1), row("A100", 2), row("A100-80GB", 3))
    sweep = sweep_of(tmp_path, 2, cloud={"min_gpu_memory_gib": 80, "max_gpus": 1})
    past = Past(folder.path, sweep, "lambda", "NVIDIA A10").measure(sweep.runs[:1], 60, gpu_gib=21)
    assert [offer.card for offer in rank(sweep, folder).offers] == ["A100-80GB"]
    past.measure(sweep.runs[1:], 60, gpu_gib=21)
    result = rank(sweep, folder)
    assert [offer.card for offer in result.offers] == ["A100", "A100-80GB"]
    assert "21.0 GiB and headroom" in reasons(result)["1x_A10"]


def test_only_the_work_still_to_do_is_counted(tmp_path, folder):
    sell("runpod", row("A10", 1))
    sweep = sweep_of(tmp_path, 4, tflop=A10_HOUR, resources={"per_gpu": 1})
    past = Past(folder.path, sweep, "runpod", "NVIDIA A10")
    past.attempt(sweep.runs[0]).attempt(sweep.runs[1], "failed")
    past.attempt(sweep.runs[2], "waiting", checkpoint_bytes=1, progress=0.75)
    past.attempt(sweep.runs[3], "waiting", progress=0.75)  # its checkpoint never left the machine
    assert rank(sweep, folder).offers[0].est_hours == pytest.approx(1.25 + OVERHEAD_H)
    assert rank(sweep, folder, retry_failed=True).offers[0].est_hours == pytest.approx(2.25 + OVERHEAD_H)


def test_an_extended_run_is_charged_for_its_extension(tmp_path, folder):
    sell("runpod", row("A10", 1))
    short = sweep_of(tmp_path, 1, extent=100)
    past = Past(folder.path, short, "runpod", "NVIDIA A10").measure(short.runs, 3600)
    past.attempt(short.runs[0], checkpoint_bytes=1, extent=100)
    assert rank(short, folder).offers == []
    assert rank(sweep_of(tmp_path, 1, extent=300), folder).offers[0].est_hours == pytest.approx(
        2 + OVERHEAD_H
    )


def test_traffic_and_room_for_checkpoints_are_counted_once_their_size_is_known(tmp_path, folder):
    sell("aws", row("A10G", 1))
    sell("lambda", row("A10", 1))
    sweep = sweep_of(tmp_path, 100, tflop=1, cloud={"max_gpus": 1})
    Past(folder.path, sweep, None, None).attempt(sweep.runs[0], "waiting", checkpoint_bytes=3 * 10**9)
    result = rank(sweep, folder)
    [offer] = result.offers
    assert offer.est_usd - offer.est_hours * offer.usd_per_hour == pytest.approx(300 * 0.09)
    assert offer.disk_gib > 600 and "too little disk" in reasons(result)["1x_A10"]


def test_offline_the_clouds_are_skipped_with_a_note_and_nothing_is_written(ranked, tmp_path):
    result = ranked()
    assert (result.offers, result.rejected, list(tmp_path.iterdir())) == ([], [], [])
    assert "offline" in shown(result) and "RunPod" in shown(result)


@pytest.mark.parametrize("data", [b"<html>", as_csv(row("A10G", "$1.01"))])
def test_a_damaged_catalog_is_named_and_the_others_still_count(ranked, data):
    put(prices.path("aws"), data)
    sell("lambda", row("A10", 1))
    result = ranked(cloud={"clouds": ["aws", "Lambda"]})
    assert len(result.offers) == 1
    assert f"Skipped {prices.path('aws')}" in result.notes[0]


def test_an_unknown_card_names_the_file_and_the_key(ranked):
    with pytest.raises(SweeperError, match=r"sweep\.yaml: sweeper\.cloud\.cards: H1000 .* Did you mean H100"):
        ranked(cloud={"cards": ["H1000"]})


def test_json_has_the_promised_keys_and_text_stays_text(ranked):
    sell("lambda", row("A10", 1, region="[red]x"), row("V100", 1))
    result = ranked(1, tflop=1)
    document = json.loads(json.dumps(offers_json(result), allow_nan=False))
    keys = {"cloud", "region", "instance", "card", "gpus", "gpu_memory_gib", "spot", "usd_per_hour"}
    assert document["offers"][0].keys() >= keys | {"est_hours", "est_usd", "basis"}
    assert document["rejected"][0].keys() >= keys | {"reason"}
    assert "[red]x" in shown(result)


def test_a_cloud_is_set_up_when_it_has_a_key_and_its_package(monkeypatch):
    assert accounts.set_up_clouds() == set()
    sign_up("lambda", "api_key = a-key")
    sign_up("runpod", key="")
    sign_up("nebius")
    monkeypatch.setitem(sys.modules, "nebius", None)
    assert accounts.set_up_clouds() == {"lambda"}
    monkeypatch.setattr(programs, "PathFinder", SimpleNamespace(find_spec=lambda _: None))  # as in a uv tool
    hint = f"UV_PYTHON={sys.executable} uv pip install 'skypilot[nebius]'"
    assert accounts.how_to_set_up("nebius") == hint
    assert set(TERMS) == set(CLOUDS)


def test_ranking_loads_no_heavy_library():
    code = (
        "import sys, sweeper.backends.cloud.pricing; exit(len({'sky', 'torch', 'vastai'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"clouds": ["lamda"]}, "Did you mean lambda"),
        ({"clouds": "hyperbolic"}, "cannot release itself"),
        ({"regions": [False]}, "quotes"),
        ({"results": "my-bucket"}, "bucket URL"),
        ({"results": "s3://me:pass@bucket"}, "password"),
        ({"results_env": ["KEY=value"]}, "without values"),
        ({"min_reliability": 95}, "less than or equal to 1"),
        ({"finish_within": 5}, "unit"),
        ({"finish_within": "0s"}, "greater than 0"),
    ],
)
def test_a_bad_cloud_section_is_refused(section, message):
    with pytest.raises(ValidationError, match=message):
        Cloud.model_validate(section)
