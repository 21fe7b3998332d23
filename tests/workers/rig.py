"""Runs workers on threads of the test's process: the real session, with the pool that needs no Ray."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, nullcontext
from functools import partial

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.engine.controller import Controller, Hooks, Limits
from sweeper.project import code_version
from sweeper.store import grids, lock
from sweeper.worker import session, workers
from sweeper.worker.options import WorkerOptions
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

    def prepare(self, resume=False):
        plan = self.plan()
        return workers.prepare(plan.sweep, plan.folder, resume=resume)

    def alone(self):
        """Start a controller as a plain `run` does, and return the future of its outcome."""
        plan = self.plan()
        plan.folder.create()
        grids.save(plan.folder, plan.sweep)
        return self.add(None)

    def add(self, start, stop=None, **flags):
        """Start a worker, and return the future of its outcome."""
        joining = {"join": start.name, "code": start.code} if start else {}
        options = WorkerOptions(self._project.folder.path, **{"cores": 1} | joining | flags)
        return self._threads.submit(self._control, options, start, stop or self.stop)

    def _control(self, options, start, stop):
        folder = self._project.folder
        with nullcontext() if options.join else lock.held(folder):
            return session._control(
                grids.load(folder), folder, self._project.path.parent, options, start, stop
            )

    def _run_sweep(self, sweep, ledger, private, options, stop, cooperation, stack):
        folder, env = ledger.folder, self._project.env
        code = options.code or code_version.take(sweep, folder)
        pool = ThreadPool(sweep, session.machine_setup(sweep, folder, env, private / ledger.session, False))
        hooks = Hooks(
            lambda: stop.is_set() or self.stop.is_set(),
            on_beat=cooperation.note_messages,
            cooperate=cooperation.check,
        )
        limits, new_guide = Limits(cores=options.cores), partial(session.new_guide_of, ledger)
        try:
            return Controller(sweep, pool, ledger, code, hooks, limits, new_guide).run()
        finally:
            pool.close()
