"""Puts a checked sweep on SSH hosts: sets them up side by side, and starts the controller on the first."""

import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed
from pathlib import Path
from typing import TypeVar

from sweeper.backends.base import Listener
from sweeper.backends.remote import payload, preflight
from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.remote.preflight import Upload
from sweeper.backends.remote.provider import NotLaunched
from sweeper.backends.remote.readiness import give_up
from sweeper.backends.ssh import provider, rejoining
from sweeper.backends.ssh.connection import Refused
from sweeper.backends.ssh.survey import Survey
from sweeper.errors import SweeperError
from sweeper.store import grids, leases, lock, sources
from sweeper.store.folder import Folder
from sweeper.store.remote.hosts import HostSet
from sweeper.store.remote.job import ReleaseReason
from sweeper.store.results import Results

_T = TypeVar("_T")


class HostLauncher:
    def __init__(self, upload: Upload, folder: Folder, code: str, listener: Listener) -> None:
        self._upload, self._folder, self._code, self._listener = upload, folder, code, listener
        self._provider = provider.Hosts(gives_up=True)
        self._hopeless: set[str] = set()  # the hosts that are not worth another try

    def start(self, found: Sequence[Survey], usable: Sequence[Survey]) -> HostSet:
        """Return once every usable host has joined or failed. If no controller started, no lease is open."""
        folder, sweep = self._folder, self._upload.sweep
        self._hopeless = {one.host.name for one in found if one.problem and not one.may_return}
        with lock.held(folder):
            if leases.unsettled(folder):
                raise lock.AlreadyRunning(f"Another command has just started {folder.name}.")
            grids.save(folder, sweep)
            sources.copy_in(folder, sweep)
            lease = provider.write_down(
                folder, found, len(usable[0].machine.gpus), sweep.settings.checkpoint_every
            )
            try:
                self._pack(lease)
                setting_up = {one.host.name: _in_background(self._set_up, lease, one) for one in usable}
                lease = self._start_head(lease, usable, setting_up)
            except BaseException as error:
                reason = (
                    ReleaseReason.SETUP_FAILED if isinstance(error, Exception) else ReleaseReason.INTERRUPTED
                )
                give_up(lease, self._provider, reason)
                raise
            finally:
                sources.drop(folder)
        try:
            others = {name: one for name, one in setting_up.items() if name != lease.head}
            for joining in as_completed([_in_background(self._join, lease, *one) for one in others.items()]):
                joining.result()
        finally:
            rejoining.start(lease, [one for one in provider.others(lease) if one not in self._hopeless])
        return leases.reread(lease)

    def _pack(self, lease: HostSet) -> None:
        upload = self._upload
        try:
            frozen = preflight.frozen_files(upload, self._folder, self._code)
            archive = provider.project_archive(lease)
            payload.pack_sweep(archive, upload.sweep.root, upload.files, None, upload.needs, "", frozen)
            payload.add_secret_files(archive, upload.sweep.root, upload.project)
        except OSError as error:
            raise SweeperError(f"Cannot pack the upload: {error}. Nothing was started.") from None

    def _set_up(self, lease: HostSet, found: Survey) -> bool:
        try:
            said = provider.set_up(lease, found)
        except (NotLaunched, Unreachable) as error:
            self._fail(lease, found.host.name, error)
            return False
        self._listener.say(f"{found.host.name} {said}")
        return True

    def _start_head(
        self, lease: HostSet, usable: Sequence[Survey], setting_up: dict[str, Future[bool]]
    ) -> HostSet:
        with tempfile.TemporaryDirectory(prefix="sweeper-") as scratch:
            archive = Path(scratch, "sweep.tar")
            try:
                payload.pack_for_head(archive, Results(self._folder), self._upload.variables)
            except OSError as error:
                raise SweeperError(f"Cannot pack the upload: {error}. Nothing was started.") from None
            for one in usable:
                if not setting_up[name := one.host.name].result():
                    continue
                task = {"head": name, "address": one.address, "archive": archive}
                try:
                    self._provider.launch(lease, task)
                except (NotLaunched, Unreachable) as error:
                    self._fail(lease, name, error)
                    self._hopeless.add(name)  # it may be running a controller all the same
                    del setting_up[name]
                    provider.end_processes(lease, [name])
                else:
                    return leases.write(lease, "ready", note="")
        raise SweeperError("None of the hosts could be set up, so nothing was started.")

    def _join(self, lease: HostSet, name: str, setting_up: Future[bool]) -> None:
        try:
            if setting_up.result() and (trouble := provider.join(lease, name)[1]):
                self._listener.warn(f"{name} {trouble}.")
                provider.record(lease, name, trouble)
        except Unreachable as error:
            self._fail(lease, name, error)

    def _fail(self, lease: HostSet, name: str, error: Exception) -> None:
        if leases.reread(lease).cancelled:  # its release has cut the set-up short
            return
        if isinstance(error, NotLaunched | Refused):
            self._hopeless.add(name)
        trouble = f"{'cannot be reached: ' * isinstance(error, Unreachable)}{error}"
        self._listener.warn(f"{name} {trouble}")
        provider.record(lease, name, trouble)


def _in_background(work: Callable[..., _T], *arguments: object) -> Future[_T]:
    """Call a function on a thread that, unlike an executor's, does not hold up Ctrl-C."""
    future: Future[_T] = Future()

    def call() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
