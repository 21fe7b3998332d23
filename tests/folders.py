"""Writes sweep folders through the store, for tests of what reads them."""

from pathlib import Path

from sweeper.model import NEXT_STATE, Reason, Run, Sweep
from sweeper.settings import Settings
from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.store.journal import Journal
from sweeper.store.jsonl import Appender

T0 = 1_800_000_000.0


def nest(params):
    config = {}
    for key, value in params.items():
        *parents, last = key.split(".")
        node = config
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return config


class Writer:
    """One session on one machine, with times given in seconds from its start."""

    def __init__(self, path: Path, points, gpus=("0",), usd_per_hour=0.0, t0=T0, **settings):
        self.folder, self.t0 = Folder(path), t0
        self.folder.create()
        self.runs = [Run(f"{number:012x}", point, nest(point)) for number, point in enumerate(points)]
        axes = tuple(dict.fromkeys(key for point in points for key in point))
        schema = Settings.model_validate({"entry": "train:main", "usd_per_hour": usd_per_hour, **settings})
        self.sweep = Sweep(path.name, "sweep.yaml", path.parent, schema, axes, tuple(self.runs))
        grids.save(self.folder, self.sweep)
        self.journal = Journal(self.folder)
        self.journal.write("start", t=t0, usd_per_hour=usd_per_hour, lease=None, cloud=None)
        cards = [{"id": gpu, "card": "NVIDIA A10", "memory_bytes": 24 << 30} for gpu in gpus]
        self.journal.write(
            "machine", t=t0, machine="m", host="box", cores=8, memory_bytes=32 << 30, gpus=cards, joined=t0
        )
        self.journal.write("ready", t=t0 + 1, machine="m")
        self.gpus, self.count = list(gpus), {}

    def attempt(self, run, rows, start=1, end=2, gpus=None, reason=Reason.DONE, output="", **ending):
        """`rows` is a list of metric dicts, one a step. With `end=None` the attempt stays open."""
        self.count[run.id] = self.count.get(run.id, 0) + 1
        name = f"{self.count[run.id]}-{self.journal.session[5:]}"
        gpus = self.gpus[:1] if gpus is None else gpus
        began = {key: ending.pop(key) for key in ("extent", "code", "threads") if key in ending}
        self.journal.write(
            "attempt", t=self.t0 + start, run_id=run.id, name=name, machine="m", gpus=gpus, **began
        )
        directory = self.folder.attempt(run.id, name)
        log, latest = Appender(directory.metrics), {}
        for step, values in enumerate(rows):
            log.append({"t": step * 0.01, "step": step, "values": values})
            latest |= values
        log.close()
        directory.output.write_text(output)
        if end is not None:
            known = {"state": NEXT_STATE[reason], "step": len(rows) - 1 if rows else None, "metrics": latest}
            self.journal.write(
                "end",
                t=self.t0 + end,
                ended=self.t0 + end,
                run_id=run.id,
                name=name,
                reason=reason,
                **known | ending,
            )
        return directory

    def finish(self, at=3, outcome="finished"):
        self.journal.write("finish", t=self.t0 + at, outcome=outcome, message="")
        self.journal.close()
        return self.folder
