"""Chooses how a stack takes its steps. A fast path is used only once it has matched the plain one here.

- `plain` is ordinary PyTorch, for one member after another.
- `batched` steps all of a stack's MLPs in batched matrix products. `auto` takes it on a CPU, with Adam in fp32.
- `graph` replays each member's whole step, from crop to update, as one CUDA graph.
- `compile` adds `torch.compile`, and needs a C compiler and `Python.h`. `auto` tries it on a GPU from 100,000 steps.
- `+streams` gives each member's graph a CUDA stream, so that their kernels overlap.

A candidate that differs or raises is dropped. On a GPU `auto` times those left and keeps the fastest. On a CPU it
times nothing: paths round differently, so choosing by the clock would make results depend on the machine's load.
"""

import gc
import os
import pathlib
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from train import batched, capture, check, machine
from train.feed import Feed, epoch_of
from train.learner import Learner, Step, in_turn, score
from train.recipe import Recipe

Maker = Callable[[Sequence[Learner], Sequence[Tensor]], Step]  # the members, and an example of their picks
MAKERS: dict[str, Maker] = {"graph": capture.graph, "compile": capture.compiled, "batched": batched.Batched}

# Compiling takes a minute or two, and saves about a millisecond a step at most.
_STEPS_WORTH_COMPILING = 100_000
_TIMED_ROUNDS, _TIMED_STEPS = 5, 20
# Triton, cuDNN, cuBLAS and the driver raise a plain RuntimeError when the GPU is full.
_NO_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED")


class Path(NamedTuple):
    """Names one way to take a step. Each has its own learners, so one that fails mid-step leaves nothing behind."""

    name: str
    learners: tuple[Learner, ...]
    step: Step

    def evaluate(self, part: str) -> tuple[list[float], list[float]]:
        """Return each member's error and loss on the whole "train" or "test" set."""
        if isinstance(self.step, batched.Batched):
            logits = self.step.logits(part)
        else:
            logits = torch.stack([learner.logits(part) for learner in self.learners])
        return score(logits, torch.stack([getattr(learner.feed, part)[1] for learner in self.learners]))


def start(recipes: Sequence[Recipe], feeds: Sequence[Feed]) -> Path:
    """Return an untrained learner for each member, and the best way to step them on this machine."""
    recipe, device = recipes[0], feeds[0].device
    makers = {name: MAKERS[name] for name in _candidates(recipe, feeds[0])}
    # Paths round differently, so a choice by the clock would end the CPU's bit-for-bit resume.
    timed = recipe.fast_path == "auto" and device.type == "cuda"
    # The first member chooses for all, which keeps a stack's start short and its peak memory low.
    path = choose(recipes[:1], feeds[:1], makers, timed)
    if len(recipes) > 1:
        name, make = path.name, MAKERS.get(path.name, _plain)
        del path
        if device.type == "cuda" and name != "plain":  # each member's graph is new, and so is checked too
            makers = {name: make, f"{name}+streams": partial(make, streams=True)}  # type: ignore[call-arg]
            path = choose(recipes, feeds, makers, timed=True)
        else:
            path = _made(name, make, recipes, feeds)
    for learner in path.learners:  # the trials must not count as training
        learner.load_state_dict(Learner(learner.recipe, learner.feed).state_dict())
    print(f"Training on {device.type} in {recipe.precision}, by the {path.name} path.", flush=True)
    if device.type == "cuda":
        gc.collect()
        try:
            torch.cuda.empty_cache()  # the other paths' memory is room for another run
        except RuntimeError:  # some versions of torch refuse it after a failed capture
            torch.backends.cudnn.benchmark = False  # its trials for a new shape end with the same call
    return path


def _candidates(recipe: Recipe, feed: Feed) -> list[str]:
    if recipe.fast_path != "auto":
        return [] if recipe.fast_path == "plain" else [recipe.fast_path]
    if feed.device.type == "cuda":
        steps = recipe.epochs * len(feed.train[1]) / feed.batch_size
        return ["graph", "compile"] if steps >= _STEPS_WORTH_COMPILING else ["graph"]
    return ["batched"] if feed.device.type == "cpu" and batched.suits(recipe) else []


def choose(
    recipes: Sequence[Recipe], feeds: Sequence[Feed], makers: Mapping[str, Maker], timed: bool
) -> Path:
    """Return the fastest path that matches the plain one if `timed`, and otherwise the last that does."""
    paths = [plain := _made("plain", _plain, recipes, feeds)]
    batches = _trial_batches(feeds)
    for name, make in makers.items():
        if (note := _fatal_note(name, recipes[0])).exists():
            print(
                f"Not using the {name} path, which broke the device before. To try it, delete {note}",
                flush=True,
            )
            continue
        try:
            path = _made(name, make, recipes, feeds)
            check.require_right_steps(path.learners, path.step, batches)
            paths.append(path)
        except Exception as error:
            _reject(name, error, plain.learners[0])

    return _fastest(paths, batches) if timed and len(paths) > 1 else paths[-1]


def _plain(learners: Sequence[Learner], example: Sequence[Tensor]) -> Step:
    return in_turn([learner.step for learner in learners])


def _made(name: str, make: Maker, recipes: Sequence[Recipe], feeds: Sequence[Feed]) -> Path:
    learners = tuple(Learner(recipe, feed) for recipe, feed in zip(recipes, feeds, strict=True))
    return Path(name, learners, make(learners, _trial_batches(feeds)[0]))


def _trial_batches(feeds: Sequence[Feed]) -> list[tuple[Tensor, ...]]:
    return epoch_of(feeds, [torch.Generator().manual_seed(index) for index in range(len(feeds))])


def _fastest(paths: Sequence[Path], batches: Sequence[Sequence[Tensor]]) -> Path:
    """Return the fastest path. They are timed in turns, as the load from the GPU's other runs comes and goes."""
    rounds: dict[Path, list[float]] = {path: [] for path in paths}
    for _ in range(_TIMED_ROUNDS):
        for path in list(rounds):
            try:
                rounds[path].append(_seconds_per_step(path, batches))
            except Exception as error:
                if path.name == "plain":
                    raise
                _reject(path.name, error, path.learners[0])
                del rounds[path]
    seconds = {path: statistics.median(times) for path, times in rounds.items()}
    print("A step takes " + ", ".join(f"{1000 * s:.2f} ms ({path.name})" for path, s in seconds.items()))
    return min(seconds, key=seconds.__getitem__)


def _seconds_per_step(path: Path, batches: Sequence[Sequence[Tensor]]) -> float:
    machine.synchronize(path.learners[0].device)
    started = time.perf_counter()
    for picks in islice(cycle(batches), _TIMED_STEPS):
        path.step(picks)
    machine.synchronize(path.learners[0].device)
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
    kind = f"{name}-{recipe.network}-torch-{torch.__version__}"
    return machine.cache_dir() / "broken" / kind
