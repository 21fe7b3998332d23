"""Made-up catalogs, sweeps and measurements, for the tests of choosing an offer."""

import csv
import io
import os
from pathlib import Path
from unittest import mock

from sweeper.backends.cloud import passes
from sweeper.model import GIB, Run, Sweep
from sweeper.offers import prices
from sweeper.offers.clouds import TERMS
from sweeper.settings import Settings
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.store.journal import Journal

REAL_CATALOGS = Path(__file__).parents[3] / "shared" / "data" / "catalog"
COLUMNS = (
    "InstanceType AcceleratorName AcceleratorCount vCPUs MemoryGiB "
    "Price SpotPrice Region AvailabilityZone GpuInfo"
)


def row(card, price, count=1, name=None, cores=16, memory=64, region="us-east-1", spot="", zone="", info=""):
    name = f"{count}x_{card}" if name is None else name
    return [name, card, count if card else "", cores, memory, price, spot, region, zone, info]


def as_csv(*rows):
    text = io.StringIO()
    csv.writer(text).writerows([COLUMNS.split(), *rows])
    return text.getvalue().encode()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def sell(cloud, *rows):
    put(prices.path(cloud), as_csv(*rows))


def sign_up(cloud, key="a-secret-key"):
    """Open an account that has passed its trial."""
    put(Path(TERMS[cloud].key_files[0]).expanduser(), f"{key}\n".encode())
    passes.record(cloud, passes.key_hash(cloud))


def give_passes(home, clouds, env=()):
    """Have the accounts of another home folder pass their trials."""
    with mock.patch.dict(os.environ, dict(env) | {"HOME": str(home)}, clear=True):
        for cloud in clouds:
            passes.record(cloud, passes.key_hash(cloud))


def sweep_of(root, count=4, resources=None, command=None, cloud=None, **each):
    """`each` holds the runs' own fields; a list gives one value to each run."""
    runs = tuple(
        Run(
            f"{n:012x}",
            {"n": n},
            {"n": n},
            **{k: v[n] if isinstance(v, list) else v for k, v in each.items()},
        )
        for n in range(count)
    )
    program = {"command": command} if command else {"entry": "train:main"}
    settings = Settings.model_validate({**program, "resources": resources or {}, "cloud": cloud or {}})
    return Sweep("test", "sweep.yaml", root, settings, ("n",), runs)


class Past:
    """One session of a sweep, on one card."""

    def __init__(self, path, sweep, cloud, card, gib=24, lease=None, t=1.8e9):
        self.folder, self.card, self.t = Folder(path), card, t
        self.folder.create()
        grids.save(self.folder, sweep)
        self.journal = Journal(self.folder)
        self.journal.write("start", t=t, usd_per_hour=1.0, lease=lease, cloud=cloud)
        gpus = [{"id": "0", "card": card, "memory_bytes": gib * GIB}] if card else []
        self.journal.write(
            "machine", t=t, machine="m", host="h", cores=8, memory_bytes=GIB, gpus=gpus, joined=t
        )
        self.journal.write("ready", t=t, machine="m")

    def measure(self, runs, seconds, gpu_gib=1, host_gib=1):
        sizes = {"peak_gpu_bytes": round(gpu_gib * GIB), "peak_host_bytes": round(host_gib * GIB)}
        for run in runs:
            times = {"seconds": seconds, "extent": run.extent}
            self.journal.write("measured", run_id=run.id, card=self.card, cores=1, **times, **sizes)
        return self

    def attempt(self, run, state="done", checkpoint_bytes=0, extent=None, **ending):
        names = {"run_id": run.id, "name": f"1-{self.journal.session[5:]}"}
        self.journal.write("attempt", t=self.t, machine="m", gpus=["0"], extent=extent, **names)
        reason = {"done": "done", "failed": "crashed", "waiting": "stopped"}[state]
        self.journal.write("end", ended=self.t + 1, reason=reason, state=state, **names, **ending)
        if checkpoint_bytes:
            put(path := self.folder.attempt(run.id, names["name"]).checkpoint(1), b"")
            with open(path, "wb") as file:
                file.truncate(checkpoint_bytes)
        return self
