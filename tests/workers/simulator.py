"""Runs the claim protocol through a seeded schedule of kills, pauses, skewed clocks and stale reads.

The protocol is the product's: engine/claiming.py, and the store's claims, presence, history and curves. The disk, the
clocks, the training and the controller's loop are simulated. Any worker may be paused or killed at any read or write.
"""

import heapq
import json
import random
import shutil
import zlib
from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from greenlet import GreenletExit, getcurrent, greenlet

from sweeper.engine.claiming import Leaving, Member, Proposals, RunClaims
from sweeper.model import Run, State
from sweeper.store.folder import Folder, heartbeat_name
from sweeper.store.journal import History
from sweeper.store.remaining import informative, run_result
from sweeper.store.series import curves
from sweeper.store.sharing.presence import Presence

TIMEOUT_S, STEPS, SAVE_EVERY = 12.0, 6, 2
SYNC_S = 0.2  # a machine that goes down loses what it journaled in this time
MOST_S = 5000.0


class SimulatedHistory(History):
    def refresh(self, heartbeats=True):
        """Do nothing. The simulator folds the events that have come into view."""


class StaleDisk:
    """Is one worker's view of the disk. As on NFS, `link` asks the server, and a read may come from a cache."""

    def __init__(self, worker):
        self._worker, self._files = worker, worker.world.files

    def create(self, name, record):
        self._worker.step()
        if created := name not in self._files:
            self._write(name, record)
        self._worker.step()
        return created

    def replace(self, name, record):
        self._worker.step()
        self._write(name, record)

    def _write(self, name, record):
        self._files.setdefault(name, []).append((self._worker.world.now, self._worker, json.dumps(record)))

    def read(self, name):
        self._worker.step()
        as_of = self._worker.as_of()
        versions = reversed(self._files.get(name, ()))
        text = next((text for t, writer, text in versions if t <= as_of or writer is self._worker), "null")
        self._worker.step()
        return json.loads(text)

    def list(self, folder):
        raise AssertionError("A listing may be stale, so no worker goes by one.")


@dataclass
class Training:
    """Is one attempt. It goes on while its worker is paused, which is the worse case."""

    run_id: str
    name: str
    began: float
    step_s: float
    first: int
    lines: list  # each with the time at which it is written
    cut_at: float = float("inf")

    def seen(self, t):
        return [line for at, line in self.lines if at <= min(t, self.cut_at)]

    @property
    def ends_at(self):
        return min(self.cut_at, self.lines[-1][0])


def next_state(state, name):
    """Return a run's state after a step. It depends on which attempt took each step before."""
    return zlib.crc32(f"{state} {name}".encode())


