"""Chooses how a run takes its steps. A fast path is used only once it has matched the plain one here."""

import gc
import math
import os
import pathlib
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from train import capture, machine
from train.capture import Step
from train.feed import Feed
from train.learner import Learner
from train.recipe import Recipe

Maker = Callable[[Learner, Tensor], Step]
MAKERS: dict[str, Maker] = {"graph": capture.graph, "compile": capture.compiled}

# Compiling takes a minute or two, and saves about a millisecond a step at most.
_STEPS_WORTH_COMPILING = 100_000
# Adam's first updates are the signs of the gradients, which rounding flips, and fp16's scale starts too high.
_STEPS_BEFORE_CHECKING = 8
# How far a step's change to the state may be from the plain one's, as a share of its length.
# In bf16, rounding alone gives the narrowest ResNet up to 0.4. A stale batch or a lost update gives about 1.
_TOLERANCE = {"fp32": 0.1, "bf16": 0.6, "fp16": 0.6}
_LOSS_TOLERANCE = 0.02
_TIMED_ROUNDS, _TIMED_STEPS = 5, 20
# Triton, cuDNN, cuBLAS and the driver raise a plain RuntimeError when the GPU is full.
_NO_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED")


class Path(NamedTuple):
    """Names one way to take a step. Each has its own learner, so one that fails mid-step leaves nothing behind."""

    name: str
    learner: Learner
    step: Step


def start(recipe: Recipe, feed: Feed) -> Path:
    """Return an untrained learner, and the best way to step it on this machine."""
    if recipe.fast_path != "auto":
        names = [] if recipe.fast_path == "plain" else [recipe.fast_path]
    elif feed.device.type == "cuda":
        steps = recipe.epochs * len(feed.train[1]) / feed.batch_size
        names = ["graph", "compile"] if steps >= _STEPS_WORTH_COMPILING else ["graph"]
    else:
        # Paths round differently, so a choice by the clock would end the CPU's bit-for-bit resume.
        names = []
    path = choose(recipe, feed, {name: MAKERS[name] for name in names}, timed=recipe.fast_path == "auto")
    print(f"Training on {feed.device.type} in {recipe.precision}, by the {path.name} path.", flush=True)
    if feed.device.type == "cuda":
        gc.collect()
        try:
            torch.cuda.empty_cache()  # the other paths' memory is room for another run
        except RuntimeError:  # some versions of torch refuse it after a failed capture
            torch.backends.cudnn.benchmark = False  # its trials for a new shape end with the same call
    return path


def choose(recipe: Recipe, feed: Feed, makers: Mapping[str, Maker], timed: bool) -> Path:
    """Return the fastest path that matches the plain one if `timed`, and otherwise the last that does."""
    learner = Learner(recipe, feed)
    paths = [plain := Path("plain", learner, learner.step)]
    if not makers:
        return plain
    untrained = deepcopy(learner.state_dict())
    batches = feed.epoch(torch.Generator().manual_seed(0))
    for picks in islice(cycle(batches), _STEPS_BEFORE_CHECKING):
        plain.step(picks)

    for name, make in makers.items():
        if (note := _fatal_note(name, recipe)).exists():
            print(
                f"Not using the {name} path, which broke the device before. To try it, delete {note}",
                flush=True,
            )
            continue
        try:
            learner = Learner(recipe, feed)
            path = Path(name, learner, make(learner, batches[0]))
            # The short last batch comes between full ones, as it does from one epoch to the next.
            for picks in (batches[1 % len(batches)], batches[-1], batches[2 % len(batches)], batches[0]):
                _check_step(path, plain, picks)
            paths.append(path)
        except Exception as error:
            _reject(name, error, plain.learner)

    best = _fastest(paths, batches) if timed and len(paths) > 1 else paths[-1]
    best.learner.load_state_dict(untrained)
    return best


def _check_step(path: Path, plain: Path, picks: Tensor) -> None:
    """Compare one step with the plain path's. Both start from the same state, so rounding cannot build up."""
    before = deepcopy(plain.learner.state_dict())
    path.learner.load_state_dict(before)
    wanted_loss, loss = float(plain.step(picks)), float(path.step(picks))
    if not math.isclose(loss, wanted_loss, rel_tol=_LOSS_TOLERANCE, abs_tol=1e-4):
        raise ArithmeticError(f"its loss is {loss:.5g}, and the plain path's is {wanted_loss:.5g}")
    wanted, got = plain.learner.tensors(), path.learner.tensors()
    for kind, old in before["tensors"].items():
        if kind == "exp_avg_sq":  # squaring doubles the rounding, and a real fault here shows in the weights
            continue
        change, gap = _distance(wanted[kind], old), _distance(wanted[kind], got[kind])
        if not gap <= _TOLERANCE[plain.learner.recipe.precision] * change:  # NaN fails too
            raise ArithmeticError(f"{kind} should move by {change:.3g} in a step, and ends {gap:.3g} away")


def _distance(these: Mapping[str, Tensor], those: Mapping[str, Tensor]) -> float:
    return float(torch.stack([(these[name] - those[name]).float().norm() for name in these]).norm())


def _fastest(paths: Sequence[Path], batches: Sequence[Tensor]) -> Path:
    """Return the fastest path. They are timed in turns, as the load from the GPU's other runs comes and goes."""
    rounds: dict[Path, list[float]] = {path: [] for path in paths}
    for _ in range(_TIMED_ROUNDS):
        for path in list(rounds):
            try:
                rounds[path].append(_seconds_per_step(path, batches))
            except Exception as error:
                if path.name == "plain":
                    raise
                _reject(path.name, error, path.learner)
                del rounds[path]
    seconds = {path: statistics.median(times) for path, times in rounds.items()}
    print("A step takes " + ", ".join(f"{1000 * s:.2f} ms ({path.name})" for path, s in seconds.items()))
    return min(seconds, key=seconds.__getitem__)


def _seconds_per_step(path: Path, batches: Sequence[Tensor]) -> float:
    machine.synchronize(path.learner.device)
    started = time.perf_counter()
    for picks in islice(cycle(batches), _TIMED_STEPS):
        path.step(picks)
    machine.synchronize(path.learner.device)
    return (time.perf_counter() - started) / _TIMED_STEPS


def _reject(name: str, error: Exception, learner: Learner) -> None:
    reason = f"{type(error).__name__}: {error}"
    if _lacked_memory(error):
        # Other runs probably hold it. sweeper starts this one again with more room, which beats a slow path.
        raise torch.cuda.OutOfMemoryError(
            f"The {name} path ran out of memory. If it cannot fit even alone, name another with fast_path. {reason}"
        ) from error
    print(f"Not using the {name} path. {reason}", flush=True)
    try:
        machine.synchronize(learner.device)
    except RuntimeError:
        if os.environ.get("SWEEPER_SHARING") == "mps":
            raise  # the fault may be another run's
        # After an illegal address, say, only a new process can use the GPU. The retry must not do the same.
        note = _fatal_note(name, learner.recipe)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(reason)
        raise


def _lacked_memory(error: BaseException | None) -> bool:
    """Say whether an error came of a full GPU. The compiler and a failed capture each raise their own over it."""
    return error is not None and (
        isinstance(error, torch.cuda.OutOfMemoryError)
        or bool(_NO_MEMORY.search(str(error)))
        or _lacked_memory(error.__cause__ or error.__context__)
    )


def _fatal_note(name: str, recipe: Recipe) -> pathlib.Path:
    kind = f"{name}-{recipe.model}-{recipe.width}-{recipe.precision}-torch-{torch.__version__}"
    return machine.cache_dir() / "broken" / kind
