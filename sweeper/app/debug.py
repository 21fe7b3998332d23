"""Runs one run in the user's terminal, as the engine would start it, but with today's code and in a scratch folder."""

import os
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweeper import tracking
from sweeper.app.scratch import scratch
from sweeper.app.steer import located
from sweeper.engine.device import attempt_env
from sweeper.engine.messages import Assignment, Setup
from sweeper.errors import SweeperError
from sweeper.model import Run
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import Folder
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results, RunResult
from sweeper.store.series import curves
from sweeper.trial import devices


@dataclass(frozen=True)
class Debugged:
    status: int  # as a shell gives it
    metrics: dict[str, Any]  # those that it logged or returned


def debug(results: Results, result: RunResult, say: Callable[[str], None]) -> Debugged:
    """Run `prepare`, if there is one, and then the run from its beginning. Nothing of it is kept."""
    sweep, run = located(results.folder), result.run
    with scratch(sweep, run, say) as place:
        # The thread count changes how sums round, and so whether a fault shows again.
        threads = next((one.threads for one in result.attempts if one.threads), place.assignment.threads)
        setup = place.setup
        if entry := sweep.settings.prepare:
            configs: Any = [run.config]
            helper = Assignment(Run("prepare", {}, configs), "1", threads=threads)
            if status := _start(setup, helper, replace(_context(setup, helper), entry=entry, prepare=True)):
                return Debugged(status, {})
        env = tracking.run_environment(results.folder, sweep, run)
        assignment = replace(place.assignment, threads=threads, env=env)
        context = _context(setup, assignment)
        return Debugged(_start(setup, assignment, context), curves.progress(context.attempt).latest)


def _context(setup: Setup, assignment: Assignment) -> AttemptContext:
    folder, run_id = Folder(Path(setup.folder)), assignment.run.id
    return attempt_env.context(
        setup, assignment, folder.attempt(run_id, assignment.name), folder.run_dir(run_id)
    )


def _start(setup: Setup, assignment: Assignment, context: AttemptContext) -> int:
    """Run an attempt's process on our own terminal, and return its status. Ctrl-C is for it alone."""
    write_json(context.attempt.config, assignment.run.config)
    for directory in (context.run_dir, setup.signals):
        Path(directory).mkdir(parents=True, exist_ok=True)
    argv = attempt_env.command_line(assignment, context, setup.settings, setup.python)
    assert argv
    base = attempt_env.base_environment(os.environ, setup)
    base = attempt_env.for_helpers(base, setup) if context.prepare else base
    env = attempt_env.environment(base, assignment, context)
    env[devices.GIVEN] = env[devices.VISIBLE]
    try:
        process = subprocess.Popen(attempt_env.titled(argv, assignment), env=env, cwd=context.root)
    except OSError as error:
        raise SweeperError(f"Cannot start {argv[0]}: {error.strerror}. Check sweeper.command.") from None
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),  # the terminal sends it to both of us
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
    }
    try:
        status = process.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
