"""Decides which step of the sweep folder's curve a script's `wandb.log` call belongs to."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sweeper.store import jsonl
from sweeper.store.attempt_context import AttemptContext
from sweeper.trial.recorder import Recorder

# Lightning and Transformers give no `step=`. They log their step as a value and chart against that.
_STEP_KEYS = ("trainer/global_step", "train/global_step")


class Steps:
    def __init__(self, recorder: Recorder, context: AttemptContext) -> None:
        self._recorder, self._context = recorder, context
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

    def begin_again(self) -> None:
        """Make the steps of a script's next run, such as another fold, follow those of its last."""
        self._base, self._open = self._recorder.next_step, None

    def of(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> int:
        in_loop = self._recorder.loop_step is not None
        logged = next((data[key] for key in _STEP_KEYS if isinstance(data.get(key), int)), None)
        if step is not None:
            at = self._base + max(0, int(step))
        elif (logged is not None or self._logs_step) and not in_loop:
            # A test stage counts from 0 again, and a picture between two steps must not take the next one.
            at, self._logs_step = max(self._base + (logged or 0), self.newest), True
        else:
            at = self.current
        if self._may_resume and not in_loop and not self._has_rows():
            self._inherit(before=at)
        self._may_resume, self._resumed_at = False, 0
        self._open = None if commit or (commit is None and step is None) else at
        return at

    def resume(self) -> bool:
        """Count on from the last attempt's last step, as W&B does for `resume=`. Return False without one."""
        for parent in reversed(self._context.lineage[:-1]):
            if (last := _rows_before(parent.metrics, None)[1]) is not None:
                self._resumed_at = last + 1
                return True
        return False

    def _has_rows(self) -> bool:
        return any(
            line.get("values") or "resume" in line for line in jsonl.read(self._context.attempt.metrics)
        )

    def _inherit(self, before: int) -> None:
        """Keep the earlier attempt's curve up to `before`, for a script that loaded a checkpoint of its own."""
        for parent in reversed(self._context.lineage[:-1]):
            offset, last, latest = _rows_before(parent.metrics, before)
            if last is not None:
                self._recorder.latest = latest
                origin = {"attempt": parent.path.name, "offset": offset}
                self._recorder.write(resume=origin, from_step=last + 1, latest=latest)
                return


def _rows_before(log: Path, step: int | None) -> tuple[int, int | None, dict[str, Any]]:
    """Return how many bytes of a metrics log come before `step`, their last step, and their latest values."""
    offset, last = 0, None
    latest: dict[str, Any] = {}
    with suppress(FileNotFoundError, ValueError), open(log, "rb") as file:  # ValueError: a torn last line
        for text in file:
            line = json.loads(text)
            if "values" in line:
                if step is not None and line["step"] >= step:
                    break
                last = line["step"]
            latest |= line.get("values") or line.get("latest") or {}
            offset += len(text)
    return offset, last, latest
