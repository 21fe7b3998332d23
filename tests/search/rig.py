"""Plays `sweeper run` with the real plan, guide and ledger, on a clock of its own. No process is started."""

import math
from pathlib import Path
from unittest import mock

import yaml

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.engine.ledger import Ledger
from sweeper.engine.messages import Ending, Status
from sweeper.model import Reason, Usage
from sweeper.store import grids
from sweeper.store.jsonl import Appender
from sweeper.store.results import Results
from sweeper.worker import searching


def configure(values, **section):
    document = values | {"sweeper": {"entry": "json:loads"} | section}
    Path("s.yaml").write_text(yaml.safe_dump(document, sort_keys=False))


def plan(*overrides, **options):
    return make_plan(Request("s.yaml", list(overrides), local=True, **options))


def results(name="s"):
    return Results.open(Path("sweeps", name))


def play(values, *overrides, most=math.inf, steps=1, seconds=lambda config: 60, resumable=False, **options):
    """Train one run at a time, and return the config of each attempt. `values(config)` is a loss, or all metrics."""
    made = plan(*overrides, **options)
    (folder := made.folder).create()
    grids.save(folder, made.sweep)
    now, trained = [1e9 + 1e6 * len(grids.paths(folder))], []
    with mock.patch("sweeper.clock.now", lambda: now[0]):
        ledger = Ledger(folder, "s", retries=0)
        ledger.write("start", usd_per_hour=made.sweep.settings.usd_per_hour)
        ledger.write("machine", machine="m", host="", cores=1, memory_bytes=0, gpus=[], joined=now[0])
        ledger.write("ready", machine="m")
        guide = searching.guide(grids.load(folder), folder, ledger.proposed, ledger.warn)
        queue = [result.run for result in Results(folder).remaining().to_do]
        while len(trained) < most:
            if not queue and guide and (proposal := guide.propose()):
                ledger.proposed(*proposal)
                queue.append(proposal[0])
            if not queue:
                ledger.finish("finished")
                break
            trained.append((run := queue.pop(0)).config)
            found = values(run.config)
            metrics = found if isinstance(found, dict) else {"loss": found}
            _attempt(ledger, guide, run, metrics, steps, resumable, seconds(run.config), now)
            if guide:
                guide.ended(run.id)
                ledger.write("retry", runs=list(back := guide.returning(run.id)), attempts=back)
                queue += [result.run for result in Results(folder).runs if result.id in back]
    return trained


def _attempt(ledger, guide, run, metrics, steps, resumable, seconds, now):
    name, _ = ledger.begin(run, machine="m", gpus=[])
    log, reason = Appender(ledger.folder.attempt(run.id, name).metrics), Reason.DONE
    log.append({"t": 0, "loop": steps, "first": 0, "resumable": resumable})
    for step in range(steps):
        log.append({"t": 0, "step": step, "values": metrics})
        now[0] += seconds / steps
        if guide and not guide.keep(run.id, step) and step + 1 < steps:
            reason = Reason.PRUNED
            break
    log.close()
    ledger.folder.run_dir(run.id).mkdir(exist_ok=True)
    (ledger.folder.run_dir(run.id) / "model.pt").write_text("weights")
    ledger.end(run, Ending(reason, Status(name, Usage(), step, metrics)))
