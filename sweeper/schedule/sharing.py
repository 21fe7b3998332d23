"""Finds how many runs one GPU should hold, by adding runs for as long as the total throughput rises."""

import math
from dataclasses import dataclass

from sweeper.schedule.capacity import MOST, WAITING_CORES
from sweeper.schedule.running import TrackedAttempt

MOST_UNMEASURED = 4  # the most runs on a GPU when neither their speeds nor its use can be read
SATURATED = 0.95
_IDLE = 0.03
_STALE_S = 1.0  # how old a reading may be
_USE_WINDOW_S = 1.0
_PATIENCE_S = 5.0  # how long to wait for speeds, before going by the GPU's use alone
_BRIEF_S = 30.0  # runs shorter than this come and go too fast to be judged one by one
_USUAL_START_UP_S = 10.0
_SUSTAINED_S = 15.0  # a run that is loading or compiling uses the GPU for less than this at a time
_START_UP_DOUBT = 1.25
_GAIN_WHEN_SATURATED = 0.3
_GAIN = 0.1  # how much of the newcomers' work must be new, rather than taken from the others
_LEAST_LOAD = 0.005
_SLOWED = 0.8
_NOISE_FLOOR = 0.95  # a pace above this is full speed


@dataclass(frozen=True)
class _Trial:
    paces: dict[TrackedAttempt, float]  # before the newcomers came
    use: float | None

    @property
    def saturated(self) -> bool:
        return (self.use or 0.0) >= SATURATED


@dataclass
class Probes:
    """Counts the tries left at adding a run to a GPU that reads as full. A try that pays earns more."""

    left: int = 2


def _note_full_speeds(trial: _Trial) -> None:
    """Correct the runs that kept their speed while the newcomers slowed another: they get all that they ask for."""
    kept = {attempt: (attempt.pace or 1.0) / before for attempt, before in trial.paces.items()}
    for attempt, share in kept.items():
        if share > _NOISE_FLOOR and min(kept.values()) < _SLOWED and attempt.load:
            attempt.load *= attempt.pace or 1.0
            attempt.alone_rate = attempt.rate


