"""Vast's search filters, and its search results as offers.

A host's speed is its `dlperf` against the median for its GPU. Its price includes the disk that sweeper asks for.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import replace

from sweeper.backends.cloud.providers.rest import Row, printable
from sweeper.offer import Host, Offer
from sweeper.offers import gpu_specs
from sweeper.offers.needs import Needs

_BID_MARGIN = 1.2  # a bid at the very minimum loses to the next renter
_HOURS_A_MONTH = 720  # Vast's month
_ENOUGH_HOSTS = 3  # to tell what is usual for a GPU
_FASTEST = 1.2  # hosts report their own scores, so a lead counts only this far


def filters(needs: Needs) -> Row:
    """Return the filters that narrow a search. `Needs` checks whatever comes back all the same."""
    limits = needs.limits
    query: Row = {
        "gpu_arch": {"eq": "nvidia"},
        "num_gpus": {"gte": max(needs.gpus, 2 if limits.nvlink else 1)},
        "compute_cap": {"gte": 10 * max(min(needs.build.capabilities), 80 if needs.bf16 else 0)},
        "cuda_max_good": {"gte": needs.build.least_cuda()},
        "cpu_cores_effective": {"gte": needs.cores},
        "cpu_ram": {"gte": round(needs.memory_gib * 1024)},
        "disk_space": {"gte": needs.disk_gib},
        "reliability": {"gte": limits.min_reliability},
        "inet_down": {"gte": limits.min_download_mbps},
    }
    # In MiB as the driver reports them, which for a GPU sold as 24 GB may be 22.5 GiB.
    if gib := max(needs.peak_gpu_gib / needs.gpu_headroom, 0.92 * needs.least_gpu_gib):
        query["gpu_ram"] = {"gte": math.floor(gib * 1000)}
    if needs.cards:
        query["gpu_name"] = {"in": sorted({name for model in needs.cards for name in _names(model)})}
    if limits.max_gpus:
        query["num_gpus"]["lte"] = limits.max_gpus
    if limits.max_usd_per_hour:
        query["dph_total"] = {"lte": limits.max_usd_per_hour}
    if limits.min_dlperf:
        query["dlperf"] = {"gte": limits.min_dlperf}
    if limits.datacenter_only:
        query["datacenter"] = {"eq": True}
    if limits.nvlink:
        query["bw_nvlink"] = {"gt": 0}
    countries = sorted(region.upper() for region in limits.regions)
    if countries and all(len(country) == 2 and country not in _CONTINENTS for country in countries):
        query["geolocation"] = {"in": countries}
    return query


_CONTINENTS = ("AF", "AS", "EU", "NA", "OC", "SA")
_NAMES = {
    "A100": ("A100 PCIE", "A100 SXM4"),
    "A100-80GB": ("A100 PCIE", "A100 SXM4"),
    "H100": ("H100 SXM",),
    "H100-PCIe": ("H100 PCIE",),
    "GH200": ("GH200 SXM",),
    "V100-32GB": ("Tesla V100",),
    "RTX6000": ("Q RTX 6000",),
    "RTX8000": ("Q RTX 8000",),
    "RTXPRO6000": ("RTX PRO 6000 WS", "RTX PRO 6000 S"),
    **{name: (f"Tesla {name}",) for name in ("K80", "P4", "P40", "P100", "V100", "T4")},
    **{name: (f"RTX {name}",) for name in ("A4000", "A4500", "A5000", "A6000")},
}


def _names(model: str) -> tuple[str, ...]:
    """Return Vast's spellings of a GPU's name."""
    spaced = model.replace("RTX", "RTX ").replace("Ti", " Ti").replace("-Ada", "Ada").replace("-", " ")
    return _NAMES.get(model, (spaced,))


def number(row: Row, key: str) -> float:
    """Return a positive figure, or 0 for one that is missing or is no figure. That fails every minimum."""
    value = row.get(key)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) and value > 0 else 0.0


def disk_usd_per_hour(row: Row, disk_gib: int) -> float:
    return number(row, "storage_cost") * disk_gib / _HOURS_A_MONTH


def offer_from(row: Row, bid: bool, disk_gib: int) -> Offer | None:
    """Return a search result as an offer, or None if it cannot be rented or has no price."""
    gpus = int(number(row, "num_gpus"))
    price = number(row, "min_bid") if bid else number(row, "dph_base") or number(row, "dph_total")
    is_free = row.get("rentable", True) and not row.get("rented")
    is_verified = row.get("verification", "verified") == "verified"
    if not (is_free and is_verified and price and gpus and number(row, "id") and number(row, "machine_id")):
        return None
    if bid:
        price = round(max(price * _BID_MARGIN, 0.001), 4)
    usd_per_hour = price + disk_usd_per_hour(row, disk_gib)
    name, reported_gib = printable(row.get("gpu_name")), number(row, "gpu_ram") / 1024
    spec = gpu_specs.find(name, reported_gib)
    return Offer(
        cloud="vast",
        region=printable(row.get("geolocation")).strip(", "),
        instance=str(int(row["id"])),
        card=spec.name if spec else name,
        gpus=gpus,
        machines=1,
        gpu_memory_gib=gpu_specs.memory_as_sold(spec, reported_gib) if spec else round(reported_gib),
        cores=number(row, "cpu_cores_effective"),
        memory_gib=number(row, "cpu_ram") / 1024,  # already the offer's share of the host's
        disk_gib=disk_gib,
        spot=bid,
        usd_per_hour=usd_per_hour if bid else max(usd_per_hour, number(row, "dph_total")),
        usd_per_gb_out=number(row, "inet_up_cost"),
        in_stock=True,
        arm=row.get("cpu_arch") == "arm64",
        host=Host(
            machine_id=int(row["machine_id"]),
            reliability=number(row, "reliability") or number(row, "reliability2"),
            download_mbps=number(row, "inet_down"),
            dlperf=number(row, "dlperf") / gpus,
            cuda=number(row, "cuda_max_good"),
            nvlink=number(row, "bw_nvlink") > 0,
            free_disk_gib=number(row, "disk_space"),
            hours_left=number(row, "duration") / 3600 or 24 * 365,  # no end date is set
            usd_per_gb_in=number(row, "inet_down_cost"),
            bid_usd_per_hour=price if bid else None,
            datacenter=row.get("hosting_type") == 1,
        ),
    )


def with_speeds(offers: list[Offer]) -> list[Offer]:
    """Set each host's score against the usual one for its GPU, so that it compares with other clouds."""
    per_tflops: dict[str, dict[int, float]] = defaultdict(dict)
    for offer in offers:
        if offer.host and offer.host.dlperf and (spec := gpu_specs.GPU_SPECS.get(offer.card or "")):
            per_tflops[spec.name][offer.host.machine_id] = offer.host.dlperf / spec.peak_tflops
    of_all_cards = [score for scores in per_tflops.values() for score in scores.values()]

    def with_speed(offer: Offer) -> Offer:
        scores = per_tflops.get(offer.card or "", {})
        if not offer.host or offer.host.machine_id not in scores:
            return offer
        usual = statistics.median(scores.values() if len(scores) >= _ENOUGH_HOSTS else of_all_cards)
        speed = min(scores[offer.host.machine_id] / usual, _FASTEST)
        return replace(offer, host=replace(offer.host, speed=speed))

    return list(map(with_speed, offers))
