"""Runs a bench's rounds one after another, in place of the controller's usual scheduler."""

import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from sweeper.bench import rounds, sample, timing
from sweeper.bench.rounds import Round, Step
from sweeper.bench.timing import Pace, Trace
from sweeper.model import Gpu, Machine, Measurement, Reason, Run, Sweep, Usage
from sweeper.schedule.policy import Decision, RunStart, Scheduler, threads
from sweeper.store.folder import AttemptDir, Folder
from sweeper.store.jsonl import Follower
from sweeper.store.series.adding import SOURCES

UNSIZED_S = 600.0  # a run that does not say how long it is gets this long to finish
_SIZED_S = 1800.0
_BRIEF_S = 60.0  # for a run that reports no steps, when only its memory is wanted


@dataclass
class _Replica:
    traces: list[Trace]  # one for each of the attempt's logs, in the order in which they count
    logs: list[Follower] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    age_s: float = 0.0
    warm: tuple[float, float] | None = None  # its age and processor seconds at the end of the warm-up
    reason: Reason | None = None

    @property
    def trace(self) -> Trace:
        return next((trace for trace in self.traces if trace.marks), self.traces[0])

    @property
    def cores(self) -> float:
        warm = self.warm if self.warm and self.age_s - self.warm[0] > timing.WARM_UP_S else (0.0, 0.0)
        return (self.usage.cpu_seconds - warm[1]) / max(self.age_s - warm[0], 1e-3)


@dataclass
class _OpenRound:
    step: Step
    began: float
    gpus: list[Gpu]
    copies: dict[str, _Replica]
    uses: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})  # by: all are warm
    host_memory: bool = False

    @property
    def warm_at(self) -> float | None:
        times = [copy.trace.warm_at for copy in self.copies.values()]
        return None if None in times else max(t or 0.0 for t in times)

    @property
    def lacks_mps(self) -> bool:
        """Say whether it was to run under MPS, and a copy has started without."""
        started = [copy.usage for copy in self.copies.values() if copy.usage.cpu_seconds]
        return any(usage.sharing_mode != self.step.sharing_mode for usage in started)

    def paces(self) -> list[Pace | None]:
        return [copy.trace.pace(self.warm_at) for copy in self.copies.values()]


