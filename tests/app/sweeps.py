"""Saves what a command line plans into its folder, with made-up results and no engine."""

import shlex
import textwrap
from pathlib import Path

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.store import grids
from sweeper.store.journal import Journal
from tests.folders import T0, Writer

APP = """
    import hydra

    @hydra.main(config_path="conf", config_name="config", version_base=None)
    def main(cfg):
        pass

    if __name__ == "__main__":
        main()
"""
FILES = {
    "t.py": "",
    "job.py": "def main(cfg): pass",
    "app.py": APP,
    "conf/config.yaml": "defaults: [{model: mlp}, _self_]\nlr: 0.5\nseed: 0\ntwice: ${model.width}",
    "conf/model/mlp.yaml": "width: 8",
    "conf/model/cnn.yaml": "width: 4\nkernel: 3",
    "s.yaml": """
        lr: 0.5
        seed: 0
        epochs: 2
        half: ${div:${lr},2}
        sweeper:
          command: [python, t.py]
          grid: {lr: [1e-3, 0.1], seed: "range(2)"}
          metric: {name: loss}
          identity: {extend: epochs}
          rehearsal: [epochs=1]
    """,
    "w.yaml": """
        program: t.py
        method: grid
        metric: {name: loss, goal: minimize}
        parameters:
          lr: {values: [0.001, 0.1]}
          tag: {value: "${x}"}
          opt: {parameters: {beta: {values: [0.9, 0.99]}, name: {value: adam}}}
    """,
}


def write(files, under=Path()):
    for name, text in files.items():
        (under / name).parent.mkdir(parents=True, exist_ok=True)
        (under / name).write_text(textwrap.dedent(text))


def request(line, **flags):
    words, _, command = f" {line}".partition(" -- ")
    words = shlex.split(words)
    config = words.pop(0) if words and "=" not in words[0] else None
    return Request(config, words, shlex.split(command) or None, **flags)


def planned(line, **flags):
    return make_plan(request(line, **flags))


def ran(line, **flags):
    """Save a sweep, and finish its runs. Each one's loss is its `lr`, so that the lowest is the best."""
    plan = planned(line, **flags)
    plan.folder.create()
    grids.save(plan.folder, plan.sweep)
    writer = Writer.__new__(Writer)
    writer.folder, writer.t0, writer.gpus, writer.count = plan.folder, T0, [], {}
    writer.journal = Journal(plan.folder)
    writer.journal.write("start", t=T0, usd_per_hour=0.0, lease=None, cloud=None)
    for run in (run for run in plan.sweep.runs if plan.state(run.id) != "done"):
        writer.count[run.id] = len(list(plan.folder.run(run.id).glob("[0-9]*")))
        loss = run.config.get("lr") if isinstance(run.config.get("lr"), int | float) else 1
        writer.attempt(run, [{"loss": loss + run.config.get("seed", 0) / 1000}], extent=run.extent)
    writer.finish()
    return plan


def ids(plan):
    return sorted(run.id for run in plan.sweep.runs)
