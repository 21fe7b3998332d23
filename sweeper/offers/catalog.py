"""Reads a catalog's rows as offers of one machine, in one set of names and units."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sweeper.offer import Offer
from sweeper.offers import gpu_specs
from sweeper.offers.clouds import HOURS_A_MONTH, TERMS
from sweeper.text import decode

_COLUMNS = ("InstanceType", "AcceleratorName", "AcceleratorCount", "vCPUs", "MemoryGiB", "Price", "Region")
_ARM = re.compile(r"(t2a|c4a|n4a|a4x)-.*|Standard_[A-Z]+\d+[a-z]*p[a-z]*_.*|VM\.Standard\.A\d.*")

# GCP prices GPUs apart from machines. These come only on machines of their own; the rest go on an N1.
_GCP_HOSTS = {
    "A100": ("a2-highgpu-{}g", "a2-megagpu-{}g"),
    "A100-80GB": ("a2-ultragpu-{}g",),
    "H100": ("a3-highgpu-{}g",),
    "H100-MEGA": ("a3-megagpu-{}g",),
    "H200": ("a3-ultragpu-{}g",),
    "B200": ("a4-highgpu-{}g",),
}


class Unreadable(Exception):
    """The file is not a catalog."""


@dataclass(frozen=True)
class _Row:
    instance: str
    accelerator: str
    count: float
    cores: float
    memory_gib: float
    price: float  # 0: not known
    spot_price: float
    region: str
    zone: str
    gpu_info: str
    arm: bool


def offers(cloud: str, data: bytes, with_gpus: bool, spot: bool, disk_gib: int) -> list[Offer]:
    """Return each machine once for each region, and with `spot` once more in its cheapest zone there."""
    rows = list(_rows(data, everything=cloud == "gcp" or not with_gpus))
    if cloud == "gcp":
        rows = list(_with_gcp_hosts(rows))
    cheapest: dict[tuple[object, ...], tuple[float, _Row]] = {}
    for row in rows:
        if bool(row.accelerator) != with_gpus or not row.instance:
            continue
        # Vast's spot prices are left to the live search.
        for is_spot in (False, True) if spot and TERMS[cloud].spot and cloud != "vast" else (False,):
            price = row.spot_price if is_spot else row.price
            key = (row.instance, row.accelerator, row.count, row.gpu_info, row.region, is_spot)
            if price and (key not in cheapest or price < cheapest[key][0]):
                cheapest[key] = (price, row)
    return [_offer(cloud, row, price, bool(key[-1]), disk_gib) for key, (price, row) in cheapest.items()]


def _rows(data: bytes, everything: bool) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(decode(data), newline=""))
    try:
        header = [name.strip() for name in next((line for line in reader if line), [])]
        if missing := [name for name in _COLUMNS if name not in header]:
            raise Unreadable(f"it has no {missing[0]} column")
        accelerator = header.index("AcceleratorName")
        for line in reader:
            # A short line was cut off, perhaps in the middle of its price.
            if len(line) < len(header) or not (everything or line[accelerator]):
                continue
            cell = dict(zip(header, map(str.strip, line), strict=False))
            yield _Row(
                cell["InstanceType"],
                cell["AcceleratorName"],
                _number(cell["AcceleratorCount"]),
                _number(cell["vCPUs"]),
                _number(cell["MemoryGiB"]),
                _number(cell["Price"]),
                _number(cell.get("SpotPrice", "")),
                cell["Region"],
                cell.get("AvailabilityZone", ""),
                cell.get("GpuInfo", ""),
                cell.get("Arch", "").startswith("arm") or bool(_ARM.fullmatch(cell["InstanceType"])),
            )
    except csv.Error as error:
        raise Unreadable(f"line {reader.line_num} is damaged") from error


def _number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        return 0.0
    return value if math.isfinite(value) and value > 0 else 0.0


def _gcp_hosts(accelerator: str, count: int) -> list[str]:
    if accelerator in _GCP_HOSTS:
        return [pattern.format(count) for pattern in _GCP_HOSTS[accelerator]]
    if accelerator == "L4":
        return [f"g2-standard-{cores}" for cores in ((4, 8, 12, 16, 32) if count == 1 else (12 * count,))]
    if accelerator == "RTXPRO6000":
        return [f"g4-standard-{48 * count}"]
    return [f"n1-standard-{cores * count}" for cores in (4, 8)]


def _with_gcp_hosts(rows: list[_Row]) -> Iterator[_Row]:
    machines: dict[str, dict[str, _Row]] = defaultdict(dict)
    for row in rows:
        if row.instance:
            machines[row.zone][row.instance] = row
            if row.accelerator or not re.match(r"[ag]\d", row.instance):  # A and G machines always have GPUs
                yield row
    for row in rows:
        for name in [] if row.instance else _gcp_hosts(row.accelerator, int(row.count)):
            if host := machines[row.zone].get(name):
                yield replace(
                    host,
                    accelerator=row.accelerator,
                    count=row.count,
                    gpu_info=row.gpu_info,
                    price=host.price and row.price and host.price + row.price,
                    spot_price=host.spot_price and row.spot_price and host.spot_price + row.spot_price,
                )


def _reported_gib(cloud: str, row: _Row) -> float | None:
    """Return one GPU's memory. The field holds the machine's total on Vast, GiB on RunPod, and 0 on Nebius."""
    found = re.search(r"SizeInMiB['\"]: *['\"]?(\d+(?:\.\d+)?)", row.gpu_info)
    size = float(found[1]) if found else 0.0
    if cloud == "vast" and row.count:
        size /= row.count
    return (size if size < 1024 else size / 1024) or None


def _gpu(cloud: str, row: _Row) -> tuple[str | None, float]:
    if not row.accelerator:
        return None, 0
    name = row.accelerator
    if cloud == "nebius" and name == "RTX6000":
        name = "RTXPRO6000"  # everywhere else, that name is the 24 GB Quadro
    elif cloud == "azure" and name == "H100" and row.instance.startswith("Standard_NC"):
        name = "H100-NVL"
    reported = _reported_gib(cloud, row)
    spec = gpu_specs.find(
        name, reported, hint=" ".join([row.instance, *re.findall(r"Name': '(.*?)'", row.gpu_info)])
    )
    if spec is None:
        return name, round(reported or 0)
    # Only a marketplace has rebuilt GPUs. Elsewhere a larger figure is a mistake, and a smaller one a slice.
    size = gpu_specs.memory_as_sold(spec, reported)
    return spec.name, size if cloud == "vast" else min(size, spec.memory_gib)


def _offer(cloud: str, row: _Row, price: float, spot: bool, disk_gib: int) -> Offer:
    terms = TERMS[cloud]
    card, gpu_memory_gib = _gpu(cloud, row)
    return Offer(
        cloud=cloud,
        region=row.region,
        instance=row.instance,
        card=card,
        gpus=int(row.count) if card else 0,
        machines=1,
        gpu_memory_gib=gpu_memory_gib,
        cores=row.cores,
        memory_gib=row.memory_gib,
        disk_gib=terms.fixed_disk_gib or disk_gib,
        spot=spot,
        usd_per_hour=price + disk_gib * terms.disk_usd_per_gib_month / HOURS_A_MONTH,
        usd_per_gb_out=terms.usd_per_gb_out,
        zone=row.zone if spot and row.zone else None,
        accelerator=row.accelerator or None,
        arm=row.arm or card == "GH200",
    )
