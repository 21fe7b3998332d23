"""Implements `sweeper.steps`, which reports progress, saves checkpoints between steps and stops on request."""

import os
import sys
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

from sweeper.store import checkpoints
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.jsonl import swap_in
from sweeper.trial import state as states
from sweeper.trial.recorder import Recorder, current, distributed, rank

_PROGRESS_EVERY_S = 0.25


class Stopped(SystemExit):
    """Unwinds the training code after a save. `except Exception` does not catch it."""


@dataclass
class _Loops:
    """Holds what carries over when a run has several loops, one after another."""

    base: int = 0
    saved: bool = False  # one of them has had checkpoints


_loops = _Loops()


def steps(n: Any, state: dict[str, Any]) -> Iterator[int]:
    if isinstance(n, bool) or not hasattr(n, "__float__") or not n >= 0 or n != int(n):
        raise TypeError(f"steps() needs a whole number of steps, not {n!r}.")
    states.check(state)
    recorder = current()
    if recorder.context is None:
        return iter(range(int(n)))
    return _steps(int(n), state, recorder, recorder.context)


def _steps(n: int, state: dict[str, Any], recorder: Recorder, context: AttemptContext) -> Iterator[int]:
    if recorder.loop_step is not None:
        raise RuntimeError(
            "steps() cannot be nested. Use it for the outer loop, and range() for the inner one."
        )
    if state and _loops.saved:
        print("sweeper: only a run's first steps() loop with state has checkpoints.", file=sys.stderr)
    saver = _Saver(state, recorder, context) if state and not _loops.saved else None
    _loops.saved |= saver is not None
    base, end = _loops.base, _loops.base + n
    first = (saver.resume(before=end) if saver else None) or base
    recorder.write(loop=end, first=first, resumable=saver is not None)
    saved_at = shown_at = time.monotonic()
    try:
        for step in range(first, end):
            recorder.loop_step, _loops.base = step, step + 1
            yield step - base
            now = time.monotonic()
            stop, due = _from_rank_0(
                (os.path.exists(context.stop_file), now - saved_at >= context.checkpoint_every_s)
            )
            last = step + 1 == end
            if stop or due or last or step == first or now - shown_at >= _PROGRESS_EVERY_S:
                recorder.write(finished=step + 1)
                shown_at = now
            if saver and (stop or due or last):
                saver.save(step + 1, last)
                saved_at = time.monotonic()
            if stop and not last:
                if saver:
                    saver.wait()
                recorder.stopped = True
                recorder.write(stopped=True)
                _from_rank_0(None)  # or torchrun would end rank 0 while it is still writing
                raise Stopped(143)
    finally:
        recorder.loop_step = None
        recorder.next_step = max(recorder.next_step, _loops.base)
        if saver:
            saver.wait()


def _from_rank_0(value: Any) -> Any:
    """Return rank 0's value, so that all ranks save and stop at the same step."""
    if ranks := distributed():
        box = [value]
        ranks.broadcast_object_list(box, src=0, group=_gloo_group(ranks.group.WORLD))
        return box[0]
    return value


@cache
def _gloo_group(world: object) -> Any:
    """Return a gloo group of all ranks. NCCL would wait for the GPU, and use GPU 0 unless the run chose one."""
    return distributed().new_group(backend="gloo")


class _Saver:
    """Copies the state between steps, and writes it while the next steps run."""

    def __init__(self, state: dict[str, Any], recorder: Recorder, context: AttemptContext) -> None:
        self._state, self._recorder, self._context = state, recorder, context
        self._layouts = {name: states.layout(thing) for name, thing in state.items()}
        self._writing: Future[None] | None = None
        self._kept = checkpoints.committed(context.lineage)

    def resume(self, before: int) -> int | None:
        for checkpoint in list(self._kept):
            if checkpoint.step >= before:
                continue
            if not checkpoint.is_whole():
                print(f"sweeper: {checkpoint.path} is damaged; trying the one before it.", file=sys.stderr)
                self._kept.remove(checkpoint)
                checkpoint.path.unlink(missing_ok=True)
                continue
            try:
                self._restore(states.load(checkpoint.path))
            except Exception as error:
                error.add_note(
                    f"This happened while resuming from {checkpoint.path}. If the code no longer fits it, "
                    "delete the run's checkpoints or raise sweeper.identity.version."
                )
                raise
            self._recorder.latest = dict(checkpoint.latest)
            parent = {"attempt": checkpoint.attempt.path.name, "offset": checkpoint.offset}
            self._recorder.write(resume=parent, from_step=checkpoint.step, latest=checkpoint.latest)
            return checkpoint.step
        return None

    def _restore(self, snapshot: dict[str, Any]) -> None:
        for name, thing in self._state.items():
            states.restore(thing, snapshot["state"][name], self._layouts[name])
        states.restore_generators(snapshot["generators"][rank() % len(snapshot["generators"])])

    def save(self, step: int, last: bool) -> None:
        self.wait()
        taken_at, generators = self._recorder.now(), [states.capture_generators()]
        if ranks := distributed():
            mine, generators = generators[0], generators * ranks.get_world_size()
            ranks.all_gather_object(generators, mine, group=_gloo_group(ranks.group.WORLD))
        captured = {name: states.capture(thing, self._layouts[name]) for name, thing in self._state.items()}
        if rank() == 0:
            data = states.dumps({"state": captured, "generators": generators})
            checkpoint = checkpoints.Checkpoint(
                self._context.attempt, step, self._recorder.offset, 0, dict(self._recorder.latest)
            )
            writer = ThreadPoolExecutor(1)
            self._writing = writer.submit(self._write, checkpoint, data, taken_at, last)
            writer.shutdown(wait=False)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, checkpoint: checkpoints.Checkpoint, data: bytes, taken_at: float, last: bool) -> None:
        swap_in(checkpoint.path, data, durable=True)
        self._recorder.write(
            durable=True,
            t=taken_at,
            checkpoint=checkpoint.step,
            offset=checkpoint.offset,
            crc32=zlib.crc32(data),
            latest=checkpoint.latest,
            last=last,
        )
        if not last:
            self._kept.insert(0, checkpoint)
            while len(self._kept) > checkpoints.KEPT:
                self._kept.pop().path.unlink(missing_ok=True)
