"""Works out what a sweep is doing at this moment: its machines, GPUs, running runs, money and time."""

import re
from dataclasses import dataclass
from typing import Any

from sweeper.app import progress
from sweeper.formatting import dollars, duration, gib
from sweeper.model import GIB, State
from sweeper.report.values import measure, shorten, show_number
from sweeper.store.jsonl import read_json
from sweeper.store.results import Results, RunResult
from sweeper.store.series.curves import plain_name

_MOST_RUNNING = 200
_WANDB_NOTE = re.compile(r"W&B (?:workspace:|would not save a workspace\. The runs are at) (\S+)")


@dataclass(frozen=True)
class Machine:
    name: str
    size: str
    running: int
    gpus: list[dict[str, Any]]


def figures(results: Results) -> list[tuple[str, str]]:
    """Return the headline figures, each with its label. One that says nothing of this sweep is left out."""
    session, cloud = results.session, results.settings["cloud"]
    budget = cloud["budget_usd"] if cloud and results.billed else None
    price = sum(lease.usd_per_hour for lease in results.leases if not lease.released)
    spent = dollars(results.cost.usd) + (f" of {dollars(budget)}" if budget else "")
    found = {
        "Running for": results.running and session and duration(results.history.elapsed(session)),
        "Time left": results.running and progress.time_left(results),
        "Spent": (results.cost.bill or price) and spent,
        "Billing": price and f"${price:.2f} an hour",
    }
    return [(label, text) for label, text in found.items() if isinstance(text, str)]


def machines(results: Results) -> list[Machine]:
    """Return the machines that are at work, with their GPUs as last read."""
    attempts = [run.attempts[-1] for run in results.runs if run.state is State.RUNNING]
    found = []
    for session in results.alive:
        for span in (one for one in session.spans if one.left is None):
            here = [one for one in attempts if (one.session, one.machine) == (session.name, span.machine)]
            gpus = [
                gpu
                | {
                    "memory": f"{gpu['used_bytes'] / GIB:.1f} of {gib(gpu['memory_bytes'], 0)}",
                    "running": sum(gpu["id"] in one.gpus for one in here),
                }
                for gpu in session.live.get("gpus", ())
                if gpu["machine"] == span.machine
            ]
            size = f"{span.cores:g} cores, {gib(span.memory_bytes, 0)}"
            found.append(Machine(shorten(span.host, 60), size, len(here), gpus))
    return found


def running(results: Results, metric: str | None) -> list[dict[str, Any]]:
    """Return a row for each running run, with the latest value of the metric. The silent ones come first."""
    live = results.live.get("attempts", {})
    runs = progress.running_runs(results)[:_MOST_RUNNING]
    return [_row(run, live.get(run.id, {}), metric or "") for run in runs]


def _row(run: RunResult, live: dict[str, Any], metric: str) -> dict[str, Any]:
    steps = (
        f"{live['finished'] or 0:,} of {live['total']:,}" if live.get("total") else show_number(run.step, 12)
    )
    return {
        "id": run.id,
        "label": run.label,
        "share": progress.run_share_done(live) if live.get("total") else None,
        "steps": steps,
        "value": show_number(measure(run.metrics.get(metric, run.metrics.get(plain_name(metric))))),
        "silent": duration(live["silent_s"]) if "silent_s" in live else "",
    }


def wandb_url(results: Results) -> str | None:
    """Return the sweep's address in W&B. If another machine sent it there, only that one's journal says so."""
    notes = filter(None, (_WANDB_NOTE.fullmatch(note.text) for note in reversed(results.history.notes)))
    url = (read_json(results.folder.wandb_link) or {}).get("url") or next((one[1] for one in notes), "")
    return url if str(url).startswith(("http://", "https://")) else None
