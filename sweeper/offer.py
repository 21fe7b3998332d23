"""An offer is a cluster that we could rent. A lease keeps the offer that it was rented on."""

from dataclasses import dataclass

# What an estimate rests on, in words. docs/guides/cost.md explains them.
BASES = {
    "measured": "measured",
    "scaled": "scaled from another GPU or set-up",
    "guessed": "guessed from runs of other sizes",
    "takes": "from sweeper.takes",
    "spec": "rough, from tflop",
    "budget": "from the search's budget",
}

# S3's list prices for one request, which stand for those of any bucket. A listing costs as much as a write.
READ_USD, WRITE_USD = 0.0004 / 1000, 0.005 / 1000
LAPTOP_REQUESTS_USD = (
    100 * WRITE_USD
)  # allowed for each lease, besides one read of each object that it writes


def requests_usd(hours: float, runs: float, machines: int = 1) -> float:
    """Estimate what one machine's requests to the bucket cost, alone or in a fleet. docs/benchmarks.md has a count."""
    writes, reads = (90, 0) if machines == 1 else (600, 1200 + 230 * machines)
    each_run = 15 * WRITE_USD + 4 * (machines - 1) * READ_USD
    return LAPTOP_REQUESTS_USD + hours * (writes * WRITE_USD + reads * READ_USD) + runs * each_run


@dataclass(frozen=True)
class Host:
    """What a marketplace says of the one machine behind a live offer."""

    machine_id: int
    reliability: float
    download_mbps: float
    dlperf: float  # Vast's speed score, for each GPU
    cuda: float  # the newest CUDA that its driver runs
    nvlink: bool
    free_disk_gib: float
    hours_left: float  # until its owner may take it back
    usd_per_gb_in: float
    speed: float = 1.0  # against the usual host of its GPU
    bid_usd_per_hour: float | None = None  # without the disk; None when it is rented on demand
    datacenter: bool = False  # Vast has vetted it as one


@dataclass(frozen=True)
class Offer:
    cloud: str  # SkyPilot's name, in lower case
    region: str
    instance: str  # the catalog's instance type, or the id of a live offer
    card: str | None  # its name in `gpu_specs`; None on a machine without GPUs
    gpus: int  # on each machine
    machines: int
    gpu_memory_gib: float  # of each GPU, as sold: the driver reports up to 7% less
    cores: float  # cores, memory and disk are each machine's
    memory_gib: float
    disk_gib: int
    spot: bool
    usd_per_hour: float  # for the whole cluster, with its disks
    usd_per_gb_out: float = 0.0
    usd_to_start: float = 0.0  # for the downloads of its set-up, where those are billed
    est_hours: float | None = None
    est_usd: float | None = None
    basis: str = "unknown"  # or one of BASES
    zone: str | None = None  # set where the price holds in one zone only
    accelerator: str | None = None  # the catalog's own name for the GPU, which GCP needs beside `instance`
    arm: bool = False
    host: Host | None = None
    in_stock: bool = False  # the provider has just said so. False: not known
    gpu_id: str | None = None  # RunPod's name for the GPU type
    # The estimate's range. A lease from an earlier release has none.
    est_hours_low: float | None = None
    est_hours_high: float | None = None
    est_usd_low: float | None = None
    est_usd_high: float | None = None

    @property
    def cautious_usd(self) -> float | None:
        """Return the high end of the estimate, which the budget must cover."""
        return None if self.est_usd is None else self.est_usd_high or self.est_usd

    @property
    def shape(self) -> str:
        """Return `2×A10`, `3 × 8×H100` for three machines, or `16 cores`."""
        one = f"{self.gpus}×{self.card}" if self.card else f"{self.cores:g} cores"
        return one if self.machines == 1 else f"{self.machines} × {one}"

    @property
    def speed(self) -> float:
        """Return its host's stated speed against the usual host of its GPU."""
        return self.host.speed if self.host else 1.0

    @property
    def usd_per_gb_in(self) -> float:
        return self.host.usd_per_gb_in if self.host else 0.0

    @property
    def outbid_usd_per_hour(self) -> float:
        """Return what its disk bills once it is outbid, until the laptop destroys it."""
        bid = self.host and self.host.bid_usd_per_hour
        return self.usd_per_hour - bid if bid else 0.0

    @property
    def clouds(self) -> frozenset[str]:
        return frozenset(self.cloud.split("+"))

    @property
    def kind(self) -> tuple[object, ...]:
        """Return what offers of one type of machine have in common, whatever their region."""
        return self.cloud, self.instance, self.card, self.gpus, self.gpu_memory_gib, self.spot

    @property
    def place(self) -> tuple[object, ...]:
        return self.kind, self.region, self.zone


@dataclass(frozen=True)
class Fleet(Offer):
    """Holds several machines, each with a lease of its own, that share a sweep.

    Its `gpus`, `cores`, `memory_gib` and `disk_gib` are the least that any has. Its `cloud` joins theirs with `+`.
    """

    leases: tuple[Offer, ...] = ()  # each with the estimate of its own part
    chance: float = 1.0  # that it ends with the laptop off, within `finish_within` if that is set

    @property
    def shape(self) -> str:
        return f"fleet of {len(self.leases)}"

    @property
    def parts(self) -> list[list[Offer]]:
        """Return the leases in groups of like machines, the largest first."""
        groups: dict[object, list[Offer]] = {}
        for one in self.leases:
            groups.setdefault((one.cloud, one.shape, one.spot), []).append(one)
        return sorted(groups.values(), key=len, reverse=True)
