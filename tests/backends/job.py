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
    """It serves with `stack` and without."""
    cfgs, each = (cfg, list) if isinstance(cfg, list) else ([cfg], lambda items: items[0])
    gates, states, first = Path(os.environ["GATES"]), [{"total": 0} for _ in cfgs], None
    for one in cfgs:
        leave_word(gates, "began", one.x)
        if (gates / f"broken-{one.x}").exists():
            raise ValueError("no good")
    for step in sweeper.steps(STEPS, state=each(states)):
        first = step if first is None else first
        if step == HELD_AT:
            for one in cfgs:
                leave_word(gates, "held", one.x, first)
            while not all((gates / f"go-{one.x}").exists() for one in cfgs):
                time.sleep(0.1)
        for one, state in zip(cfgs, states, strict=True):
            state["total"] += one.x * step
        totals, scores = [state["total"] for state in states], [min(one.x, 1) for one in cfgs]
        sweeper.log(total=each(totals), score=each(scores))
    for member, state in enumerate(states):
        (sweeper.run_dir(member) / "answer.txt").write_text(str(state["total"]))
