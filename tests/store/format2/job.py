"""Adds up x times the step. It fails or waits as the files in $GATES say, and leaves word there of where it runs."""

import json
import os
import socket
import time
from pathlib import Path

import sweeper

STEPS, HELD_AT = 4, 2


def leave_word(gates, event, x, first_step=None):
    where = {"host": socket.gethostname(), "home": os.environ["HOME"], "worker": os.environ.get("WORKER")}
    path = gates / f"{event}-{time.time_ns()}-{x}"
    path.write_text(json.dumps({"x": x, "first_step": first_step, **where}))
    path.rename(f"{path}.word")


def main(cfg):
    gates, state, first = Path(os.environ["GATES"]), {"total": 0}, None
    leave_word(gates, "began", cfg.x)
    if (gates / f"broken-{cfg.x}").exists():
        raise ValueError("no good")
    for step in sweeper.steps(STEPS, state=state):
        first = step if first is None else first
        if step == HELD_AT:
            leave_word(gates, "held", cfg.x, first)
            while not (gates / f"go-{cfg.x}").exists():
                time.sleep(0.1)
        state["total"] += cfg.x * step
        sweeper.log(total=state["total"], score=min(cfg.x, 1))
    (sweeper.run_dir() / "answer.txt").write_text(str(state["total"]))