def log_bytes(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


class Worker:
    def __init__(self, world, lone=False):
        self.world, chance, number = world, world.chance, len(world.workers) + 1
        self.name = (
            f"{max(1, number - chance.randrange(3)):04d}-{number:06x}"  # it may have seen a stale listing
        )
        self.lag_s, self.slots = chance.uniform(0, world.lag_s), chance.randint(1, 3)
        self.offset_s, self.rate = chance.uniform(0, 1e5), chance.uniform(0.9, 1.1)
        self.lone, self.seen = lone, [name for name, _ in world.requests]
        self.history, self.journal, self.offsets = SimulatedHistory(world.folder), [], Counter()
        self.disk, self.running, self.alive, self.stopping = world.disk(self), {}, True, False
        presence = Presence(self.disk, self.history, self.ask_scheduler, self.clock)
        self.member = Member(self.name, self.disk, self.history, presence, self.write)
        self.claims, self.proposals = (
            world.claims(self.member, self.seen, self.end_of),
            Proposals(self.member),
        )
        self.thread = greenlet(self.live, world.loop)
        world.workers.append(self)
        world.wake(self, chance.uniform(0, 3) if number > 1 else 0)

    def clock(self):
        return self.offset_s + self.world.now * self.rate

    def as_of(self):
        return self.world.now - self.lag_s * self.world.chance.random()

    def sleep(self, seconds):
        self.world.wake(self, seconds)
        self.world.loop.switch()

    def step(self):
        """Let time pass, in which this worker may be paused or killed."""
        world, draw = self.world, self.world.chance.random()
        if draw < world.fault_rate and world.faults:
            fault = world.faults.pop()
            world.counts[fault] += 1
            if fault == "kill":
                self.die()
            self.stopping |= fault == "stop"
            self.sleep(TIMEOUT_S * world.chance.uniform(0.7, 3) if fault == "pause" else 0)
        elif draw < 0.2:
            self.sleep(draw / 10)

    def die(self):
        for training in self.running.values():
            training.cut_at = min(training.cut_at, self.world.now)
        self.journal[:] = [(t, text) for t, text in self.journal if t <= self.world.now]
        raise GreenletExit

    def ask_scheduler(self, session):
        return self.world.has_scheduler and not self.world.named(session.name).alive

    def write(self, event):
        self.step()
        self.journal.append((self.world.now + SYNC_S, json.dumps({"t": self.clock()} | event)))
        self.read(self, float("inf"))

    def read(self, writer, as_of):
        for t, text in writer.journal[self.offsets[writer.name] :]:
            if t > as_of:
                return
            self.offsets[writer.name] += 1
            self.history.fold(writer.name, json.loads(text))

    def refresh(self):
        as_of, steering = self.as_of(), self.history.steering
        if new := {name: one for name, one in self.world.requests if one["t"] <= as_of or name in self.seen}:
            steering.add(new)
            self.history.apply_redos()
        for other in self.world.workers:
            self.step()
            self.read(other, self.as_of())
        for attempt in self.history.all_attempts():
            if attempt.state is State.DONE and attempt.claim:
                self.world.shown.add((attempt.run_id, attempt.name))

    def beat(self):
        self.disk.replace(heartbeat_name(self.name), {"t": self.clock(), "stopping": self.stopping})

    def live(self):
        try:
            about = {"pid": 1, "pid_space": self.name, "timeout_s": TIMEOUT_S}
            self.write({"event": "start", **about, "start": None if self.lone else "start"})
            self.work()
            self.write(
                {"event": "finish", "outcome": "stopped" if self.stopping else "finished", "message": ""}
            )
            leaving = Leaving(self.member)
            while not leaving.has_caught_up():
                self.sleep(1)
                self.beat()
                self.refresh()
            self.world.wrapped_up |= self.world.is_over(self.history)
            self.disk.replace(heartbeat_name(self.name), None)
        finally:
            self.alive = False

    def work(self):
        busy_at = self.clock()
        while True:
            self.beat()
            for training in [one for one in self.running.values() if one.ends_at <= self.world.now]:
                self.end(training)
            if self.lone and self.world.shared_at <= self.as_of():
                self.share()
            if not self.lone:
                self.refresh()
                for run_id in sorted(self.claims.superseded()):
                    self.end(self.running[run_id])
                    self.world.counts["takeovers of a live worker"] += 1
                self.proposals.settle()
                self.claims.review()
            for run_id in list(self.running):
                if self.stopping or self.claims.is_for_next_start(run_id):
                    self.end(self.running[run_id])
            if self.stopping:
                return
            is_sure = self.fill()
            if self.running or not is_sure:
                busy_at = self.clock()
            elif not self.proposals.unconfirmed and self.claims.all_owners_alive(busy_at):
                return
            self.sleep(1)

    def share(self):
        self.lone = False
        for run_id, training in list(self.running.items()):
            self.claims.keep(self.history.find(run_id, training.name))
        self.write({"event": "sharing", "start": "start"})

    def fill(self):
        """Start runs while there is room. Return whether every claim was settled."""
        is_sure = True
        for run in self.runs():
            if len(self.running) < self.slots and self.is_free(run):
                is_sure &= self.begin(run)
        while self.world.search and not self.lone and len(self.running) < self.slots:
            if (number := len(self.proposals.read("space"))) >= self.world.search:
                break
            run = Run(f"drawn-{number}-by-{self.name}", {}, {})
            proposal = {"run": {"id": run.id, "params": {}, "config": {}}, "search": {"space": "space"}}
            if not self.proposals.claim(**proposal):
                return False
            self.write({"event": "proposed", **proposal})
            is_sure &= self.begin(run)
        return is_sure

    def runs(self):
        return [*self.world.grid, *(run for run, _ in self.history.proposed.values())]

    def is_free(self, run):
        is_waiting = self.history.state(run) is State.WAITING and run.id not in self.claims.elsewhere
        return is_waiting and run.id not in self.running and not self.claims.is_for_next_start(run.id)

    def begin(self, run):
        if self.lone:
            name = f"{len(self.history.attempts.get(run.id, ())) + 1}-{self.name[5:]}"
            event = {"event": "attempt", "run_id": run.id, "name": name}
        elif not (event := self.claims.take(run, self.clock())):
            return False
        earlier = [one.name for one in self.history.attempts.get(run.id, ())]
        self.write(event | {"machine": self.name, "gpus": []})
        self.running[run.id] = self.world.train(run.id, event["name"], earlier, self.as_of())
        return True

    def end(self, training):
        training.cut_at = min(training.cut_at, self.world.now)
        event = self.ending(training.run_id, training.name, self.world.now)
        self.write(event) if self.lone else self.claims.release(event)
        del self.running[training.run_id]

    def end_of(self, attempt):
        self.world.counts["attempts ended for another worker"] += attempt.session != self.name
        return self.ending(attempt.run_id, attempt.name, self.as_of())

    def ending(self, run_id, name, as_of):
        progress, training = curves.Progress(), self.world.trainings.get((run_id, name))
        progress.update(training.seen(as_of) if training else [])
        reason, state = ("done", "done") if progress.returned else ("node_lost", "waiting")
        where = {
            "step": progress.step,
            "metrics": progress.latest,
            "progress": (progress.saved_step or 0) / STEPS,
        }
        ended = {"ended": self.clock(), "reason": reason, "state": state}
        return {"event": "end", "run_id": run_id, "name": name, **ended, **where}


@dataclass
class World:
    """Is one schedule. `path` is an empty folder, in which the runs' logs are written at the end."""

    seed: int
    path: object
    disk: type = StaleDisk
    claims: type = RunClaims
    counts: Counter = field(default_factory=Counter)

    def __post_init__(self):
        chance = self.chance = random.Random(self.seed)
        self.folder, self.now, self.loop = Folder(self.path), 0.0, getcurrent()
        self.files, self.trainings, self.requests, self.workers = {}, {}, [], []
        self._queue, self._order = [], count()
        self.grid = [Run(f"run-{number}", {}, {}) for number in range(chance.randint(1, 5))]
        self.search = chance.choice([0, 0, 3])
        self.faults = chance.choices(
            ["kill", "kill", "pause", "pause", "stop"], k=chance.choice([0, 1, 2, 4])
        )
        self.fault_rate = chance.choice([0.003, 0.01, 0.03])
        self.lag_s = chance.choice([0, 1, TIMEOUT_S / 3, TIMEOUT_S * 1.5])
        self.has_scheduler = chance.random() < 0.3
        self.redo_at = chance.uniform(0, 20) if chance.random() < 0.15 else None
        self.begins_alone = not self.search and chance.random() < 0.25
        self.shared_at = chance.uniform(0, 8) if self.begins_alone else 0.0
        self.shown, self.wrapped_up = set(), False

    def named(self, name):
        return next(worker for worker in self.workers if worker.name == name)

    def wake(self, worker, after_s):
        heapq.heappush(self._queue, (self.now + after_s, next(self._order), worker))

    def train(self, run_id, name, earlier, as_of):
        """Begin an attempt from the newest checkpoint in view, as `sweeper.steps` does."""
        lines, first, state, step_s = [], 0, 0, self.chance.uniform(0.2, 2)
        for parent in filter(None, (self.trainings.get((run_id, one)) for one in earlier)):
            for line in (line for line in parent.seen(as_of) if "checkpoint" in line):
                first, state = line["checkpoint"], line["latest"]["state"]
                resume = {"attempt": parent.name, "offset": line["offset"]}
                lines = [(0, {"t": 0, "resume": resume, "from_step": first, "latest": line["latest"]})]
        lines.append((0, {"t": 0, "loop": STEPS, "first": first, "resumable": True}))
        for step in range(first, STEPS):
            t, state = (step + 1 - first) * step_s, next_state(state, name)
            lines.append((t, {"t": t, "step": step, "values": (latest := {"state": state, "by": name})}))
            if (step + 1) % SAVE_EVERY == 0 and step + 1 < STEPS:
                saved = {"offset": len(log_bytes(line for _, line in lines)), "latest": latest, "last": False}
                lines.append((t, {"t": t, "checkpoint": step + 1, **saved}))
        lines.append((t, {"t": t, "returned": {}}))
        assert (run_id, name) not in self.trainings, "two attempts have one folder"
        timed = [(self.now + t, line) for t, line in lines]
        self.trainings[run_id, name] = Training(run_id, name, self.now, step_s, first, timed)
        return self.trainings[run_id, name]

    def play(self):
        """Run workers until the sweep is over, starting more if all have gone, and check what they leave."""
        if self.begins_alone:
            Worker(self, lone=True)
            self._run_until(self.shared_at)
        while True:
            for _ in range(self.chance.randint(1, 4) if self.counts["rounds"] else self.chance.randint(2, 4)):
                Worker(self)
            self.counts["rounds"] += 1
            if self.redo_at is not None and not self.requests:
                self._run_until(self.now + self.redo_at)
                self._redo()
            self._run_until(MOST_S)
            assert not self._queue and self.counts["rounds"] < 20, "the sweep never ends"
            if self.is_over(history := self.read_afresh()):
                self._check(history)
                return self.counts

    def _run_until(self, t):
        while self._queue and self._queue[0][0] <= t:
            self.now, _, worker = heapq.heappop(self._queue)
            worker.thread.switch()
        self.now = t if t < MOST_S else self.now + SYNC_S

    def _redo(self):
        """Set the first run aside. The command may not know of every worker."""
        known = [worker.name for worker in self.workers if worker.lone or self.chance.random() < 0.6]
        known += [worker.name for worker in self.workers[: self.begins_alone]]
        self.requests.append(
            ("0001-redo", {"kind": "redo", "t": self.now, "runs": ["run-0"], "sessions": known})
        )
        self.counts["redo"] += 1

    def read_afresh(self):
        """Return a new reader's history. It gets the journals' events in a random order that keeps each one's own."""
        history, turns = SimulatedHistory(self.folder), [one for one in self.workers for _ in one.journal]
        history.steering.add(dict(self.requests))
        self.chance.shuffle(turns)
        events = {worker: iter(worker.journal) for worker in self.workers}
        for worker in turns:
            history.fold(worker.name, json.loads(next(events[worker])[1]))
        return history

    def runs(self, history):
        return [*self.grid, *(run for run, _ in history.proposed.values())]

    def is_over(self, history):
        is_drawn = len(history.proposed) >= self.search
        return is_drawn and all(history.state(run) is State.DONE for run in self.runs(history))

    def _check(self, history):
        assert len(history.proposed) == self.search, "the search made too many runs"
        other = self.read_afresh()
        try:
            for run in self.runs(history):
                result = run_result(history, run)
                same = [(one.name, one.state, one.metrics) for one in other.standing(run)]
                assert [(one.name, one.state, one.metrics) for one in result.attempts] == same, (
                    "readers differ"
                )
                self._check_result(result, history)
        finally:
            shutil.rmtree(self.folder.runs, ignore_errors=True)
        calm = not (self.counts.keys() & {"kill", "pause", "stop", "redo"}) and self.lag_s < TIMEOUT_S / 2
        if calm and not self.begins_alone:
            assert len(self.trainings) == len(self.runs(history)), "a run was begun twice for no reason"
            assert self.counts["rounds"] == 1 and self.wrapped_up, "every worker left before the end"

    def _check_result(self, result, history):
        attempts = history.attempts[result.id]
        # A controller that began alone may have started a run just as another worker, unseen, claimed it.
        results = [
            one for one in attempts if one.state is State.DONE and (one.claim or not self.begins_alone)
        ]
        assert len(results) <= 1 and result.state is State.DONE, "a run has several results"
        counted = {(result.id, one.name) for one in history.every(result.id) if one.state is State.DONE}
        assert {one for one in self.shown if one[0] == result.id} <= counted, "a result was taken back"
        if self.requests and result.id == "run-0":
            assert all(self.named(one.session).seen for one in result.attempts), "a redo missed an attempt"
        for (run_id, name), training in self.trainings.items():
            if run_id == result.id:
                (directory := self.folder.attempt(run_id, name)).path.mkdir(parents=True)
                directory.metrics.write_bytes(log_bytes(training.seen(self.now)))
        names = [one.name for one in informative(result.attempts)]
        curve = curves.table(self.folder, result.id, names).rows()
        assert list(curve) == list(range(STEPS)), "a step is missing"
        state = 0
        for row in curve.values():
            assert row["state"] == (state := next_state(state, row["by"])), (
                "a step does not follow from the last"
            )
        assert result.metrics == row, "the result is not the curve's end"
        self.counts["resumed runs"] += len({row["by"] for row in curve.values()}) > 1
