"""Implements `sweeper.steps`, which reports progress, saves checkpoints between steps and stops on request."""

import os
import sys
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sweeper.store import checkpoints
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.jsonl import swap_in
from sweeper.trial import generators, lr_schedules, ranks, stack, stages, untrusted
from sweeper.trial.recorder import Recorder, current, distributed, rank, recorders, to_drop
from sweeper.trial.state import TrainingState, hollow

_PROGRESS_EVERY_S = 0.25


class Stopped(SystemExit):
    """Unwinds the training code after a save. `except Exception` does not catch it."""


@dataclass
class _Loops:
    """Holds what carries over when a run has several loops, one after another."""

    base: int = 0
    saved: bool = False  # one of them has had checkpoints
    begun: int = 0
    savers: "list[_Saver]" = field(default_factory=list)  # of the loop that is under way: one for each run


_loops = _Loops()


def steps(n: Any, state: dict[str, Any]) -> Iterator[int]:
    if isinstance(n, bool) or not hasattr(n, "__float__") or not n >= 0 or n != int(n):
        raise TypeError(f"steps() needs a whole number of steps, not {n!r}.")
    context = current().context
    _states(state, context)  # refuses what it cannot restore, outside a sweep too
    if context is None:
        return iter(range(int(n)))
    return _steps(int(n), state, context, stages.place(context) if state and n else None)


def _states(state: dict[str, Any], context: AttemptContext | None) -> list[TrainingState]:
    return stack.states(state, len(context.stack)) if context and context.stack else [TrainingState(state)]


def _steps(n: int, state: dict[str, Any], context: AttemptContext, place: int | None) -> Iterator[int]:
    # A loop that was left by `break` is still open if a wrapper such as tqdm holds on to it.
    _leave_loop()
    number = _loops.begun = _loops.begun + 1
    if state and _loops.saved:
        print("sweeper: only a run's first steps() loop with state has checkpoints.", file=sys.stderr)
    savers = _loops.savers
    if state and n and not _loops.saved:
        _loops.saved = True
        savers += (
            _Saver(*pair, _loops.base, n) for pair in zip(_states(state, context), recorders(), strict=True)
        )
    first, base = _resume(savers, place)
    end = base + n
    _write(loop=end, first=first, resumable=bool(savers), place=place)
    saved_at = shown_at = time.monotonic()
    try:
        for step in range(first, end):
            _loops.base = step + 1
            for recorder in recorders():
                recorder.loop_step = step
            yield step - base
            if number != _loops.begun:
                raise RuntimeError(
                    "steps() cannot be nested. Use it for the outer loop, and range() for the inner one."
                )
            for saver in savers if step == first else ():
                saver.state.forget_unused()
            now = time.monotonic()
            stop, due = _from_rank_0(
                (os.path.exists(context.stop_file), now - saved_at >= context.checkpoint_every_s)
            )
            last = step + 1 == end
            leaving = [] if last else to_drop()
            if stop or due or last or leaving or step == first or now - shown_at >= _PROGRESS_EVERY_S:
                _write(finished=step + 1)
                shown_at = now
            if stop or due or last:
                _save(savers, step + 1, last)
                saved_at = time.monotonic()
            elif leaving:
                _save([saver for saver in savers if saver.recorder in leaving], step + 1, last)
            if leaving or (stop and not last):
                for saver in savers:
                    saver.wait()
            for recorder in leaving:
                recorder.drop()
            if stop and not last:
                current().stopped = True
                _write(stopped=True)
                _from_rank_0(None)  # or torchrun would end rank 0 while it is still writing
                raise Stopped(143)
    finally:
        if number == _loops.begun:
            _leave_loop()


def _resume(savers: "list[_Saver]", place: int | None) -> tuple[int, int]:
    """Restore the state, and return the run's first step to do, and the one at which this loop began."""
    found = {(saver.resume(place) or _loops.base, saver.base) for saver in savers}
    if len(found) > 1:
        raise RuntimeError(f"The members' checkpoints are of different steps: {sorted(dict(found))}.")
    return found.pop() if found else (_loops.base, _loops.base)


def _write(**line: Any) -> None:
    for recorder in recorders():
        recorder.write(**line)


def _save(savers: "list[_Saver]", step: int, last: bool) -> None:
    for saver in savers:
        if not saver.recorder.dropped:
            saver.save(step, last)


def _leave_loop() -> None:
    for recorder in recorders():
        recorder.loop_step = None
        recorder.next_step = max(recorder.next_step, _loops.base)
    savers, _loops.savers = _loops.savers, []
    for saver in savers:
        saver.wait()


def _from_rank_0(value: Any) -> Any:
    """Return rank 0's value, so that all ranks save and stop at the same step."""
    if group := distributed():
        box = [value]
        group.broadcast_object_list(box, src=0, group=_gloo_group(group.group.WORLD))
        return box[0]
    return value


@cache
def _gloo_group(world: object) -> Any:
    """Return a gloo group of all ranks. NCCL would wait for the GPU, and use GPU 0 unless the run chose one."""
    return distributed().new_group(backend="gloo")


