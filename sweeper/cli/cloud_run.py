"""`sweeper run` on rented machines: agree to the price, rent, watch, and rent again if a spot machine goes."""

import sys
import textwrap
import time
from collections.abc import Callable

from rich.console import Console
from rich.filesize import decimal

from sweeper.app import preflight, start
from sweeper.app.outcome import exit_status
from sweeper.app.plan import Plan
from sweeper.app.preflight import Shipment
from sweeper.app.quote import Quote, budget_usd, quote
from sweeper.cli.cloud import Following, wind_up
from sweeper.cli.leases import billing_line
from sweeper.cli.live import Watcher
from sweeper.cli.run import Flags, nothing_left
from sweeper.cli.summary import summarize
from sweeper.cli.terminal import count, dollars, duration, say
from sweeper.errors import SweeperError, Unfinished
from sweeper.lease import budget
from sweeper.offers.clouds import TERMS
from sweeper.offers.work import work_left
from sweeper.providers.skypilot import SkyPilot
from sweeper.store import grids, leases, lock
from sweeper.store.leases import Lease
from sweeper.store.results import Results

_BASES = {"spec": "rough, from tflop", "scaled": "scaled from another card", "measured": "measured"}


def run(out: Console, plan: Plan, flags: Flags) -> int:
    folder, cloud = plan.folder, plan.sweep.settings.cloud
    try:
        if unsettled := leases.unsettled(folder):
            lease = unsettled[-1]
            agreed = _attach(out, plan, lease)
        elif work_left(plan.sweep, folder, flags.retry_failed).is_over:
            with lock.held(folder):
                grids.save(folder, plan.sweep)
            return nothing_left(out, plan)
        else:
            lease, agreed = _rent(out, plan, flags, agreed=False), True
        while (lease := _watch(out, lease, flags.detach)).released:
            wind_up(out, lease)
            if (
                not (lease.vanished and lease.heard and cloud and cloud.spot)
                or Results(folder).state == "finished"
            ):
                return _sum_up(out, lease)
            lease = _rent(out, plan, flags, agreed, lost=lease)
            agreed = True
        status = 0
    except KeyboardInterrupt:
        status = 130
    _say_detached(out, plan)
    return status


def _attach(out: Console, plan: Plan, lease: Lease) -> bool:
    """Whether the user has agreed to this very sweep before."""
    if lease.released:
        return False  # only its results are outstanding
    say(out, f"It is already on {lease.title}; watching it. Ctrl-C leaves it running.")
    saved = grids.load(plan.folder)
    same = (saved.runs, saved.settings.cloud) == (plan.sweep.runs, plan.sweep.settings.cloud)
    if not same:
        say(
            out,
            "It keeps the grid and budget that it was started with. Run this again when it ends, or stop it.",
            "yellow",
        )
    return same


def _rent(out: Console, plan: Plan, flags: Flags, agreed: bool, lost: Lease | None = None) -> Lease:
    sweep, folder, partial = plan.sweep, plan.folder, flags.partial or lost is not None
    budget_usd(sweep)
    shipment = preflight.check(sweep)
    quoted = quote(sweep, folder, flags.retry_failed, partial)
    place = ("cloud", "region", "zone", "instance", "spot")
    # Where a machine has just been taken away, the next one would be too.
    quoted.offers.sort(
        key=lambda offer: bool(lost and all(getattr(offer, key) == getattr(lost.offer, key) for key in place))
    )
    if not agreed:
        _show(out, shipment, quoted)
        confirm(f"Rent it, and spend at most {dollars(quoted.left_usd)}?", flags.yes)
    folder.create()
    with lock.held(folder):
        if leases.unsettled(folder):
            raise Unfinished(
                f"Another command has just rented a machine for {folder.name}. Run this again to watch it."
            )
        grids.save(folder, sweep)
        start.try_wandb(shipment, folder)
        say(out, "Keep this computer on until the machine is set up. Until then, Ctrl-C gives it back.")
        lease = start.start(
            shipment,
            folder,
            quoted.offers,
            quoted.budget_usd,
            SkyPilot(),
            lambda text: say(out, text),
            partial,
            flags.retry_failed,
        )
    waits = lease.results == leases.LAPTOP
    then = (
        "When it is done it waits, billing, until you pull."
        if waits
        else "It saves its results and releases itself."
    )
    if not lease.released:
        say(out, f"The sweep is on the machine, and this computer may sleep. {then}", "green")
    return lease


