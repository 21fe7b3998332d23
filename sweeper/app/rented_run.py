"""`sweeper run` on rented machines: agree to the price, rent, watch, and rent again if a spot machine is lost."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from sweeper.app import changes, rented
from sweeper.app.plan import Plan
from sweeper.app.regrid import regrid
from sweeper.backends.cloud import fleet_run
from sweeper.backends.cloud.quote import Quote, budget_usd, quote
from sweeper.backends.cloud.rent import Say
from sweeper.backends.cloud.rental import Rental
from sweeper.backends.remote import follow, preflight
from sweeper.backends.remote.follow import Follower
from sweeper.backends.remote.preflight import Upload
from sweeper.errors import Unfinished
from sweeper.model import Outcome
from sweeper.offer import Fleet
from sweeper.store import grids, leases, lock
from sweeper.store.journal import History
from sweeper.store.leases import FleetTerms, Lease
from sweeper.store.remaining import remaining
from sweeper.store.sharing.starts import Start
from sweeper.worker import workers


class View(fleet_run.View, Protocol):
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
        if lease.fleet:
            lease = _attend(plan, project, unsettled, view, agreed and plan.mode == "cloud")
    elif _is_over(plan, retry_failed):
        with lock.held(plan.folder):
            grids.save(plan.folder, plan.sweep)
        return None
    else:
        lease, agreed = _rent(plan, project, view, retry_failed, partial, ask=True), True
    while (lease := lease if lease.fleet else watch(lease, view.say, view.watch)).released:
        if lease.fleet:  # each of its leases was announced as it went
            rented.write_report(plan.folder)
        else:
            rented.wind_up(lease, view)
        # A controller gives the failed runs their new try as it starts, and they get only one.
        retry_failed &= not any(
            session.lease == lease.id for session in History(plan.folder).sessions.values()
        )
        cloud = plan.sweep.settings.cloud
        lost = lease.vanished and lease.heard and cloud and cloud.spot
        if lease.fleet and not _was_only_lost(plan, lease.fleet):
            break
        if not lost or plan.mode != "cloud" or _is_over(plan, retry_failed):
            break
        lease, agreed = (
            _rent(plan, project, view, retry_failed, partial=True, ask=not agreed, lost=lease),
            True,
        )
    return lease


def _attend(plan: Plan, project: Project, unsettled: list[Lease], view: View, may_rent: bool) -> Lease:
    def rental(start: Start) -> Rental:
        return Rental(project.upload, plan.folder, [], budget_usd(plan.sweep), code=start.code)

    fleet_run.attach(plan.sweep, unsettled, view, rental if may_rent else None)
    return _last_of(plan, unsettled[-1].fleet)


def _was_only_lost(plan: Plan, fleet: FleetTerms) -> bool:
    """Say whether a fleet has ended for no other reason than that machines were taken from it."""
    own = [one for one in History(plan.folder).sessions.values() if one.start == fleet.start]
    ended_well = all(one.outcome in (None, Outcome.FINISHED) for one in own)
    return ended_well and not workers.is_stopped(plan.folder, fleet.start)


def _last_of(plan: Plan, fleet: FleetTerms | None) -> Lease:
    """Return the lease that stands for a fleet: one that is open, or else one that was lost, or the last to work."""
    assert fleet
    ours = leases.of_fleet(plan.folder, fleet)
    if not ours:
        raise Unfinished("No machine was rented.")
    if all(lease.released for lease in ours) and not all(lease.collected for lease in ours):
        ours = [follow.collect(lease) for lease in ours]
    return max(
        ours, key=lambda lease: (not lease.released, bool(lease.heard), lease.vanished, lease.heard or 0.0)
    )


def _is_over(plan: Plan, retry_failed: bool) -> bool:
    return remaining(plan.sweep, History(plan.folder), retry_failed).is_over


def _attach(plan: Plan, lease: Lease, view: View) -> bool:
    """Say that the sweep is on a machine already. Return whether the user has agreed to this very sweep."""
    billing = [one for one in leases.unsettled(plan.folder) if not one.released]
    if not billing:
        return False  # only its results are outstanding
    view.say(
        f"It is already on {'a fleet' if lease.fleet else lease.title}; watching it. Ctrl-C leaves it running."
    )
    if not all(one.ended for one in billing):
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
    quoted = quote(plan.sweep, plan.folder, retry_failed, partial, fleets=True)
    if isinstance(quoted.offers[0], Fleet) and (why := preflight.why_no_fleet(upload)):
        view.warn(why)
        quoted = quote(plan.sweep, plan.folder, retry_failed, partial)
    if not isinstance(quoted.offers[0], Fleet):
        quoted = replace(quoted, offers=[one for one in quoted.offers if not isinstance(one, Fleet)])
    # Where a machine has just been taken away, the next one would be too.
    if lost and not isinstance(quoted.offers[0], Fleet):
        place = lost.offer.kind, lost.offer.region, lost.offer.zone
        quoted = replace(
            quoted, offers=sorted(quoted.offers, key=lambda one: (one.kind, one.region, one.zone) == place)
        )
    if ask:
        view.confirm(upload, quoted)
    rental = Rental(
        upload, plan.folder, quoted.offers, quoted.budget_usd, partial, retry_failed, project.code
    )
    if isinstance(fleet := quoted.offers[0], Fleet):
        view.say("Keep this computer on until the machines are set up. Ctrl-C gives back those that are not.")
        return _last_of(plan, fleet_run.start(rental, fleet, quoted.spares, view))
    view.say("Keep this computer on until the machine is set up. Until then, Ctrl-C gives it back.")
    if not (lease := rental.start(rented.provider, view.say)).released:
        view.set_up(lease)
    return lease


def watch(lease: Lease, say: Say, show: Callable[[Lease, Callable[[], bool]], None]) -> Lease:
    """Follow a lease for as long as `show` takes, and return it as it then stands."""
    follower = Follower(lease, rented.provider_of(lease, gives_up=True), say)
    follower.start()
    show(lease, follower.is_alive)
    return lease if follower.is_alive() else follower.result()