class _Saver:
    """Copies the state between steps, and writes it while the next steps run."""

    def __init__(self, state: TrainingState, recorder: Recorder, base: int, n: int) -> None:
        assert recorder.context
        self.state, self.recorder, self._context = state, recorder, recorder.context
        self.base, self._n = base, n  # the run's step at which the loop begins, and the loop's length
        self._writing: Future[None] | None = None
        self._kept = checkpoints.committed(self._context.lineage)

    def resume(self, place: int | None) -> int | None:
        """Restore the newest checkpoint that leaves a step to do, and return that step."""
        may_skip = self._context.earlier and _from_rank_0(stages.has_files(self._context))
        for checkpoint in list(self._kept):
            # The loops before this one may have been longer or shorter then. It is that attempt's curve that goes on.
            base = self.base if checkpoint.base is None else checkpoint.base
            if checkpoint.step >= base + self._n:
                continue
            if may_skip and stages.may_be_another_loops(checkpoint, place, self._context):
                print(
                    f"sweeper: {checkpoint.path} may be an earlier loop's, and is not used.", file=sys.stderr
                )
                continue
            if not checkpoint.is_whole():
                print(f"sweeper: {checkpoint.path} is damaged; trying the one before it.", file=sys.stderr)
                self._kept.remove(checkpoint)
                checkpoint.path.unlink(missing_ok=True)
                continue
            try:
                self._restore(checkpoint, base)
            except Exception as error:
                # The state may be half restored, so it takes a new attempt to fall back on another checkpoint.
                self.recorder.write(unusable=os.path.relpath(checkpoint.path, checkpoint.attempt.path.parent))
                print(f"sweeper: cannot resume from {checkpoint.path}: {error!r}", file=sys.stderr)
                raise
            self.base, self.recorder.latest = base, dict(checkpoint.latest)
            parent = {"attempt": checkpoint.attempt.path.name, "offset": checkpoint.offset}
            self.recorder.write(resume=parent, from_step=checkpoint.step, latest=checkpoint.latest)
            return checkpoint.step
        return None

    def _restore(self, checkpoint: checkpoints.Checkpoint, base: int) -> None:
        snapshot = self.state.load(
            checkpoint.path, rank(), trusted=not untrusted.is_from_elsewhere(checkpoint.path)
        )
        old = checkpoint.end - base if checkpoint.end else self._n
        if 0 < old != self._n and (
            name := lr_schedules.built_for_old_length(self.state, snapshot, old, self._n)
        ):
            self.recorder.write(old_schedule=f"`{name}` was built for {old:,} steps, not {self._n:,}")
        self.state.restore(snapshot)
        generators.restore(snapshot["generators"][rank() % len(snapshot["generators"])])
        self.recorder.next_step = snapshot.get("next_step", checkpoint.step)

    def save(self, step: int, last: bool) -> None:
        self.wait()
        recorder = self.recorder
        taken_at, drawn = recorder.now(), [generators.capture()]
        if group := distributed():
            mine, drawn = drawn[0], drawn * group.get_world_size()
            group.all_gather_object(drawn, mine, group=_gloo_group(group.group.WORLD))
        data = self._dumps(generators=drawn, next_step=_from_rank_0(recorder.next_step))
        if rank() == 0:
            checkpoint = checkpoints.Checkpoint(
                self._context.attempt, step, recorder.offset, 0, dict(recorder.latest)
            )
            writer = ThreadPoolExecutor(1)
            self._writing = writer.submit(self._write, checkpoint, data, taken_at, last)
            writer.shutdown(wait=False)

    def _dumps(self, **more: Any) -> bytes:
        """Return a checkpoint's content. Every rank must call it, and rank 0's result has the state of them all."""
        states = self.state.get_states()
        if not (group := distributed()):
            return self.state.dumps(states, **more) if rank() == 0 else b""
        empty = hollow(states)
        data = self.state.dumps(states, from_rank_0=sorted(empty - _from_rank_0(empty)), **more)
        parts: list[Any] | None = [None] * group.get_world_size() if rank() == 0 else None
        mine = ranks.part(data, _from_rank_0(ranks.listing(data)))
        group.gather_object(mine, parts, dst=0, group=_gloo_group(group.group.WORLD))
        return ranks.joined(data, parts[1:]) if parts else b""

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, checkpoint: checkpoints.Checkpoint, data: bytes, taken_at: float, last: bool) -> None:
        try:
            swap_in(checkpoint.path, data, durable=True)
        except OSError as error:
            error.filename = str(checkpoint.path)  # it tells the engine which disk is full
            raise
        self.recorder.write(
            durable=True,
            t=taken_at,
            checkpoint=checkpoint.step,
            offset=checkpoint.offset,
            crc32=zlib.crc32(data),
            latest=checkpoint.latest,
            last=last,
            base=self.base,
        )
        if not last:
            self._kept.insert(0, checkpoint)
            while len(self._kept) > checkpoints.KEPT:
                self._kept.pop().path.unlink(missing_ok=True)