class Sharing:
    """Sets one GPU's limit. A low reading of its use doubles it at once, and the runs' speeds then confirm it."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self.attempts: list[TrackedAttempt] = []
        self.limit = 1
        self.making_way = False  # a run was paused for another's sake, and none has ended since
        self.use: float | None = None  # the mean since its runs last changed
        self._reading: float | None = None
        self._read_at = self._calm_at = -math.inf
        self._busy_s = self._watched_s = 0.0
        self._start_up_s = _USUAL_START_UP_S  # of the last run that began to train with the GPU to itself
        self._used_since = math.inf  # no reading since then has been idle
        self._brief_until, self._brief_s = -math.inf, 0.0
        self._trial: _Trial | None = None
        self._weighed = False
        self._busy_since = math.inf  # the GPU has read as full ever since, with the same runs on it
        # A failed trial caps the limit, until enough runs have been replaced or the GPU's use has dropped.
        self._ceiling, self._ceiling_use, self._ceiling_endings, self._failures = MOST, 0.0, 0, 0

    @property
    def steady(self) -> bool:
        return all(attempt.stepped for attempt in self.attempts)

    @property
    def timed(self) -> bool:
        return bool(self.attempts) and all(attempt.rate for attempt in self.attempts)

    @property
    def load(self) -> float:
        return sum(attempt.expected_load or 1.0 for attempt in self.attempts)

    @property
    def full(self) -> bool:
        """Return whether the driver reports the GPU as fully busy, or reports nothing."""
        use = self._reading if self.use is None else self.use
        return use is None or use >= SATURATED

    @property
    def has_room(self) -> bool:
        """Return whether it is under its limit. A run that will end during a long start-up does not count."""
        ending = 0
        if self._start_up_s > _USUAL_START_UP_S:
            lefts = [
                left.alone_s / (a.pace or 1.0) for a in self.attempts if a.stepped and (left := a.left())
            ]
            ending = sum(seconds < self._start_up_s for seconds in lefts)
        return len(self.attempts) - ending < self.limit

    def warming(self, now: float) -> bool:
        """Return whether the limit may be about to rise."""
        return self.limit < self._ceiling and now - self._calm_at < _PATIENCE_S + 2 * _STALE_S

    def join(self, now: float, attempt: TrackedAttempt) -> None:
        self.attempts.append(attempt)
        for each in self.attempts:
            each.most_sharing = max(each.most_sharing, len(self.attempts))
        self._changed(now)

    def leave(self, now: float, attempt: TrackedAttempt) -> None:
        self.attempts.remove(attempt)
        self._trial = None
        lasted = now - attempt.started
        if not attempt.pausing:
            self.making_way = False
            self._ceiling_endings -= 1
            if self._ceiling_endings <= 0:
                self._ceiling = MOST
            if lasted < _BRIEF_S:
                self._brief_until, self._brief_s = now + 2 * lasted + _STALE_S, lasted
            elif (self._reading or 0.0) >= SATURATED and self.load >= SATURATED:
                # The rest may fill the GPU by themselves. If they don't, the limit is back in seconds.
                self.limit = max(min(self.limit, len(self.attempts)), 1)
        self._changed(now)

    def cap(self, limit: int) -> None:
        self.limit = self._ceiling = max(limit, 1)
        self._ceiling_use = self.use or 0.0
        self._failures += 1
        self._ceiling_endings = self.limit * min(2**self._failures, 4 if self.use is None else 64)

    def _changed(self, now: float) -> None:
        self._weighed, self._busy_since, self._used_since = False, math.inf, math.inf
        for attempt in self.attempts:
            attempt.sharing_changed()
        if now >= self._brief_until:
            self._watch_afresh(now)

    def _watch_afresh(self, now: float) -> None:
        self._calm_at, self._busy_s, self._watched_s, self.use = now, 0.0, 0.0, None

    @property
    def overlaps(self) -> bool:
        """Return whether any of its runs is under MPS."""
        return any(attempt.usage.sharing_mode == "mps" for attempt in self.attempts)

    def _note_who_waits(self, now: float, use: float | None) -> None:
        """Mark the runs that keep the GPU busy all by themselves, as seen alone or in a run near them."""
        self._busy_since = min(self._busy_since, now) if (use or 0.0) >= SATURATED else math.inf
        if now - self._busy_since >= _STALE_S + _USE_WINDOW_S:
            for attempt in self.attempts:
                expected = attempt.task.size.cores <= 2 * WAITING_CORES  # with its other threads
                attempt.waits_on_gpu |= attempt.working and (len(self.attempts) == 1 or expected)

    def _note_who_trains(self, now: float, use: float | None) -> None:
        """Mark the runs whose start-up is over, though they have reported no step. Until then readings mislead."""
        self._used_since = min(self._used_since, now) if (use or 0.0) > _IDLE else math.inf
        if use is not None and self.attempts and not any(attempt.working for attempt in self.attempts):
            self._start_up_s = min(self._used_since, now) - self.attempts[0].started
            self.attempts[0].working = now - self._used_since >= _SUSTAINED_S
        if use is not None and use <= _IDLE:
            for attempt in self.attempts:
                attempt.working = attempt.stepped or now - attempt.started >= attempt.longest_start_up_s
            return
        # Beside a run that trains, the readings cannot show when another begins. It is taken to start up as that did.
        hidden = use is None or any(attempt.working for attempt in self.attempts)
        quick = any((attempt.alone_rate or 0.0) * _SUSTAINED_S > 1 for attempt in self.attempts)
        looping = any(attempt.usage.step is not None for attempt in self.attempts)
        for attempt in self.attempts:
            will_tell = quick or (looping and attempt.usage.step is None)
            start_up_s = self._start_up_s * _START_UP_DOUBT if hidden and not will_tell else math.inf
            attempt.working |= now - attempt.started >= min(start_up_s, attempt.longest_start_up_s)

    @property
    def _slowdown(self) -> float:
        """Return how much its runs slow each other if they fill the GPU. Unknown loads count as average ones."""
        loads = [load for attempt in self.attempts if (load := attempt.expected_load)]
        return max(sum(loads) * len(self.attempts) / len(loads), 1.0) if loads else 1.0

    def read(self, now: float, use: float | None) -> None:
        self._note_who_waits(now, use)
        if self.overlaps and (use or 0.0) >= SATURATED:
            use = None  # it says only that some kernel always runs, and under MPS others can run beside that one
        passed = now - self._read_at if self._read_at > -math.inf else 0.0
        self._read_at, self._reading = now, use
        self._note_who_trains(now, use)
        slowdown = self._slowdown if (use or 0.0) >= SATURATED else 1.0
        for attempt in self.attempts:
            age = now - attempt.started
            attempt.lost_s += min(passed, age) * (1 - 1 / slowdown)
            attempt.busy_s += min(passed, age) * (use or 0.0) / len(self.attempts)
        if now >= self._brief_until and not all(each.working or each.asleep for each in self.attempts):
            self._watch_afresh(now)
        elif use is not None and self.attempts and now - self._calm_at > _STALE_S:
            passed = min(passed, now - self._calm_at - _STALE_S)
            self._busy_s += use * passed
            self._watched_s += passed
            if self._watched_s >= _USE_WINDOW_S:
                self.use = self._busy_s / self._watched_s

    def review(self, now: float) -> list[TrackedAttempt]:
        """Move the limit, and return the new runs that added no throughput and had better wait."""
        if not self.attempts or any(attempt.pausing for attempt in self.attempts):
            return []
        if self._reading is not None and self.use is None:
            return []
        if len(self.attempts) == 1 and self.use is not None and self.attempts[0].working:
            self.attempts[0].load = max(self.use, _LEAST_LOAD)
        newly_timed = self.timed and not self._weighed
        if newly_timed:
            self._weigh()
            if self._trial and len(self.attempts) > len(self._trial.paces):
                trial, self._trial = self._trial, None
                rose = self._rose(trial)
                _note_full_speeds(trial)
                if rose:
                    self._probes.left += 2 * trial.saturated
                else:
                    self.cap(len(trial.paces))
                    self._ceiling_use = trial.use or 0.0
                    return [attempt for attempt in self.attempts if attempt not in trial.paces]
        if self.use is not None and self.use < self._ceiling_use - 0.1:
            self._ceiling, self._ceiling_use = MOST, 0.0
        # The forecast learns new times first, or the next run would be placed with no regard for the longest.
        if len(self.attempts) >= self.limit and self.attempts[0].task.gpus == 1 and not newly_timed:
            self._raise(now)
        return []

    def _raise(self, now: float) -> None:
        count, use = len(self.attempts), self.use
        brief_runs = now < self._brief_until
        if not self.timed and now - self._calm_at < (_STALE_S + self._brief_s if brief_runs else _PATIENCE_S):
            return
        stepping = any(attempt.usage.step is not None for attempt in self.attempts)
        if use is not None and use < SATURATED:
            growth = 2 if self._start_up_s <= _USUAL_START_UP_S else 4  # each rise costs a start-up
            wanted = min(math.ceil(count / max(use, _IDLE)), growth * count)
            if use <= _IDLE and not (brief_runs or self.steady):
                wanted = min(wanted, MOST_UNMEASURED)  # they may all be loading their data still
        elif self.timed and (use is None or self._probes.left > 0):
            wanted = count + 1
        elif use is None and (brief_runs or not stepping):
            wanted = min(2 * count, MOST_UNMEASURED)
        else:
            return
        if min(wanted, self._ceiling) > count:
            self.limit = min(wanted, self._ceiling)
            if self.timed:
                self._trial = _Trial({attempt: attempt.pace or 1.0 for attempt in self.attempts}, use)
                self._probes.left -= self._trial.saturated
            self._watch_afresh(now)

    def _rose(self, trial: _Trial) -> bool:
        """Return whether the trial raised the throughput. New runs count as slowed like the worst hit old one."""
        paces = [attempt.pace or 1.0 for attempt in trial.paces]
        added = min(paces) * (len(self.attempts) - len(paces))
        return sum(paces) + added - sum(trial.paces.values()) > added * (
            _GAIN_WHEN_SATURATED if trial.saturated else _GAIN
        )

    def _weigh(self) -> None:
        """Work out each run's speed alone and its load: newcomers account for the use that the others don't."""
        self._weighed = True
        if self.full and (self.attempts[0].load or 1.0) <= _IDLE and self.attempts[0].alone_rate is None:
            self.attempts[0].load = 1.0  # the reading was of a very long start-up
        paced = [attempt.pace for attempt in self.attempts if attempt.pace]
        slowest = min(paced, default=1 / len(self.attempts) if self.full else 1.0)
        for attempt in self.attempts:
            if attempt.rate and attempt.alone_rate is None:
                # A newcomer is slowed no more than the worst hit of the others, and as forecast if that allows.
                pace = attempt.expected_pace() or (slowest if paced else 1 / self._slowdown)
                pace = min(max(pace, slowest), 1.0)
                attempt.alone_rate = attempt.rate / (pace if pace < _NOISE_FLOOR else 1.0)
        paces = {attempt: attempt.pace or 1.0 for attempt in self.attempts}
        shares = {attempt: attempt.load * pace for attempt, pace in paces.items() if attempt.load}
        use = 1.0 if self.use is None else self.use
        if new := len(paces) - len(shares):
            rest = use / len(paces) if self.use is None else (use - sum(shares.values())) / new
            for attempt in [attempt for attempt in paces if attempt not in shares]:
                # A reading stuck at the top has no room to show a newcomer, so its like is the better guide.
                trust = 1.0 if attempt.task.size.alike else 0.0 if self.use is None else 0.5
                like = (attempt.expected_load or 0.0) * trust if self.full else 0.0
                shares[attempt] = max(rest, like * paces[attempt], _LEAST_LOAD)
        scale = use / sum(shares.values())
        if self.use is None:
            scale = min(scale, 1.0)
        for attempt, share in shares.items():
            attempt.load = min(max(share * scale / paces[attempt], _LEAST_LOAD), 1.0)
