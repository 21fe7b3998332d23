"""Plays the controller for the real scheduler, on a clock of its own, with runs whose true length is known."""

import time
from dataclasses import dataclass, replace

from sweeper.bench.round_scheduler import RoundScheduler
from sweeper.model import GIB, NEXT_STATE, Gpu, Machine, Reason, Usage
from sweeper.store import grids
from sweeper.store.journal import Journal
from sweeper.store.jsonl import Appender

TICK_S = 1.0


@dataclass(frozen=True)
class Code:
    steps: int = 10_000
    step_s: float = 0.5
    first_s: float = 0.0  # what its first step takes besides
    eval_every: int = 1
    eval_s: float = 0.0
    save_s: float = 0.0
    load: float = 1.0  # the share of the GPU, or without one of the machine, that it takes
    units: float = (
        1.0  # the share of the GPU's units that its kernels use, which is all that MPS makes it share
    )
    gib: float = 1.0
    cores: float = 0.1
    says: str = "steps"  # or "rows" or "tensorboard", for a script that only logs, or "nothing"
    crashes: bool = False


def machine(card="NVIDIA A10", gpus=1, gib=24, cores=16):
    found = tuple(Gpu(str(n), card, gib * GIB, use=0.0) for n in range(gpus if card else 0))
    return Machine("m", cores, 64 * GIB, 64 * GIB, found)


class _Attempt:
    def __init__(self, directory, code, began, copies, mps):
        self.directory, self.code, self.began, self.asked = directory, code, began, False
        self.slower = max(1.0, code.load * copies * (code.units if mps else 1))
        self.mode = "mps" if mps else "time"
        self.step, self.t = 0, code.first_s
        self.log = Appender(directory.tensorboard if code.says == "tensorboard" else directory.metrics)
        if code.says == "steps":
            self.log.append({"t": 0.0, "loop": code.steps, "first": 0, "resumable": True})

    def advance(self, age_s):
        """Returns why it has ended, if it has."""
        code = self.code
        if self.asked and code.says != "steps":
            return Reason.PAUSED
        while self.step < code.steps:
            evaluates = (self.step + 1) % code.eval_every == 0
            if (t := self.t + (code.step_s + code.eval_s * evaluates) * self.slower) > age_s:
                return None
            self.step, self.t = self.step + 1, t
            if evaluates and code.says != "nothing":
                self.log.append({"t": t, "step": self.step - 1, "values": {"loss": 1.0}})
            if code.says == "steps":
                self.log.append({"t": t, "finished": self.step})
            if self.asked:
                self.directory.checkpoints.mkdir()
                self.directory.checkpoint(self.step).write_bytes(b"w" * 1000)
                self.log.append({"t": t, "checkpoint": self.step, "last": False})
                self.log.append({"t": t + code.save_s, "stopped": True})
                return Reason.PAUSED
        return Reason.DONE


def play(
    folder, code, on=None, lease=None, cloud=None, usd_per_hour=0.0, setup_s=0.0, lasts_s=1e9, mps_works=True
):
    """`code` is a Code, or makes one of a run. The folder holds a bench's small sweep."""
    sweep, on, journal = grids.load(folder), on or machine(), Journal(folder)
    runs, name, began = {run.id: run for run in sweep.runs}, f"1-{journal.session[5:]}", time.time()
    now, running = began + setup_s, {}

    def write(event, **values):
        journal.write(event, **{"t": now} | values)

    write("start", t=began, usd_per_hour=usd_per_hour, lease=lease, cloud=cloud)
    about = {"host": "h", "cores": on.cores, "memory_bytes": on.memory_bytes, "joined": began}
    write("machine", machine="m", gpus=[vars(gpu) for gpu in on.gpus], **about)
    write("ready", machine="m")
    scheduler = RoundScheduler(sweep, folder, write)
    while running or (scheduler.waiting and now - began < lasts_s):
        use = min(1.0, sum(one.code.load for one in running.values()))
        decision = scheduler.decide(now, [replace(on, gpus=tuple(replace(gpu, use=use) for gpu in on.gpus))])
        for start in decision.starts:
            write("attempt", run_id=start.run_id, name=name, machine="m", gpus=start.gpus)
            made = code(runs[start.run_id]) if callable(code) else code
            running[start.run_id] = _Attempt(
                folder.attempt(start.run_id, name), made, now, len(decision.starts), start.mps and mps_works
            )
        for run_id in decision.pauses:
            running[run_id].asked = True
        now += TICK_S
        for run_id, one in list(running.items()):
            age_s, gpu_bytes = now - one.began, round(one.code.gib * GIB) if on.gpus else 0
            usage = Usage(peak_gpu_bytes=gpu_bytes, peak_host_bytes=GIB, cpu_seconds=one.code.cores * age_s)
            usage = replace(usage, sharing_mode=one.mode)
            if one.code.crashes:
                reason = Reason.CRASHED
            elif on.gpus and gpu_bytes > on.gpus[0].memory_bytes - on.gpus[0].used_bytes:
                reason, usage = Reason.OUT_OF_MEMORY, Usage()
            else:
                reason = Reason.STOPPED if now - began > lasts_s else one.advance(age_s)
            if reason is None:
                scheduler.observe(now, run_id, usage)
                continue
            running.pop(run_id).log.close()
            scheduler.ended(now, run_id, reason, usage)
            ending = {"reason": reason, "state": NEXT_STATE[reason], "message": "Boom" * one.code.crashes}
            write("end", run_id=run_id, name=name, ended=now, **ending)
    write("finish", outcome="deadline" if scheduler.waiting else "finished", message="")
    journal.close()
