"""A run that is killed anywhere ends as the unbroken run does. The attempts run in this process."""

import dataclasses
import io
import itertools
import pickle
import random
import time
import weakref
from collections import Counter, defaultdict, deque, namedtuple
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from omegaconf import OmegaConf
from rich.console import Console
from rich.progress import track

import sweeper
from sweeper.store import jsonl
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.folder import Folder
from sweeper.store.series import curves
from sweeper.trial import loop, recorder
from sweeper.trial.state import TrainingState


class Killed(BaseException):
    pass


class Run:
    def __init__(self, path, monkeypatch):
        self._folder, self._patch, self._names = Folder(path), monkeypatch, []

    def attempt(self, main, *args):
        self.dir = self._folder.attempt("r", f"{len(self._names) + 1}-abcdef")
        paths = map(str, (self.dir.path, self._folder.run_dir("r"), self._folder.path))
        context = AttemptContext(*paths, None, list(self._names), time.time(), 0.0, "", None, [], "cpu")
        self._names.append(self.dir.path.name)
        self._patch.setenv("SWEEPER_RUN_DIR", context.run_dir)
        current = recorder.Recorder(context)
        self._patch.setattr(recorder, "recorders", lambda: [current])
        self._patch.setattr(loop, "recorders", lambda: [current])
        self._patch.setattr(loop, "_loops", loop._Loops())
        self._patch.setattr("os.fsync", lambda _: None)
        result = None
        with suppress(Killed):
            result = main(*args)
            current.write(returned={})
        loop._leave_loop()
        return result

    def curve(self):
        return curves.table(self._folder, "r", self._names).rows()


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    numbers = itertools.count()
    return lambda: Run(tmp_path / str(next(numbers)), monkeypatch)


class Counted:
    def __init__(self):
        self.count, self.unpicklable = 0, lambda: None

    def get_state(self):
        return self.count

    def set_state(self, count):
        self.count = count


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int
    inner: object


Pair = namedtuple("Pair", "left right")


def build(choose, made, depth):
    """Return a random nested state, and list in `made` each part that can change."""
    if made and choose.random() < 0.15:
        return choose.choice(made)
    if depth == 0:
        leaves = (np.zeros(2), Counted(), random.Random(1), np.random.default_rng(2), {0}, Counter(), [], {})
        thing = choose.choice(leaves)
    else:
        a, b = (build(choose, made, choose.randrange(depth)) for _ in range(2))
        thing = choose.choice(
            (
                *([a, b], {"a": a, "b": b}, defaultdict(int, {0: a, (1, 2): b}), deque([a, b], maxlen=4)),
                *((a, b), Pair(a, b), SimpleNamespace(count=0, inner=[a, b]), Slotted(0, (a, b))),
            )
        )
    made += [] if isinstance(thing, tuple) else [thing]
    return thing


def change(thing, other):
    """Change a part through the run's own name for it. Parts also move, go, and are replaced by copies."""
    dice = random.randrange(6)
    if isinstance(thing, np.ndarray):
        thing += random.random()
    elif isinstance(thing, random.Random | np.random.Generator):
        thing.random()
    elif isinstance(thing, set):
        thing.add(dice)
    elif isinstance(thing, Counter):
        thing[dice] += 1
    elif isinstance(thing, dict):
        key = random.choice([*thing, "new"])
        old = thing.pop(key, 0)
        if dice:
            thing[key] = (old + 1 if isinstance(old, np.ndarray) else dice, other, [(other,)])[dice % 3]
    elif isinstance(thing, list | deque):
        thing.reverse() if dice < 3 else thing.append((other, np.ones(1), dice)[dice % 3])
    else:
        thing.count += dice


def describe(thing, seen):
    """Return a part's whole content as plain data, including which of its parts are the same object."""
    if isinstance(thing, tuple):
        return [type(thing).__name__, *(describe(item, seen) for item in thing)]
    if isinstance(thing, int | str):
        return thing
    if id(thing) in seen:
        return f"same as {seen[id(thing)]}"
    seen[id(thing)] = len(seen)
    if isinstance(thing, np.ndarray | set):
        return sorted(thing)
    if isinstance(thing, random.Random):
        return hash(thing.getstate()[1])
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if isinstance(thing, dict | list | deque):
        return type(thing).__name__, describe(
            tuple(thing.items() if isinstance(thing, dict) else thing), seen
        )
    return thing.count, describe(getattr(thing, "inner", 0), seen)


