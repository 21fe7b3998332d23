"""Writes an attempt's metrics log. store/schema.py describes the format."""

import math
import numbers
import os
import sys
import threading
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from sweeper.nested import flatten
from sweeper.store.attempt_context import AttemptContext
from sweeper.store.jsonl import Appender
from sweeper.store.placeholders import Redactor
from sweeper.store.series.numbering import Numbering, counters
from sweeper.trial import stack

_MOST_ELEMENTS = 10_000  # in one value; the latest of each is in every heartbeat


class Recorder:
    def __init__(self, context: AttemptContext | None) -> None:
        self.context = context
        self.latest: dict[str, Any] = {}
        self.loop_step: int | None = None  # set while inside `steps`
        self.next_step = 0
        self.stopped = False  # `steps` has broken off on request, whether or not the run let that end it
        self.dropped = False  # it has left its stack, and records nothing more
        self._numbering: Numbering | None = Numbering()  # None once `steps` or `step=` has given the steps
        self._log = Appender(context.attempt.metrics) if context else None
        self._redactor = Redactor(context.secrets if context else (), os.environ)
        if context and context.device == "cuda":
            threading.Thread(target=self._watch_gpu, daemon=True).start()

    def log(self, values: Mapping[str, object], step: int | None = None) -> None:
        row = self.plain(values)
        if step is None:
            step = self.own_step(row)
        if step is None:
            step = self.next_step if self.loop_step is None else self.loop_step
        if self._numbering:
            self._numbering.take(step, row, counters(row))
        self.next_step = max(self.next_step, step + 1)
        self.latest.update(row)
        self.write(step=step, values=row)

    def own_step(self, values: Mapping[str, Any]) -> int | None:
        """Return a row's step if the code logs a `step`, `iter` or `epoch`, and otherwise None.

        If the first of those shows that it has resumed by itself, the earlier attempt's curve is kept up to there.
        A run that counts nothing, and was told to resume, goes on after that curve's last row.
        """
        numbering, at = self._numbering, counters(values)
        if not numbering:
            return None
        context = self.context
        if context and not numbering.counted and (at or (context.told_to_resume and not self.next_step)):
            self.inherit(resume := numbering.resume([one.metrics for one in context.lineage[:-1]], at))
            if resume and not at:
                return int(resume["from_step"])
        return numbering.place(values, at) if at or numbering.counted else None

    def ignore_counters(self) -> None:
        self._numbering = None

    def inherit(self, resume: dict[str, Any] | None) -> None:
        if resume:
            self.latest = dict(resume["latest"])
            self.write(**resume)

    def plain(self, values: Mapping[str, object]) -> dict[str, Any]:
        row = {name: _plain(value, name) for name, value in named_values(values).items()}
        return dict(self._redactor.value(row))

    def write(self, durable: bool = False, **line: Any) -> None:
        if "loop" in line:
            self.ignore_counters()
        if self.context and self._log and rank() == 0 and not self.dropped:
            self._log.append({"t": self.now(), **line}, durable)

    def drop(self) -> None:
        self.write(stopped=True)
        self.dropped = True

    def now(self) -> float:
        return self.context.elapsed() if self.context else 0.0

    @property
    def offset(self) -> int:
        return self._log.size if self._log else 0

    def raised(self, error: BaseException) -> None:
        self.write(raised={"kind": type(error).__name__, "text": self._redactor.text(str(error))[:2000]})

    def report_gpu(self, unless: list[int] | None = None) -> list[int] | None:
        """Record the GPU memory that torch holds, because in a container the driver often cannot say."""
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if cuda is None or not hasattr(cuda, "max_memory_reserved") or not cuda.is_initialized():
            return None
        gpus = range(cuda.device_count())
        figures = [max(map(cuda.memory_reserved, gpus)), max(map(cuda.max_memory_reserved, gpus))]
        if figures != unless:
            self.write(gpu=figures)
        return figures

    def _watch_gpu(self) -> None:
        figures = None
        while True:
            time.sleep(1)
            try:
                figures = self.report_gpu(unless=figures)
            except (RuntimeError, OSError):
                return  # a broken context or a full disk: the training thread will meet it and say so


@cache
def recorders() -> list[Recorder]:
    """Return the recorder of each run that this process trains. Only a stack has several."""
    context = AttemptContext.received()
    return [Recorder(member) for member in context.members] if context else [Recorder(None)]


def current() -> Recorder:
    return recorders()[0]


def log(values: Mapping[str, object]) -> None:
    context = current().context
    if not context or not context.stack:
        return current().log(values)
    for recorder, own in zip(recorders(), stack.split(values, len(context.stack), ""), strict=True):
        recorder.log(own)
    if current().loop_step is None:  # `steps` has them save first
        for recorder in to_drop():
            recorder.drop()
    return None


def to_drop() -> list[Recorder]:
    """Return the members of a stack that have been asked to leave it, and have not yet."""
    context = current().context
    if not context or not context.stack or not os.path.exists(context.dropped_file):
        return []
    asked = Path(context.dropped_file).read_text().splitlines()
    return [
        one for one in recorders() if one.context and one.context.attempt_dir in asked and not one.dropped
    ]


def run_dir(member: int | None) -> Path:
    context = current().context
    if context and context.stack:
        if member is None:
            raise TypeError("With sweeper.stack, each member has its own folder. Write sweeper.run_dir(i).")
        folder = Path(context.stack[member]["run_dir"])
    elif context:
        folder = Path([context.run_dir][member or 0])
    else:
        folder = _folder_outside_a_sweep() / ("" if member is None else str(member))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def _folder_outside_a_sweep() -> Path:
    """Return a new folder for each launch, or a script would resume from another launch's files."""
    new = Path("outputs", time.strftime("%Y-%m-%d_%H-%M-%S") + f"_{os.getpid()}")
    return Path(os.environ.get("SWEEPER_RUN_DIR") or new).absolute()


def distributed() -> Any:
    """Return `torch.distributed` if this process is one of several that train together."""
    module = sys.modules.get("torch.distributed")
    return module if module and hasattr(module, "is_initialized") and module.is_initialized() else None


def rank() -> int:
    if group := distributed():
        return int(group.get_rank())
    value = os.environ.get("RANK", "")
    return int(value) if value.isdigit() else 0


def named_values(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return nested dicts as one with dotted names. An empty dict holds no value, and is left out."""
    return {name: value for name, value in flatten(values).items() if not isinstance(value, Mapping)}


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    shape = getattr(value, "shape", ())
    return math.prod(shape) if isinstance(shape, tuple) else 1


def _plain(value: Any, name: str) -> Any:
    if value is None or type(value) in (float, int, bool, str):
        return value
    if (size := _size(value)) > _MOST_ELEMENTS:
        raise TypeError(
            f"Cannot log {name}, which has {size:,} elements; the limit is {_MOST_ELEMENTS:,}. "
            "Save it under sweeper.run_dir()."
        )
    if hasattr(value, "tolist") and type(listed := value.tolist()) is not type(value):
        while isinstance(listed, list) and len(listed) == 1:
            listed = listed[0]
        return _plain(listed, name)
    if isinstance(value, list | tuple):
        return [_plain(item, name) for item in value]
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if hasattr(value, "__float__") and not isinstance(value, complex):
        return float(value)
    raise TypeError(
        f"Cannot log {name}, a {type(value).__name__}. Log numbers, text, tensors or arrays, "
        "and save other things under sweeper.run_dir()."
    )
