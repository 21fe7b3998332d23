"""Decides which step of the sweep folder's curve a script's `wandb.log` call belongs to."""

import copy
from collections.abc import Mapping
from typing import Any

from sweeper.store import jsonl
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.series.numbering import resume_line
from sweeper.trial.recorder import Recorder

# Lightning and Transformers give no `step=`. They log their step as a value and chart against that.
_STEP_KEYS = ("trainer/global_step", "train/global_step")


class Steps:
    def __init__(self, recorder: Recorder, context: AttemptContext) -> None:
        self._recorder, self._context = recorder, context
        self._earlier = [attempt.metrics for attempt in context.lineage[:-1]]
        self._base = 0  # where the script's step 0 lies
        self._open: int | None = None  # a row that later calls still add to
        self._may_resume, self._logs_step = True, False
        self._resumed_at = 0  # for the first call, unless it gives a step

    @property
    def current(self) -> int:
        """Return the step that a call without one would get."""
        if self._recorder.loop_step is not None:
            return self._recorder.loop_step
        return max(self._resumed_at, self._open or 0, self._recorder.next_step - (self._open is not None))

    @property
    def own(self) -> int:
        return self.current - self._base

    @property
    def newest(self) -> int:
        if self._recorder.loop_step is not None:
            return self._recorder.loop_step
        return max(0, self._recorder.next_step - 1)

    def following(self) -> "Steps":
        """Return the steps of a script's next run, such as another fold, which follow those logged so far."""
        steps = copy.copy(self)
        steps._base, steps._open = max(self._resumed_at, self._recorder.next_step), None
        return steps

    def of(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> int:
        in_loop = self._recorder.loop_step is not None
        logged = next((data[key] for key in _STEP_KEYS if isinstance(data.get(key), int)), None)
        if step is not None or logged is not None:
            self._recorder.ignore_counters()
        if step is not None:
            at = self._base + max(0, int(step))
        elif (logged is not None or self._logs_step) and not in_loop:
            # A test stage counts from 0 again, and a picture between two steps must not take the next one.
            at, self._logs_step = max(self._base + (logged or 0), self.newest), True
        elif (counted := self._recorder.own_step(data)) is not None:
            at, self._may_resume = counted, False
        else:
            at = self.current
        if self._may_resume and not in_loop and not self._has_rows():
            self._recorder.inherit(resume_line(self._earlier, lambda row: row["step"] >= at))
        self._may_resume, self._resumed_at = False, 0
        self._open = None if commit or (commit is None and step is None) else at
        return at

    def resume(self) -> bool:
        """Count on from the last attempt's last step, as W&B does for `resume=`. Return False without one."""
        whole = resume_line(self._earlier, lambda row: False)
        self._resumed_at = whole["from_step"] if whole else 0
        return whole is not None

    def _has_rows(self) -> bool:
        return any(
            line.get("values") or "resume" in line for line in jsonl.read(self._context.attempt.metrics)
        )
