"""Pays for a fleet's leases in instalments from its funds. It has no clock or bucket of its own.

A machine's watchdog releases it before the money that it holds is spent. So its timer is moved on only after it has
been granted more, and is moved back before it gives any up. tests/fleet/simulator.py runs this code under faults.
"""

from typing import Protocol

from sweeper.offer import Offer
from sweeper.offers import budget
from sweeper.store.funds import Funds
from sweeper.store.remote.lease import FleetTerms, Lease

# A machine keeps between these two times paid for, besides what it needs to stop and be released. That is how long
# it can wait for a bucket that is away, and how much a lost one can keep from the others.
LEAST_AHEAD_S, MOST_AHEAD_S = 600.0, 900.0
_SLACK_S = 60.0
_ROUNDING_S = 60.0  # most providers bill each minute that has begun


def first(funds: Funds, fleet: FleetTerms, lease_id: str, offer: Offer, setting_up_s: float) -> float:
    """Have a new lease hold the money for its set-up, and return how many seconds that pays for, or 0 if too few."""
    share_s = budget.seconds(fleet.usd, max(fleet.usd_per_hour, offer.usd_per_hour))
    wanted = offer.usd_to_start + (setting_up_s + LEAST_AHEAD_S) / 3600 * offer.usd_per_hour
    granted = funds.hold(lease_id, min(wanted, share_s / 3600 * offer.usd_per_hour))
    if (seconds := budget.seconds(granted - offer.usd_to_start, offer.usd_per_hour)) >= budget.LEAST_S:
        return seconds
    funds.close(lease_id, 0.0)
    return 0.0


def settle(funds: Funds, lease: Lease) -> None:
    """Free what a released lease has provably not spent. A lost one's last traffic is not known."""
    assert lease.released
    if not lease.start:
        funds.close(lease.id, 0.0)
    elif (
        lease.machine.left
        or not lease.launched
        or not (lease.offer.usd_per_gb_out or lease.offer.usd_per_gb_in)
    ):
        metered_usd = lease.metered_usd(lease.machine.usage)
        funds.close(lease.id, lease.usd_until(lease.released + _ROUNDING_S) + metered_usd)


class Timer(Protocol):
    """Is a machine's watchdog. It releases the machine `budget.RELEASE_S` before `limit`."""

    limit: float


class Allowance:
    """Draws the instalments of the machine that it runs on."""

    def __init__(self, lease: Lease, funds: Funds, timer: Timer) -> None:
        self._lease, self._funds, self._timer = lease, funds, timer

    def renew(self, ahead_s: float) -> None:
        """Draw or give back money, given how long the runs could go on with what is held now."""
        if not LEAST_AHEAD_S <= ahead_s <= MOST_AHEAD_S + _SLACK_S:
            self._hold_until(self._timer.limit + MOST_AHEAD_S - ahead_s)

    def give_back(self, ahead_s: float) -> None:
        """Give up the time that the runs could go on for. What was kept back for stopping them covers the release."""
        self._hold_until(self._timer.limit - max(0.0, ahead_s))

    def _hold_until(self, limit: float) -> None:
        self._timer.limit = min(self._timer.limit, limit)
        granted = self._funds.hold(self._lease.id, self._lease.usd_until(limit))
        self._timer.limit = min(limit, self._lease.lasts_until(granted))