class RoundScheduler(Scheduler):
    """Starts, times and stops each round. `write` adds an event to the journal."""

    def __init__(self, sweep: Sweep, folder: Folder, write: Callable[..., None]) -> None:
        super().__init__(sweep.settings.resources.per_gpu)
        self._script, self._settings = sample.Script.of(sweep), sweep.settings
        self._folder, self._write = folder, write
        self._used: set[str] = set()
        self._rounds: list[Round] = []
        self._round: _OpenRound | None = None
        self._over = False
        self._gpus: list[Gpu] = []  # as they were before any run, the emptiest first

    @property
    def waiting(self) -> int:
        return 0 if self._over else 1

    def add(self, run: Run, progress: float = 0.0) -> None:
        """Ignore the run. The script says what starts, and a run that was cut short does not resume."""

    def decide(self, now: float, machines: Sequence[Machine], deadline: float | None = None) -> Decision:
        machine = machines[0]
        if current := self._round:
            ours = {gpu.id for gpu in current.gpus}
            uses = [gpu.use for gpu in machine.gpus if gpu.id in ours and gpu.use is not None]
            running = [run_id for run_id, copy in current.copies.items() if copy.reason is None]
            if len(running) == len(current.copies):
                current.uses[current.warm_at is not None] += uses
            return Decision([], running if self._is_due(current, now - current.began) else [])
        step = self._script.next_step(self._rounds, machine)
        self._over = step is None
        return Decision(self._begin(now, step, machine) if step else [], [])

    def _begin(self, now: float, step: Step, machine: Machine) -> list[RunStart]:
        runs = self._script.runs_for(step, self._used)
        self._used |= {run.id for run in runs}
        gpu_count = 1 if runs[0].gpus is None else runs[0].gpus
        self._gpus = self._gpus or sorted(machine.gpus, key=lambda gpu: gpu.used_bytes)
        gpus = self._gpus[:gpu_count]
        metric = self._settings.metric.name if self._settings.metric else None
        copies = {run.id: _Replica([Trace(metric) for _ in SOURCES]) for run in runs}
        self._round = _OpenRound(step, now, gpus, copies)
        count = threads(runs[0], self._script.sweep_size, self.per_gpu, machine)
        ids, mps = tuple(gpu.id for gpu in gpus), step.sharing_mode == "mps"
        if step.stacked:
            return [RunStart(runs[0].id, machine.id, ids, count, others=tuple(run.id for run in runs[1:]))]
        return [RunStart(run.id, machine.id, ids, count, mps) for run in runs]

    def _is_due(self, current: _OpenRound, age_s: float) -> bool:
        copies = current.copies.values()
        if current.lacks_mps or any(copy.reason not in (None, Reason.DONE) for copy in copies):
            return True
        traces, paces = [copy.trace for copy in copies], current.paces()
        evaluates = self._settings.metric is not None and all(one.evaluated for one in self._rounds)
        sized = all(trace.progress.total_steps is not None for trace in traces)
        unsized_s = UNSIZED_S if traces[0].marks else _BRIEF_S
        if self._script.key:
            seen = paces[0] and (traces[0].evaluated or not evaluates or paces[0].seconds > timing.PATIENCE_S)
            return bool(seen) or age_s > unsized_s
        # Only its end tells how long it is. That is of no use once another has been cut short without one.
        may_finish = not sized and all(one.seconds for one in self._rounds if one.alone)
        if may_finish and (current.step.copies == 1 or not traces[0].marks):
            return age_s > UNSIZED_S
        if not all(timing.is_enough(pace, evaluates) for pace in paces):
            return age_s > (_SIZED_S if sized else unsized_s)
        step_s = paces[0].sec_per_step if paces[0] else 0.0
        left_s = ((traces[0].progress.total_steps or math.inf) - traces[0].steps) * step_s
        if left_s < timing.WINDOW_S:  # its end, with any last evaluation, is worth the wait
            return age_s > traces[0].marks[-1].t + UNSIZED_S
        # A run saves between steps, so a slow one is asked shortly before the next is over.
        return age_s >= traces[0].marks[-1].t + step_s - self._settings.stop_grace / 2

    def observe(self, now: float, run_id: str, usage: Usage) -> None:
        assert self._round
        copy = self._round.copies[run_id]
        copy.age_s = now - self._round.began
        copy.usage = usage if usage.cpu_seconds >= copy.usage.cpu_seconds else copy.usage
        if not copy.logs and (started := next(self._folder.run(run_id).glob("[0-9]*-*"), None)):
            copy.logs = [Follower(path) for path in AttemptDir(started).row_logs]
        for trace, log in zip(copy.traces, copy.logs, strict=False):
            trace.update(log.read())
        if copy.warm is None and self._round.warm_at is not None:
            copy.warm = copy.age_s, copy.usage.cpu_seconds

    def wait_for_others(self, run_id: str, gpu: Gpu) -> bool:
        return False  # a round reports what did not fit

    def crowded(self, run_id: str, host: bool) -> bool:
        assert self._round
        self._round.host_memory = host
        return self._round.step.copies > 1

    def ended(self, now: float, run_id: str, reason: Reason, usage: Usage) -> Measurement | None:
        self.observe(now, run_id, usage)
        current = self._round
        assert current
        current.copies[run_id].reason = reason
        if all(copy.reason for copy in current.copies.values()):
            self._round = None
            self._rounds.append(ended := self._sum_up(current))
            self._write("round", **vars(ended))
            self._delete_files(current.copies)
            if not self._script.key:
                for measurement in rounds.measurements(self._script.runs, self._rounds, self.per_gpu):
                    self._write("measured", **vars(measurement))
        return None

    def _sum_up(self, current: _OpenRound) -> Round:
        copies, step = list(current.copies.values()), current.step
        reason = next((c.reason for c in copies if c.reason not in (Reason.DONE, Reason.PAUSED)), None)
        failure = rounds.NO_MPS if current.lacks_mps else reason
        speeds: list[float | None] = []
        lengths: list[float | None] = []
        for copy, pace in zip(copies, current.paces(), strict=True):
            if copy.reason is Reason.DONE:
                if pace is None and (marks := copy.trace.marks):  # it was over before it was warm
                    pace = copy.trace.pace(marks[0].t + 1e-6) or copy.trace.pace(0)
                lengths.append(copy.age_s)
            else:
                lengths.append(
                    copy.trace.whole_seconds(pace, self._settings.checkpoint_every) if pace else None
                )
            speeds.append(pace.sec_per_step if pace else None)
        uses, gpu = current.uses[True] or current.uses[False], next(iter(current.gpus), None)
        saved = self._folder.run(next(iter(current.copies))).glob("*/checkpoints/*.ckpt")
        return Round(
            step.run.id,
            step.copies,
            step.one_gpu,
            failure,
            current.host_memory,
            steps=min(copy.trace.steps for copy in copies),
            sec_per_step=None if failure else _mean(speeds),
            seconds=None if failure else _mean(lengths),
            evaluated=all(copy.reason is not Reason.PAUSED or copy.trace.evaluated for copy in copies),
            card=gpu.card if gpu else None,
            card_bytes=gpu.memory_bytes - gpu.used_bytes if gpu else 0,
            peak_gpu_bytes=max(copy.usage.peak_gpu_bytes for copy in copies),
            peak_host_bytes=max(copy.usage.peak_host_bytes for copy in copies),
            gpu_use=fmean(uses) if uses else None,
            cores=fmean(copy.cores for copy in copies),
            checkpoint_bytes=max((path.stat().st_size for path in saved), default=0),
            sharing_mode=step.sharing_mode,
            stacked=step.stacked,
        )

    def _delete_files(self, run_ids: Iterable[str]) -> None:
        """Delete the runs' checkpoints and files. They could fill the disk, and pulling them takes paid time."""
        for run_id in run_ids:
            for path in (*self._folder.run(run_id).glob("*/checkpoints"), self._folder.run_dir(run_id)):
                shutil.rmtree(path, ignore_errors=True)


def _mean(figures: list[float | None]) -> float | None:
    return None if None in figures else fmean(figure or 0.0 for figure in figures)
