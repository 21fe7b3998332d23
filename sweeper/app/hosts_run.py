"""`sweeper run` on SSH hosts: start or find the sweep, watch it, and start it again if its head dies."""

from collections.abc import Callable, Sequence
from typing import Protocol

from sweeper.app import rented
from sweeper.app.plan import Plan
from sweeper.app.regrid import regrid
from sweeper.app.rented_run import Project, watch
from sweeper.backends.remote.preflight import Upload
from sweeper.backends.ssh import choosing, provider, rejoining
from sweeper.backends.ssh.choosing import Survey
from sweeper.backends.ssh.launching import Launch
from sweeper.store import grids, leases, lock
from sweeper.store.journal import History
from sweeper.store.leases import Lease
from sweeper.store.remaining import remaining

_MOST_RESTARTS = 5


class View(rented.Listener, Protocol):
    def surveyed(self, found: Sequence[Survey]) -> None: ...

    def sending(self, upload: Upload) -> None: ...

    def set_up(self, lease: Lease) -> None: ...

    def watch(self, lease: Lease, following: Callable[[], bool]) -> None:
        """Show the sweep while it is being followed, or until the user detaches."""


def run(plan: Plan, view: View, retry_failed: bool) -> Lease | None:
    """Return the last lease, which is still open if the user has detached. None means that nothing was left."""
    project, lease, starts = Project(plan, free=True), None, 0
    if unsettled := leases.unsettled(plan.folder):
        was_over = unsettled[-1].ended or bool(unsettled[-1].released)
        lease = _attach(plan, project, unsettled[-1], view)
        if not lease.released or plan.mode != "hosts" or not (was_over or was_cut_off(lease)):
            return lease
    while not (left := remaining(plan.sweep, History(plan.folder), retry_failed)).is_over:
        found = choosing.survey(plan.sweep, plan.hosts)
        view.surveyed(found)
        usable = choosing.usable(plan.sweep, found, [one.run for one in left.to_do])
        view.sending(project.upload)
        lease = Launch(project.upload, plan.folder, project.code, view).start(found, usable, retry_failed)
        if not lease.cancelled:
            view.set_up(lease)
        lease, starts = _watch(lease, view), starts + 1
        if not was_cut_off(lease) or starts > _MOST_RESTARTS:
            return lease
        # A controller gives the failed runs their new try as it starts, and they get only one.
        retry_failed &= all(one.lease != lease.id for one in History(plan.folder).sessions.values())
    if not starts:
        with lock.held(plan.folder):
            grids.save(plan.folder, plan.sweep)
    return lease


def was_cut_off(lease: Lease) -> bool:
    """Return whether a lease is over because its head died or was restarted."""
    gone = lease.lost and bool(lease.why or not lease.ended)
    return bool(lease.released) and (gone or lease.why == leases.HEAD_DIED)


def _attach(plan: Plan, project: Project, lease: Lease, view: View) -> Lease:
    _ = project.code  # as it is now, for a new start
    if lease.ended or lease.released:
        view.say(f"Its last start on {lease.title} is over. Pulling the results.")
    else:
        view.say(f"It is already on {lease.title}; watching it. Ctrl-C leaves it running.")
        regrid(plan, view)
        if lease.launched and leases.is_ours(lease):
            rejoining.start(lease, provider.others(lease))
    return _watch(lease, view)


def _watch(lease: Lease, view: View) -> Lease:
    if (lease := watch(lease, view.say, view.watch)).released:
        rented.wind_up(lease, view)
    return lease