def held(steps, kept):
    """Wrap a loop as `bar = tqdm(...)` does, which keeps it open after a `break`."""
    kept.append(steps)
    return (step for step in steps)


WRAPPERS = (
    lambda steps, kept: steps,
    held,
    lambda steps, kept: track(steps, console=Console(file=io.StringIO()), disable=True),
)


def program(seed, killed_at, ticks):
    choose, made, kept = random.Random(seed), [], []
    random.seed(seed)
    state = {"all": [build(choose, made, 3)], "more": {"x": build(choose, made, 2)}}
    with_state = choose.randrange(3)
    for number in range(3):
        length, wrap = choose.randrange(7), choose.choice(WRAPPERS)
        breaks_at = choose.randrange(10)
        for step in wrap(sweeper.steps(length, **state if number >= with_state else {}), kept):
            for thing in made if number >= with_state else ():
                change(thing, random.choice(made))
            sweeper.log(loop=number, at=step, drawn=random.random())
            if next(ticks) == killed_at:
                raise Killed
            if step == breaks_at:
                break
        sweeper.log(after=number)
    return describe((*made, *state.values()), {})


def test_a_run_that_is_killed_anywhere_ends_as_the_unbroken_run_does(new_run):
    resumed = 0
    for seed in range(15):
        whole, ticks = new_run(), itertools.count()
        expected = whole.attempt(program, seed, None, ticks)
        for killed_at in range(next(ticks)):
            run = new_run()
            run.attempt(program, seed, killed_at, itertools.count())
            again = (killed_at + seed) % 5
            result = run.attempt(program, seed, again, itertools.count())
            result = result or run.attempt(program, seed, None, itertools.count())
            assert (result, run.curve()) == (expected, whole.curve()), (seed, killed_at)
            resumed += curves.progress(run.dir).first_step > 0
    assert resumed > 20


@pytest.mark.parametrize("second", [2, 5, 14, 19])
def test_a_loop_does_its_own_steps_when_the_one_before_it_breaks_elsewhere_on_the_retry(new_run, second):
    def main(breaks_at, killed_at):
        for step in sweeper.steps(20):
            if step == breaks_at:
                break
        state = {"updates": 0}
        for epoch in sweeper.steps(10, state=state):
            if epoch == killed_at:
                raise Killed
            state["updates"] += 1
            sweeper.log(epoch=epoch)
        sweeper.log(**state)

    run = new_run()
    run.attempt(main, 5, 6)
    run.attempt(main, second, 8)
    run.attempt(main, 0, None)
    assert run.curve() == {6 + epoch: {"epoch": epoch} for epoch in range(10)} | {16: {"updates": 10}}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": [{"b": iter([])}]}, r"cannot restore s\['a'\]\[0\]\['b'\], a list_iterator"),
        ({"a": SimpleNamespace(lines=(line for line in "ab"))}, r"s\['a'\].lines, a generator"),
        ({random.Random(0)}, "Use a list for the set"),
        ((1, []), "cannot restore s, a tuple"),
    ],
)
def test_what_cannot_be_restored_in_place_is_refused_at_the_start(state, message):
    with pytest.raises(TypeError, match=message):
        sweeper.steps(1, s=state)


def test_values_and_objects_that_pickle_themselves_come_back(tmp_path):
    def make():
        values = [Path("a"), np.float32(1), np.dtype(int), range(2), len, np.broadcast_to(1, 2)]
        return {"values": values, "cfg": OmegaConf.create({"opt": {"lr": 1}, "copy": "${opt.lr}"})}

    first, second = make(), make()
    cfg, state = second["cfg"], TrainingState({"s": first})
    first["cfg"].opt.lr = 2
    (tmp_path / "c").write_bytes(state.dumps(state.get_states()))
    state = TrainingState({"s": second})
    state.restore(state.load(tmp_path / "c"))
    assert second["cfg"] is cfg and cfg["copy"] == 2
    assert repr(second["values"]) == repr(first["values"])


def test_a_part_that_the_run_has_replaced_is_not_kept_alive(new_run):
    def main():
        state = {"params": {"w": np.zeros(2)}}
        first = weakref.ref(state["params"]["w"])
        for step in sweeper.steps(2, state=state):
            state["params"] = {"w": state["params"]["w"] + 1}
            assert (first() is None) == (step == 1)

    new_run().attempt(main)


