"""Sweep folders of many shapes."""

import itertools
import math
import random

from sweeper.model import Reason, Run
from sweeper.store import grids
from sweeper.store.jsonl import write_json
from sweeper.store.results import Results
from tests.folders import Writer

NAN = math.nan
SCRIPT = "</script><script>window.ran=1</script>"
IMAGE = "<img src=x onerror='window.ran=1'>"
LINK = "<a href='x'>$\\frac{$</a>"


def grid(**axes):
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]


def sweep(path, points, value, steps=3, **settings):
    """`value(**params)` is a run's final loss, a dict of final metrics, a Reason, or None if it never ran."""
    writer = Writer(path, points, **settings)
    for number, run in enumerate(writer.runs):
        final, times = value(**run.params), {"start": 1 + number, "end": 2 + number}
        if isinstance(final, Reason):
            writer.attempt(run, [{"loss": -9.0}], reason=final, **times)
        elif final is not None:
            last = final if isinstance(final, dict) else {"loss": final}
            earlier = [{"loss": 1 + 1 / (1 + step)} for step in range(steps - 1)]
            writer.attempt(run, [*earlier, last], **times)
    return Results(writer.finish(at=3 + len(points)))


def change_grid(results, **changes):
    write_json(grids.paths(results.folder)[-1], results.grid | changes)
    return Results(results.folder)


def search(path):
    writer, chance = Writer(path, [], gpus=(), metric={"name": "loss"}), random.Random(0)
    for number in range(40):
        params = {"lr": 10 ** chance.uniform(-5, -1), "dropout": chance.random(), "opt": "ab"[number % 2]}
        run = Run(f"{number:012x}", params, params)
        writer.journal.write("proposed", t=writer.t0, run=grids.run_record(run), search={"space": "s"})
        pruned = number % 4 == 0
        rows = [
            {"loss": (math.log10(params["lr"]) + 3) ** 2 + 3 / (1 + s)} for s in range(3 if pruned else 9)
        ]
        writer.attempt(run, rows, 1 + number, 3 + number, reason=Reason.PRUNED if pruned else Reason.DONE)
    return change_grid(Results(writer.finish(at=50)), space="s", axes=["lr", "dropout", "opt"])


def troubled(path):
    """Markup in every kind of text; a NaN, a failure, an unfinished run, a bill and two versions of the code."""
    points = grid(width=[1, 4, 16], **{IMAGE: [SCRIPT, LINK]}, seed=[0, 1])
    writer = Writer(path, points, gpus=("0", "1"), usd_per_hour=1.1, metric={"name": "loss"})
    for number, run in enumerate(writer.runs[:-1]):
        final = NAN if number == 0 else 1 / run.params["width"] + number % 4 / 20
        rows = [{"loss": final + 1 / (1 + step) - 0.1, IMAGE + "!": float(step)} for step in range(10)]
        ending = {"reason": Reason.CRASHED, "message": IMAGE} if number == 5 else {}
        output = "".join(f"line {n}\n" for n in range(99)) + f"10%\r99%\n\x1b[31m{SCRIPT}\x1b[0m\n"
        start, code = 1 + 400 * number, "new" if number > 7 else "old"
        attempt = writer.attempt(
            run, rows, start, start + 1300, [str(number % 2)], output=output, code=code, **ending
        )
        write_json(attempt.environment, {"host": IMAGE, "driver": "580.1", "code": code, "packages": "p"})
    write_json(writer.folder.code("old"), {"commit": "c" * 40, "files": {"a.py": "1", "b.py": "1"}})
    edited = {"commit": "c" * 40, "dirty": True, "diff": SCRIPT, "files": {"a.py": "1", "b.py": "2"}}
    write_json(writer.folder.code("new"), edited)
    write_json(writer.folder.packages("p"), {"torch": "2.14.1", "numpy": "2.4"})
    return change_grid(Results(writer.finish(at=5400, outcome="stopped")), name=SCRIPT, rehearsal=True)
