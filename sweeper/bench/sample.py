"""Builds the small sweep that a bench runs: a few of the real sweep's runs, and spare copies to pack."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sweeper.bench import fit, rounds
from sweeper.bench.rounds import Round, Step
from sweeper.model import Machine, Run, Sweep
from sweeper.schedule import stacking
from sweeper.store import schema

_ONE_GPU = "one-card"


def representatives(sweep: Sweep) -> list[Run]:
    """Return the largest run, the smallest and one between. The largest is first, as the likeliest to fail."""
    repeat = sweep.settings.repeat

    def point(run: Run) -> dict[str, object]:
        return {key: value for key, value in run.params.items() if key != repeat}

    def size(run: Run) -> tuple[float, ...]:
        # Undeclared, it is guessed from the whole numbers: widths and depths are such, and rates are not.
        guess = sum(math.log(value) for value in point(run).values() if type(value) is int and value > 0)
        work = round(guess, 9) if run.tflop is None else run.tflop
        declared = run.takes_s or 0, work if run.tflop else 0, run.min_seconds or 0, run.gpu_memory_gib or 0
        return run.gpus or 0, *declared, work

    distinct = list({repr(point(run)): run for run in reversed(sweep.runs)}.values())[::-1]
    ordered = sorted(distinct, key=size)
    largest, smallest, between = ordered[-1], ordered[0], ordered[len(ordered) // 2]
    if size(smallest) != size(largest):
        # Runs that differ on one axis alone show its effect, which the estimate carries to the rest.
        def like_the_largest(wanted: tuple[float, ...]) -> Run:
            runs = (run for run in ordered if size(run) == wanted)
            return min(runs, key=lambda run: sum(run.params.get(k) != v for k, v in largest.params.items()))

        sizes = sorted(set(map(size, ordered)))
        smallest, between = like_the_largest(sizes[0]), like_the_largest(sizes[len(sizes) // 2])
    return list({run.id: run for run in (largest, smallest, between)}.values())


def to_time(sweep: Sweep) -> Sweep:
    """Return the small sweep to time. Its runs keep their ids, so their measurements count for the real one."""
    chosen, search = representatives(sweep), sweep.settings.search
    size = max(len(sweep.runs), (search.runs or 2**20) if search else 0)
    keys, most = sweep.settings.stack, sweep.settings.stack_size
    alike = Counter(stacking.kind(run, keys) for run in sweep.runs) if keys else Counter()
    most = stacking.MOST_STACKED if most == "auto" else most
    stacks = {run.id: min(alike[stacking.kind(run, keys)], most) for run in chosen if keys}
    runs = list(chosen)
    for run in chosen:
        if (run.gpus or 1) > 1:
            runs.append(replace(run, id=f"{run.id}-{_ONE_GPU}", gpus=1))
        else:
            copies = rounds.most_copies(size) + stacks.get(run.id, 0)
            runs += [replace(run, id=f"{run.id}-{n}") for n in range(1, copies)]
    return _small(sweep, runs, {"runs": [run.id for run in chosen], "sweep_size": size, "stacks": stacks})


def to_fit(sweep: Sweep, candidates: Sequence[Run], key: str, start: int) -> Sweep:
    runs = [replace(run, id=f"fit-{run.params[key]}", gpu_memory_gib=None) for run in candidates]
    script = {"runs": [run.id for run in runs], "sweep_size": len(sweep.runs), "key": key, "start": start}
    return _small(sweep, runs, script)


def _small(sweep: Sweep, runs: list[Run], script: dict[str, object]) -> Sweep:
    settings = sweep.settings
    changes = {
        "search": None,
        "early_stop": None,
        "metric": settings.metric and settings.metric.model_copy(update={"target": None}),
        "retries": 0,
        "dashboard": False,
        "wandb": settings.wandb.model_copy(update={"mode": "disabled"}),
    }
    return replace(
        sweep,
        name=f"{sweep.name}-bench",
        settings=settings.model_copy(update=changes),
        runs=tuple(runs),
        space=None,
        recipe=None,
        bench=script,
    )


@dataclass(frozen=True)
class Script:
    """Holds what a bench's small sweep says to run."""

    runs: list[Run]
    spares: list[Run]
    sweep_size: int
    key: str | None = None  # for --fit, with the value to begin at
    start: int = 1
    stacks: dict[str, int] = field(default_factory=dict)  # by run: the size of the stack to time

    @classmethod
    def of(cls, sweep: Sweep) -> "Script":
        assert sweep.bench
        named = set(sweep.bench["runs"])
        runs, spares = ([run for run in sweep.runs if (run.id in named) is kind] for kind in (True, False))
        return schema.known(cls, sweep.bench | {"runs": runs, "spares": spares})

    def bisection(self, done: Sequence[Round]) -> fit.Bisection:
        assert self.key
        return fit.Bisection(self.key, self.start, self.runs, done)

    def next_step(self, done: Sequence[Round], machine: Machine) -> Step | None:
        if self.key:
            return self.bisection(done).next_step()
        return rounds.next_step(self.runs, done, machine, self.sweep_size, self.stacks)

    def runs_for(self, step: Step, used: set[str]) -> list[Run]:
        """Return unused copies of the step's run. One that was started twice would resume."""
        own = [step.run, *(run for run in self.spares if run.id.startswith(f"{step.run.id}-"))]
        return [run for run in own if run.id not in used][: step.copies]
