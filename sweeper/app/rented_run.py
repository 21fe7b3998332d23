"""`sweeper run` on rented machines: agree to the price, rent, watch, and rent again if a spot machine is lost."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from sweeper.app import changes, preflight, rented
from sweeper.app.plan import Plan
from sweeper.app.preflight import Upload
from sweeper.app.quote import Quote, budget_usd, quote
from sweeper.app.regrid import regrid
from sweeper.app.rental import Rental
from sweeper.lease.follow import Follower
from sweeper.lease.rent import Say
from sweeper.store import grids, leases, lock
from sweeper.store.journal import History
from sweeper.store.leases import Lease
from sweeper.store.remaining import remaining


class View(rented.Listener, Protocol):
    def confirm(self, upload: Upload, quoted: Quote) -> None:
        """Show the price, and raise unless the user agrees to it."""

    def set_up(self, lease: Lease) -> None:
        """Say whether the laptop may sleep now."""

    def watch(self, lease: Lease, following: Callable[[], bool]) -> None:
        """Show the sweep while it is being followed, or until the user detaches."""


class Project:
    """Holds the project as this command found it, so that a replacement machine gets what the first one got."""

    def __init__(self, plan: Plan, free: bool = False) -> None:
        self._plan, self._free = plan, free

    @cached_property
    def upload(self) -> Upload:
        return preflight.check(self._plan.sweep, free=self._free)

    @cached_property
    def code(self) -> str:
        return changes.store_code(self._plan.sweep, self._plan.folder)


def run(plan: Plan, view: View, retry_failed: bool, partial: bool) -> Lease | None:
    """Return the last lease, which is still open if the user has detached. None means that nothing was left."""
    project = Project(plan)
    if unsettled := leases.unsettled(plan.folder):
        lease, _ = unsettled[-1], project.code
        agreed = _attach(plan, lease, view)
    elif _is_over(plan, retry_failed):
        with lock.held(plan.folder):
            grids.save(plan.folder, plan.sweep)
        return None
    else:
        lease, agreed = _rent(plan, project, view, retry_failed, partial, ask=True), True
    while (lease := watch(lease, view.say, view.watch)).released:
        rented.wind_up(lease, view)
        # A controller gives the failed runs their new try as it starts, and they get only one.
        retry_failed &= not any(
            session.lease == lease.id for session in History(plan.folder).sessions.values()
        )
        cloud = plan.sweep.settings.cloud
        lost = lease.vanished and lease.heard and cloud and cloud.spot
        if not lost or plan.mode != "cloud" or _is_over(plan, retry_failed):
            break
        lease, agreed = (
            _rent(plan, project, view, retry_failed, partial=True, ask=not agreed, lost=lease),
            True,
        )
    return lease


def _is_over(plan: Plan, retry_failed: bool) -> bool:
    return remaining(plan.sweep, History(plan.folder), retry_failed).is_over


def _attach(plan: Plan, lease: Lease, view: View) -> bool:
    """Say that the sweep is on a machine already. Return whether the user has agreed to this very sweep."""
    if lease.released:
        return False  # only its results are outstanding
    view.say(f"It is already on {lease.title}; watching it. Ctrl-C leaves it running.")
    if not lease.ended:
        regrid(plan, view)
    saved = grids.load(plan.folder)
    return (saved.runs, saved.settings.cloud) == (plan.sweep.runs, plan.sweep.settings.cloud)


def _rent(
    plan: Plan,
    project: Project,
    view: View,
    retry_failed: bool,
    partial: bool,
    ask: bool,
    lost: Lease | None = None,
) -> Lease:
    budget_usd(plan.sweep)
    upload = project.upload
    quoted = quote(plan.sweep, plan.folder, retry_failed, partial)
    if lost:  # where a machine has just been taken away, the next one would be too
        place = lost.offer.kind, lost.offer.region, lost.offer.zone
        quoted = replace(
            quoted, offers=sorted(quoted.offers, key=lambda one: (one.kind, one.region, one.zone) == place)
        )
    if ask:
        view.confirm(upload, quoted)
    view.say("Keep this computer on until the machine is set up. Until then, Ctrl-C gives it back.")
    rental = Rental(
        upload, plan.folder, quoted.offers, quoted.budget_usd, partial, retry_failed, project.code
    )
    if not (lease := rental.start(rented.provider, view.say)).released:
        view.set_up(lease)
    return lease


def watch(lease: Lease, say: Say, show: Callable[[Lease, Callable[[], bool]], None]) -> Lease:
    """Follow a lease for as long as `show` takes, and return it as it then stands."""
    follower = Follower(lease, rented.provider_of(lease, gives_up=True), say)
    follower.start()
    show(lease, follower.is_alive)
    return lease if follower.is_alive() else follower.result()
