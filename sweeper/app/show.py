"""Gathers all that a sweep folder says about one run."""

import os
from contextlib import suppress
from typing import Any

from sweeper.model import CONFIG_FILE
from sweeper.report.origins import findings
from sweeper.store import checkpoints, jsonl, run_files
from sweeper.store.folder import AttemptDir
from sweeper.store.journal import Attempt
from sweeper.store.placeholders import fill, fill_arguments
from sweeper.store.results import Results, RunResult
from sweeper.store.series import curves


def describe(results: Results, run: RunResult) -> dict[str, Any]:
    """Return the document that `show --json` prints."""
    attempts = [_attempt(results, one) for one in run.attempts]
    timed = [one["seconds_per_step"] for one in attempts if one["seconds_per_step"]]
    folder, redos = results.folder, results.history.steering.redos.get(run.id, [])
    earlier = (folder.set_aside(redo.name) / run.id for redo in redos)
    found, files = findings(results, run), _files(str(folder.run(run.id)))
    return {
        "id": run.id,
        "params": run.run.params,
        "state": run.state,
        "step": run.step,
        "metrics": run.metrics,
        "sources": {one.name: one.origin for one in found.metrics},
        "step_from": found.step,
        "config": run.run.config,
        "entry": None if run.run.argv else results.settings["entry"],
        **_command(results, run),
        "seconds": round(results.seconds(run), 3),
        "seconds_per_step": timed[-1] if timed else None,
        "peak_gpu_bytes": max((one["peak_gpu_bytes"] for one in attempts), default=0),
        "peak_host_bytes": max((one["peak_host_bytes"] for one in attempts), default=0),
        "cost_usd": results.cost.run_usd(run.id),
        "attempts": attempts,
        "dir": str(folder.run(run.id)),
        "files": files,
        "checkpoints": _checkpoints(results, run, files),
        "files_note": run_files.mismatch(results, run) or run_files.doubt(run),
        "set_aside": [str(path) for path in earlier if path.exists()],
    }


def _command(results: Results, run: RunResult) -> dict[str, Any]:
    """Return the command line as the last attempt got it, or else as the first will."""
    folder, root = results.folder, results.grid["root"]
    last = results.attempt_dir(run.attempts[-1]) if run.attempts else None
    env = fill(run.run.env, str(folder.run_dir(run.id)), root, (), {})
    if last and (recorded := jsonl.read_json(last.command)):
        return {"argv": recorded.get("argv"), "cwd": recorded.get("cwd"), "env": env}
    words = [word.replace(CONFIG_FILE, str(last.config)) if last else word for word in run.run.argv or ()]
    argv = fill_arguments(words, str(folder.run_dir(run.id)), root)
    return {"argv": argv or None, "cwd": root, "env": env}


def _checkpoints(results: Results, run: RunResult, files: dict[str, int]) -> list[str]:
    """Return the newest checkpoint of `sweeper.steps`, and then the run's own files that are named like one."""
    saved = checkpoints.committed([results.attempt_dir(one) for one in run.attempts])[:1]
    top, run_dir = results.folder.run(run.id), results.folder.run_dir(run.id)
    own = (top / name for name in files if run_files.LIKE_A_CHECKPOINT.search(name))
    written: dict[str, float] = {}
    for path in (path for path in own if path.is_relative_to(run_dir)):
        with suppress(OSError):  # the run may be deleting it
            written[str(path)] = path.stat().st_mtime
    return [*(str(one.path) for one in saved), *sorted(written, key=lambda name: -written[name])]


def _attempt(results: Results, attempt: Attempt) -> dict[str, Any]:
    directory, session = results.attempt_dir(attempt), results.history.sessions[attempt.session]
    about = jsonl.read_json(directory.environment) or {}
    live = session.live.get("attempts", {}).get(attempt.run_id, {}) if attempt.ended is None else {}
    running = attempt.ended is None and session in results.alive
    return {
        "name": attempt.name,
        "started": attempt.started,
        "seconds": round(results.history.seconds(attempt), 3),
        "ending": attempt.reason or ("running" if running else "killed"),
        "message": attempt.message,
        "step": live.get("step", attempt.step),
        "seconds_per_step": _seconds_per_step(directory),
        "host": about.get("host"),
        "gpu": about.get("card"),
        "gpus": attempt.gpus,
        "threads": attempt.threads,
        "code": attempt.code,
        "used": attempt.used,
        "peak_gpu_bytes": live.get("peak_gpu_bytes", attempt.peak_gpu_bytes),
        "peak_host_bytes": live.get("peak_host_bytes", attempt.peak_host_bytes),
    }


def _seconds_per_step(attempt: AttemptDir) -> float | None:
    """Return the mean time of a step between the first and the last that were recorded, so without the start-up."""
    for log in attempt.row_logs:
        progress, first = curves.Progress(), None
        for lines in jsonl.Follower(log).batches():
            for line in lines:
                progress.update([line])
                if (
                    first is None
                    and "loop" not in line
                    and progress.finished
                    and progress.finished_at is not None
                ):
                    first = progress.finished, progress.finished_at
        if first and progress.finished and progress.finished_at and progress.finished > first[0]:
            return (progress.finished_at - first[1]) / (progress.finished - first[0])
    return None


def _files(top: str) -> dict[str, int]:
    """Return the size of each file under a folder."""
    paths = sorted(os.path.join(directory, name) for directory, _, names in os.walk(top) for name in names)
    found = {}
    for path in paths:
        with suppress(OSError):  # the run may be deleting it
            found[os.path.relpath(path, top)] = os.lstat(path).st_size
    return found
