"""Ranks offers by what the whole sweep would cost on them.

The runs that are left, less what their checkpoints hold, are packed onto each shape of 1 to 8 machines, and idle GPUs
at the end are paid for. A cluster is listed only if nothing on its cloud is both cheaper and faster. Without an
estimate, offers go by their price for a unit of throughput.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import NormalDist

from sweeper.offer import Fleet, Offer, requests_usd
from sweeper.offers.clouds import TERMS
from sweeper.offers.needs import Needs
from sweeper.offers.work import Work
from sweeper.project.scan import Tree
from sweeper.schedule.estimate import Estimate, Shape
from sweeper.settings.cloud import Cloud

# These are assumptions, not measurements. No catalog gives them.
SETUP_S = 420.0  # boot, SkyPilot's runtime and the install
_LARGE_LAMBDA_SETUP_S = 1500.0  # its 8-GPU machines are reported to take 15 to 25 minutes to boot
ENDING_S = 60.0  # the last upload and the teardown
INSTALL_GB = 5.0  # an image, and torch with its CUDA libraries
_USUAL_MBPS = 1000.0  # the speed that SETUP_S allows for
INTERRUPTIONS_PER_HOUR = 0.05  # of each spot machine
SLOW_SHARE, SLOWNESS = 0.05, 2.0  # of a marketplace's hosts take this many times as long as they claim
RANGE_SIGMAS = 2.0  # from an estimate to each end of its range, on a log scale

# In the ranking, each point by which an offer's chance is short of being as good as sure adds this many to its price.
_WORTH_OF_CHANCE, _SURE = 7, 0.97

_UNKNOWN_HOURS = 24.0  # how long a host must stay for a sweep of unknown length
_MACHINES = (2, 3, 4, 6, 8)
_WORTH_A_MACHINE = 0.9  # one more must cut the hours to this share
_WORTH_A_ROW = 0.95


@dataclass(frozen=True)
class Rejection:
    offer: Offer
    reason: str


@dataclass(frozen=True)
class Ranked:
    offers: list[Offer] = field(default_factory=list)  # best first, on clouds with or without an account
    rejected: list[Rejection] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    set_up: frozenset[str] = frozenset()
    price_age_s: dict[str, float] = field(default_factory=dict)  # by cloud; 0 for live prices
    unusable: frozenset[str] = frozenset()  # clouds that are set up, and cannot be rented from now
    # These single machines, cheapest for the work first, can take the places of those of a fleet.
    spares: list[Offer] = field(default_factory=list)

    @property
    def rentable(self) -> list[Offer]:
        """Return the offers that `run` may try, in order."""
        return [offer for offer in self.offers if offer.clouds <= self.set_up - self.unusable]


@dataclass
class Pricer:
    work: Work
    mirror_every_s: float  # how often checkpoints leave the machine
    project_gb: float = 0.0
    _estimates: dict[Shape, Estimate] = field(default_factory=dict)
    _uploads: dict[Shape, float] = field(default_factory=dict)

    def estimate(self, offer: Offer) -> Estimate:
        shape = self.work.shape(offer)
        if shape not in self._estimates:
            self._estimates[shape] = self.work.estimate(offer)
        return self._estimates[shape]

    def priced(self, offer: Offer) -> Offer:
        if offer.host:
            offer = replace(offer, usd_to_start=(INSTALL_GB + self.project_gb) * offer.host.usd_per_gb_in)
        estimate = self.work.within_budget(self.estimate(offer), offer.usd_per_hour, offer.speed)
        if estimate.hours is None:
            return offer
        (low_h, low_usd), (hours, usd), (high_h, high_usd) = (
            self._total(offer, one or 0.0)
            for one in (estimate.low_hours, estimate.hours, estimate.high_hours)
        )
        return replace(
            offer,
            est_hours=hours,
            est_usd=usd,
            basis=estimate.basis,
            est_hours_low=low_h,
            est_hours_high=high_h,
            est_usd_low=low_usd,
            est_usd_high=high_usd,
        )

    def _total(self, offer: Offer, runs_h: float) -> tuple[float, float]:
        """Return the hours and the dollars of the whole lease, if its runs take this long on the usual host."""
        busy_h = runs_h / offer.speed
        setup_h = self.setup_s(offer) / 3600
        interruptions = INTERRUPTIONS_PER_HOUR * offer.machines * busy_h if offer.spot else 0.0
        busy_h += interruptions * self._rework_h(offer, busy_h)
        hours = busy_h + (1 + interruptions) * setup_h + ENDING_S / 3600
        usd = hours * offer.usd_per_hour + self.traffic_usd(offer)
        usd += interruptions * max(offer.gpus, 1) * self.work.checkpoint_bytes / 1e9 * offer.usd_per_gb_in
        if "://" in ((self.work.sweep.settings.cloud or Cloud()).results or ""):
            usd += requests_usd(hours, len(self.work.runs))
        return hours, usd + (1 + interruptions) * offer.usd_to_start

    def setup_s(self, offer: Offer) -> float:
        usual_s = _LARGE_LAMBDA_SETUP_S if offer.cloud == "lambda" and offer.gpus >= 8 else SETUP_S
        seconds = self.work.setup_s.get(offer.cloud, usual_s)
        if offer.host:
            megabits = (INSTALL_GB + self.project_gb) * 8000
            allowed_s = min(INSTALL_GB * 8000 / _USUAL_MBPS, seconds / 2)
            seconds += megabits / max(offer.host.download_mbps, 1.0) - allowed_s
        return seconds

    @property
    def rework_s(self) -> float:
        """Return the work that an interruption undoes of a long run: on average, half the time between uploads."""
        every_s = self.mirror_every_s + self.work.sweep.settings.checkpoint_every
        return every_s / 2 if self.work.resumable else math.inf

    def _rework_h(self, offer: Offer, busy_h: float) -> float:
        run_h = min(busy_h, busy_h * max(offer.gpus, 1) * offer.machines / len(self.work.runs))
        if self.work.resumable:
            return min(run_h / 2, self.rework_s / 3600)
        # A run that starts again may be interrupted again.
        hazard = min(INTERRUPTIONS_PER_HOUR * offer.machines * run_h, 20.0)
        return run_h * (math.expm1(hazard) - hazard) / hazard**2 if hazard > 1e-6 else run_h / 2

    def traffic_usd(self, offer: Offer) -> float:
        """Return the price of uploading each run's last checkpoint, and one at each mirroring while it runs."""
        if not (usd_each := self.work.checkpoint_bytes / 1e9 * offer.usd_per_gb_out):
            return 0.0
        if (shape := self.work.shape(offer)) not in self._uploads:
            loads = self.work.estimator.loads(shape)
            self._uploads[shape] = sum(
                runs * (1 + load.alone_s // self.mirror_every_s) for load, runs in loads
            )
        return usd_each * self._uploads[shape]


def pricer(work: Work, live: bool) -> Pricer:
    """Return a pricer for this work. With `live` offers, which name their host, downloads are counted."""
    every_s = (work.sweep.settings.cloud or Cloud()).mirror_checkpoints_every
    return Pricer(work, every_s, _project_gb(work.sweep.root) if live else 0.0)


def _project_gb(root: Path) -> float:
    size = 0
    for path in Tree(root).files():
        with suppress(OSError):
            size += (root / path).stat().st_size
    return size / 1e9


def rank(listed: Iterable[Offer], needs: Needs, pricer: Pricer) -> tuple[list[Offer], list[Rejection]]:
    """Rank single machines and clusters of them. A machine that fails alike in many regions is rejected once."""
    qualified: list[Offer] = []
    rejected: dict[tuple[object, ...], Rejection] = {}
    for offer in sorted(listed, key=lambda offer: offer.usd_per_hour):
        if reason := needs.objection(offer):
            rejected.setdefault((*offer.kind, reason), Rejection(offer, reason))
        else:
            qualified.append(offer)

    offers: list[Offer] = []
    clusters: list[Offer] = []
    for offer in map(pricer.priced, qualified if needs.gpus else _one_of_each_size(qualified)):
        if offer.host and (offer.est_hours or _UNKNOWN_HOURS) > offer.host.hours_left:
            rejected[offer.kind] = Rejection(offer, "its owner may take it back before the sweep ends")
        else:
            offers.append(offer)
            clusters += _clusters(offer, needs, pricer)
    by_cloud: dict[str, list[Offer]] = defaultdict(list)
    for offer in (*offers, *clusters):
        by_cloud[offer.cloud].append(offer)
    # A cluster is worth listing only if nothing on its cloud is both cheaper and faster.
    offers += [offer for group in by_cloud.values() for offer in front(group) if offer.machines > 1]
    return in_order(offers, needs, pricer.work), list(rejected.values())


def in_order(offers: Iterable[Offer], needs: Needs, work: Work) -> list[Offer]:
    return sorted(offers, key=lambda offer: _order(offer, needs, work))


def _one_of_each_size(by_price: list[Offer]) -> list[Offer]:
    """Keep the cheapest CPU machine of each size. The large clouds list dozens that we cannot tell apart."""
    cheapest: dict[tuple[object, ...], str] = {}
    return [
        offer
        for offer in by_price
        if cheapest.setdefault((offer.cloud, offer.cores, offer.memory_gib, offer.spot), offer.instance)
        == offer.instance
    ]


def _clusters(one: Offer, needs: Needs, pricer: Pricer) -> Iterator[Offer]:
    hours = one.est_hours
    if hours is None or not TERMS[one.cloud].several_machines:
        return
    for machines in _MACHINES:
        cluster = replace(one, machines=machines, usd_per_hour=one.usd_per_hour * machines)
        if machines > len(pricer.work.runs) or needs.objection(cluster):
            return
        cluster = pricer.priced(cluster)
        if cluster.est_hours is not None and cluster.est_hours <= hours * _WORTH_A_MACHINE:
            hours = cluster.est_hours
            yield cluster


def _order(offer: Offer, needs: Needs, work: Work) -> tuple[float, float, float]:
    # Where a budget ends the search, a slower machine would look cheaper only by making fewer runs.
    if offer.est_hours is None or offer.est_usd is None or offer.basis == "budget":
        # GPUs or cores beyond what the runs could ever fill are paid for and add nothing.
        runs = len(work.runs) or math.inf
        units = min(offer.gpus, runs * needs.gpus) if needs.gpus else min(offer.cores, runs * needs.cores)
        throughput = units * work.shape(offer).tflops * offer.speed
        return 2, float(f"{offer.usd_per_hour / throughput:.3g}"), offer.usd_per_hour
    return merit(offer, needs.limits.finish_within)


def merit(offer: Offer, finish_within_s: float | None) -> tuple[float, float, float]:
    """Return the key that sorts estimated offers, best first: by price and chance, and then the late ones by time."""
    hours, usd = offer.est_hours or 0.0, offer.est_usd or 0.0
    if is_late(offer, finish_within_s):
        return 1, hours, usd
    if finish_within_s or isinstance(offer, Fleet):
        usd *= 1 + _WORTH_OF_CHANCE * max(0.0, _SURE - chance(offer, finish_within_s))
    return 0, usd, hours


def chance(offer: Offer, finish_within_s: float | None) -> float:
    """Return the chance that an offer ends the sweep, and in time, with the laptop off."""
    if isinstance(offer, Fleet):
        return offer.chance
    hours, within_h = offer.est_hours or 0.0, (finish_within_s or math.inf) / 3600
    is_kept = math.exp(-INTERRUPTIONS_PER_HOUR * offer.machines * hours) if offer.spot else 1.0
    if not hours:
        return is_kept
    error = NormalDist(0, max(math.log((offer.est_hours_high or hours) / hours) / RANGE_SIGMAS, 1e-9))
    usual, slow = (error.cdf(math.log(within_h / hours / slowness)) for slowness in (1.0, SLOWNESS))
    return is_kept * (usual + (slow - usual) * SLOW_SHARE * bool(offer.host))


def is_late(offer: Offer, finish_within_s: float | None) -> bool:
    return bool(finish_within_s and offer.est_hours and offer.est_hours * 3600 > finish_within_s)


def front(offers: Iterable[Offer]) -> list[Offer]:
    """Return the offers that no other beats on both cost and time, from the cheapest to the fastest."""
    known = [(o.est_usd, o.est_hours, o) for o in offers if o.est_usd is not None and o.est_hours is not None]
    front, best = [], (math.inf, math.inf)
    for usd, hours, offer in sorted(known, key=lambda entry: entry[:2]):
        if hours < best[1] or (usd, hours) == best:
            front.append(offer)
            best = (usd, hours)
    return front


def shortlist(offers: list[Offer], rows: int = 6) -> list[Offer]:
    """Return the best, the best single lease, the cheapest, the fastest and a few between, in their order."""
    steps: list[Offer] = []
    for offer in front(offers):
        if not steps or (offer.est_hours or 0) < (steps[-1].est_hours or 0) * _WORTH_A_ROW:
            steps.append(offer)
    if len(steps) >= rows:
        steps = [steps[round(row * (len(steps) - 1) / (rows - 2))] for row in range(rows - 1)]
    chosen: dict[tuple[object, ...], Offer] = {}
    lone = [offer for offer in offers if not isinstance(offer, Fleet)]
    for offer in (*offers[:1], *lone[:1], *steps, *offers):
        if len(chosen) < rows:
            chosen.setdefault((offer.cloud, offer.shape, offer.spot), offer)
    shown = set(map(id, chosen.values()))
    return [offer for offer in offers if id(offer) in shown]
