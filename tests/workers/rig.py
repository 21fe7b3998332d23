"""Runs workers on threads of the test's process: the real session, with the pool that needs no Ray."""

import argparse
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, nullcontext

from sweeper.app.plan import Request, make_plan
from sweeper.engine.controller import Controller, Hooks
from sweeper.project import code_version
from sweeper.store import grids, lock
from sweeper.worker import searching, session, workers
from tests.standins.pool import ThreadPool


class Team:
    def __init__(self, project, monkeypatch):
        self._project, self._threads, self.reports = project, ThreadPoolExecutor(8), []
        self.stop = threading.Event()
        monkeypatch.setattr(session, "_run_sweep", self._run_sweep)
        monkeypatch.setattr(
            session, "_write_report", lambda folder, ledger: self.reports.append(ledger.session)
        )

    def close(self):
        self.stop.set()
        self._threads.shutdown()

    def plan(self, *overrides):
        with chdir(self._project.path):
            return make_plan(Request("s.yaml", list(overrides), join=True), to_run=True)

    def prepare(self):
        plan = self.plan()
        return workers.prepare(plan.sweep, plan.folder)

    def alone(self):
        """Start a controller as a plain `run` does, and return the future of its outcome."""
        plan = self.plan()
        plan.folder.create()
        grids.save(plan.folder, plan.sweep)
        return self.add(None)

    def add(self, start, stop=None, **flags):
        """Start a worker, and return the future of its outcome."""
        options = dict.fromkeys(("usd_per_hour", "lease", "cloud", "job", "deadline", "no_wandb"))
        options |= {"start": start, "join": start and start.name, "code": start and start.code}
        options |= {"restarts": 0, "job_restarts": 0, "cores": 1, **flags}
        return self._threads.submit(self._control, argparse.Namespace(**options), stop or self.stop)

    def _control(self, options, stop):
        folder = self._project.folder
        with nullcontext() if options.join else lock.held(folder):
            return session._control(grids.load(folder), folder, self._project.path.parent, options, stop)

    def _run_sweep(self, sweep, ledger, private, options, stop, cooperation, stack):
        folder, env = ledger.folder, self._project.env
        code = options.code or code_version.take(sweep, folder)
        pool = ThreadPool(sweep, session.machine_setup(sweep, folder, env, private / ledger.session, False))
        hooks = Hooks(lambda: stop.is_set() or self.stop.is_set(), lambda run: {}, cooperation.messages)
        hooks.new_guide = lambda new: searching.guide(
            new, folder, ledger.proposed, ledger.warn, ledger.proposals
        )
        hooks.guide, hooks.cooperate = hooks.new_guide(sweep), cooperation.check
        hooks.limit = lambda machine, held: session._within(machine, options.cores, math.inf, held)
        try:
            return Controller(sweep, pool, ledger, code, hooks, None).run()
        finally:
            pool.close()
