"""Works out from the folder what W&B should hold of a run, within W&B's limits."""

import hashlib
import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sweeper import axis_names
from sweeper.model import State, label
from sweeper.store import jsonl, key_contents
from sweeper.store.results import Results, RunResult
from sweeper.store.series.curves import Curve
from sweeper.tracking.account import run_name, shortened

STAMP = "sweeper/stamp"  # a digest of the summary, by which a finished upload is known

_VALUE_BYTES = 1_000_000
_CONFIG_BYTES = 9_000_000  # of 10 MB, leaving room for the client's own entries
# W&B asks for under 100,000 points a metric. A live curve cannot be thinned afterwards, so the first points
# all go, and then each doubling of the count adds a fixed number.
_WHOLE_POINTS = 50_000
_FIRST_STRIDE = 10
_STEADY_S = 20


@dataclass
class Extras:
    """Holds what a script gave its own `wandb.init` run beyond metrics."""

    config: dict[str, Any] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    notes: str | None = None
    media: Curve = field(default_factory=dict)
    definitions: dict[str, dict[str, Any]] = field(default_factory=dict)
    artifacts: list[dict[str, Any]] = field(default_factory=list)


def extras(results: Results, run: RunResult) -> Extras:
    found = Extras()
    for attempt in run.attempts:
        for line in jsonl.read(results.attempt_dir(attempt).wandb):
            if "config" in line:
                found.config |= line["config"]
            elif "tags" in line:
                found.tags, found.notes = [tag[:64] for tag in line["tags"] if tag], line["notes"]
            elif "media" in line:
                found.media.setdefault(line["step"], {}).update(line["media"])
            elif "define" in line:
                found.definitions[line["define"]["name"]] = line["define"]
            elif "artifact" in line:
                found.artifacts.append(line["artifact"])
    return found


def config(results: Results, run: RunResult, own: Extras) -> dict[str, Any]:
    """Merge what the script added or parsed over the run's config, and add `sweeper.setting`, which repeats share."""
    whole: dict[str, Any] = key_contents.hidden(_merged(run.run.config, own.config))
    if len(json.dumps(whole)) > _CONFIG_BYTES:
        whole = {key: _fitted(value, _CONFIG_BYTES // len(whole)) for key, value in whole.items()}
    repeats = axis_names.repeats(results.settings["repeat"], run.run.params)
    setting = {key: value for key, value in run.run.params.items() if key not in repeats}
    return whole | {"sweeper": {"run_id": run.id, "setting": shortened(label(setting) or results.name)}}


def rows(results: Results, run: RunResult, own: Extras) -> Curve:
    unfinished = run.state in (State.RUNNING, State.WAITING)
    curve = {} if unfinished and _must_hold_back_printed(results, run) else results.curve(run)
    if own.media:
        curve = {step: own.media.get(step, {}) | curve.get(step, {}) for step in sorted({*curve, *own.media})}
    steps = list(curve)[-2:]
    cut_short = (
        run.state is State.WAITING and len(steps) == 2 and curve[steps[1]].keys() < curve[steps[0]].keys()
    )
    if steps and (run.state is State.RUNNING or cut_short):
        curve.popitem()  # W&B takes a step only once, and more may yet be logged at this one
    return _thinned(curve) if len(curve) > _WHOLE_POINTS else curve


def fitted(values: dict[str, Any]) -> dict[str, Any]:
    return {key: _fitted(value, _VALUE_BYTES) for key, value in values.items()}


def facts(results: Results, run: RunResult) -> dict[str, Any]:
    """Return what the run cost, and where and how it ran."""
    last = run.attempts[-1]
    session = results.history.sessions[last.session]
    gpus = [gpu for span in session.spans if span.machine == last.machine for gpu in span.gpus]
    spans = [(results.history.seconds(attempt), attempt) for attempt in run.attempts]
    used = [
        (seconds, attempt.gpu_use) for seconds, attempt in spans if attempt.gpu_use is not None and seconds
    ]
    return {
        "state": run.state.value,
        "cost_usd": results.cost.run_usd(run.id),
        "gpu_seconds": round(results.cost.gpu_seconds.get(run.id, 0.0), 3),
        "seconds": round(sum(seconds for seconds, _ in spans), 3),
        "peak_gpu_bytes": max(attempt.peak_gpu_bytes for attempt in run.attempts),
        "peak_host_bytes": max(attempt.peak_host_bytes for attempt in run.attempts),
        "gpu_use": round(sum(s * use for s, use in used) / sum(s for s, _ in used), 4) if used else None,
        "card": next((gpu.card for gpu in gpus if gpu.id in last.gpus), "none"),
        "cloud": session.cloud or "local",
        "attempts": len(run.attempts),
        "error": last.message if run.state is State.FAILED else "",
    }


def summary(results: Results, run: RunResult) -> dict[str, Any]:
    values = fitted(run.metrics) | {f"sweeper/{key}": value for key, value in facts(results, run).items()}
    return values | {STAMP: stamp([values, run.step, run_name(run.run)])}


def stamp(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _must_hold_back_printed(results: Results, run: RunResult) -> bool:
    """Return whether numbers from output or event files must be held back, as logged ones may yet replace them.

    W&B could not take them back. They are sent once one has kept coming for a while, unlike a start-up banner.
    """
    attempts = [results.attempt_dir(attempt) for attempt in run.attempts]
    for attempt in reversed(attempts):
        with suppress(FileNotFoundError), open(attempt.metrics, "rb") as log:
            if any(b'"values":{"' in line or b'"resume":' in line for line in log):
                return False
        scalars = jsonl.read(attempt.tensorboard)
        if lines := scalars or jsonl.read(attempt.printed):
            first: dict[str, float] = {}
            times = ((name, line["t"]) for line in lines for name in line.get("values", ()))
            steady = any(t - first.setdefault(name, t) >= _STEADY_S for name, t in times)
            return not steady or (not scalars and (attempt.wandb.exists() or attempt.event_writers.exists()))
    return False


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = {
        key for key, value in over.items() if isinstance(value, dict) and isinstance(under.get(key), dict)
    }
    return under | over | {key: _merged(under[key], over[key]) for key in both}


def _fitted(value: Any, limit: int) -> Any:
    if isinstance(value, str | list | dict) and len(json.dumps(value)) > limit:
        return "(too large for W&B: see the sweep folder)"
    return value


def _thinned(curve: Curve) -> Curve:
    """Thin a long curve. Each metric is counted apart, so that a rare one loses nothing to a frequent one."""
    seen: Counter[str] = Counter()
    thin: Curve = {}
    for step, values in curve.items():
        for name, value in values.items():
            doublings = (seen[name] // _WHOLE_POINTS).bit_length()
            if not doublings or seen[name] % (_FIRST_STRIDE << (doublings - 1)) == 0:
                thin.setdefault(step, {})[name] = value
            seen[name] += 1
    return thin