def _show(out: Console, shipment: Shipment, quoted: Quote) -> None:
    offer, others = quoted.offers[0], len(quoted.offers) - 1
    for text in (*shipment.warnings, *quoted.notes):
        say(out, text, "yellow")
    estimate = "unknown"
    if offer.est_usd is not None and offer.est_hours is not None:
        estimate = f"{dollars(offer.est_usd)} for {duration(offer.est_hours * 3600)} ({_BASES[offer.basis]})"
        estimate += ". The budget will run short" if offer.est_usd > quoted.left_usd else ""
    spent = f"{dollars(quoted.left_usd)}, what is left of " if quoted.spent_usd else ""
    lasts = duration(budget.seconds(quoted.left_usd, offer.usd_per_hour))
    waits = ": the machine waits, billing, until you pull or the budget ends" * (
        shipment.results == leases.LAPTOP
    )
    provider, dearest = TERMS[offer.cloud].title, max(one.usd_per_hour for one in quoted.offers)
    shape = f"{offer.shape}{' (spot)' * offer.spot}"
    rows = {
        "Offer": f"{shape} on {provider} in {offer.region}, ${offer.usd_per_hour:.2f} an hour",
        "Fallback": f"{count(others, 'more offer')}, at up to ${dearest:.2f} an hour, under the same cap"
        if others
        else "",
        "Estimate": estimate,
        "Cap": f"{spent}{dollars(quoted.budget_usd)}, which pays for {lasts}",
        "Upload": f"{count(len(shipment.files), 'file')}, {decimal(shipment.upload_bytes)}",
        "Results": f"{shipment.results}{waits}",
        "Credentials": ", ".join(
            [f"the key of the cloud it is rented from ({provider})", *shipment.credentials]
        ),
    }
    for name, text in rows.items():
        if text:
            say(
                out,
                textwrap.fill(
                    f"  {name:<12} {text}",
                    max(40, out.width),
                    subsequent_indent=" " * 15,
                    break_on_hyphens=False,
                ),
            )


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise SweeperError(
            "Nothing was rented: there is no terminal to ask on. To agree to this price, add --yes."
        )
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Unfinished("Nothing was rented.")


def _watch(out: Console, lease: Lease, detach: bool) -> Lease:
    """Until it is released, or with `detach` until its runs have started."""
    following = Following(lease, out)
    watcher = Watcher(out, lease.folder, _spending(lease))
    following.start()
    watcher.watch(lambda results: not following.is_alive() or (detach and bool(results.live.get("attempts"))))
    return lease if following.is_alive() else following.result()


def _spending(lease: Lease) -> Callable[[Results], str]:
    def line(results: Results) -> str:
        spent = sum(one.usd(time.time()) for one in results.leases)
        cap = results.settings["cloud"]["budget_usd"]
        return f"Spent {dollars(spent)} of {dollars(cap)} · {lease.title}, ${lease.usd_per_hour:.2f} an hour"

    return line


def _sum_up(out: Console, lease: Lease) -> int:
    results = Results(lease.folder)
    session = results.history.session
    ours = session is not None and session.lease == lease.id
    if session and ours and session.outcome == "error":
        raise SweeperError(session.message)
    if lease.reason != "stopped" and not (session and ours and session.outcome):
        say(out, f"The machine's logs, as far as they arrived, are in {lease.folder.leases}.")
    summarize(out, results, this_session=ours)
    if results.state == "finished" or (ours and not lease.why):
        return exit_status(results)
    return 3


def _say_detached(out: Console, plan: Plan) -> None:
    name, billing = plan.folder.name, [lease for lease in leases.unsettled(plan.folder) if not lease.released]
    for lease in billing:
        if lease.launched and not lease.cancelled:
            say(out, f"Detached. {billing_line(lease)}", "yellow")
            say(out, f"Watch: the same command   Look: sweeper status {name}   End it: sweeper stop {name}")
        else:
            say(out, f"{lease.title} may still be billing. Release it: sweeper down {name}", "bold red")
    if not billing:
        say(out, "Interrupted. Nothing is billing.")