def test_a_checkpoint_without_named_objects_is_restored_by_place(tmp_path):
    saved = {"nets": {0: 3, 1: np.ones(2)}, "progress": {"best": {"loss": 0}, "seen": np.ones(3)}}
    (tmp_path / "c").write_bytes(pickle.dumps({"state": saved}))
    counted, w, best = Counted(), np.zeros(2), {"loss": 9}
    nets, progress = [counted, w], {"best": best, "seen": np.ones(0)}
    state = TrainingState({"nets": nets, "progress": progress})
    state.restore(state.load(tmp_path / "c"))
    assert nets[0] is counted and nets[1] is w and progress["best"] is best
    assert (counted.count, list(w), best, len(progress["seen"])) == (3, [1, 1], {"loss": 0}, 3)


@pytest.mark.parametrize(
    ("kind", "warns"),
    [("cosine", True), ("milestones", True), ("lambda", True), ("fixed", False), ("warm-up", False)],
)
def test_extending_names_a_scheduler_that_was_built_for_the_old_length(new_run, kind, warns):
    import torch
    from torch.optim import lr_scheduler

    def main(epochs):
        w = torch.nn.Parameter(torch.ones(1))
        opt = torch.optim.SGD([w], 0.1)
        sched = {
            "cosine": lambda: lr_scheduler.CosineAnnealingLR(opt, epochs - 1),
            "milestones": lambda: lr_scheduler.MultiStepLR(opt, [epochs // 2]),
            "lambda": lambda: lr_scheduler.LambdaLR(opt, lambda step: 1 - step / epochs),
            "fixed": lambda: lr_scheduler.StepLR(opt, 2),
            "warm-up": lambda: lr_scheduler.LambdaLR(opt, lambda step: min(1, step / 8)),
        }[kind]()
        for _ in sweeper.steps(epochs, w=w, opt=opt, sched=sched):
            opt.step()
            sched.step()

    run = new_run()
    run.attempt(main, 4)
    assert torch.load(run.dir.checkpoint(4), weights_only=False)["state"]["sched"]["last_epoch"] == 4
    run.attempt(main, 12)
    said = [line["old_schedule"] for line in jsonl.read(run.dir.metrics) if "old_schedule" in line]
    assert said == ["`sched` was built for 4 steps, not 12"] * warns
    assert curves.progress(run.dir).first_step == 4


STAGES = """
import sweeper

def stage(name, length, killed_at, done):
    result = sweeper.run_dir() / name
    if not result.exists():
        state = {"total": 0}
        for step in sweeper.steps(length, state=state):
            killed_at(name, step)
            state["total"] += ord(name)
            done.append(name)
        result.write_text(str(state["total"]))
    killed_at(name, None)
    return int(result.read_text())

def in_turn(*args):
    first = stage("a", 4, *args)
    return [first, stage("b", 5, *args)]

def folds(*args):
    return [stage(name, length, *args) for name, length in (("a", 4), ("b", 5))]

def never_skips(*args):
    (sweeper.run_dir() / "notes").touch()
    for name in "ab":
        (sweeper.run_dir() / name).unlink(missing_ok=True)
    return in_turn(*args)
"""


def staged(run, name, killed_at):
    """Return a staged program's result when it is killed once, and the steps of its second attempt."""
    path, module, done = run._folder.path / "stages.py", {}, []
    path.parent.mkdir(exist_ok=True)
    path.write_text(STAGES)
    exec(compile(STAGES, str(path), "exec"), module)

    def kill(*place):
        if place == killed_at:
            raise Killed

    run.attempt(module[name], kill, [])
    return run.attempt(module[name], lambda *place: None, done), "".join(done)


@pytest.mark.parametrize(
    ("name", "killed_at", "steps"),
    [
        ("in_turn", ("a", 2), "aabbbbb"),
        ("in_turn", ("a", None), "bbbbb"),
        ("in_turn", ("b", 2), "bbbbb"),
        ("folds", ("a", 2), "aabbbbb"),
        ("folds", ("a", None), "bbbbb"),
        ("folds", ("b", 2), "bbbbb"),
        ("never_skips", ("b", 2), "abbbbb"),
    ],
)
def test_a_loop_never_gets_the_checkpoint_of_a_stage_that_the_run_has_skipped(
    new_run, name, killed_at, steps
):
    assert staged(new_run(), name, killed_at) == ([4 * 97, 5 * 98], steps)
