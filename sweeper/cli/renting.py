"""Shows the price, the progress and the end of `sweeper run` on rented machines."""

import time
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.filesize import decimal

from sweeper.backends.cloud import budget
from sweeper.backends.cloud.quote import Quote
from sweeper.backends.remote.preflight import Upload
from sweeper.cli import terminal
from sweeper.cli.billing import LeaseLines, billing_line, fleet_billing_line, fleet_line
from sweeper.cli.live import Watcher
from sweeper.cli.summary import summarize
from sweeper.cli.terminal import say
from sweeper.errors import SweeperError
from sweeper.formatting import count, dollars, duration, span
from sweeper.model import Outcome
from sweeper.offer import BASES, Fleet, Offer
from sweeper.offers.clouds import TERMS
from sweeper.store import leases
from sweeper.store.folder import Folder
from sweeper.store.leases import Ending, Lease
from sweeper.store.results import Results


class RentedView(LeaseLines):
    def __init__(self, out: Console, yes: bool, detach: bool) -> None:
        super().__init__(out)
        self._yes, self._detach = yes, detach

    def confirm(self, upload: Upload, quoted: Quote) -> None:
        show_price(self._out, upload, quoted)
        what = "them" if isinstance(quoted.offers[0], Fleet) else "it"
        terminal.confirm(f"Rent {what}, and spend at most {dollars(quoted.left_usd)}?", self._yes)

    def set_up(self, lease: Lease) -> None:
        if not lease.ready:
            self.alarm(
                f"{lease.id} cannot be reached, and has not shown that it can release itself. Keep this computer on. "
                f"To release it: sweeper down {lease.folder.name} --discard"
            )
            return
        waits = lease.results == leases.LAPTOP
        then = (
            "When it is done it waits, billing, until you pull."
            if waits
            else "It saves its results and releases itself."
        )
        say(self._out, f"The sweep is on the machine, and this computer may sleep. {then}", "green")
        self._warn_of_key(lease)

    def _warn_of_key(self, lease: Lease) -> None:
        if lease.offer.cloud == "runpod" and lease.proof == "account-key":
            text = "RunPod refuses this pod's own key. If the pod restarts, it loses your key with its disk, "
            say(self._out, f"{text}and bills until your next sweeper command on this sweep.", "yellow")

    def fleet_set_up(self, ready: Sequence[Lease], planned: int) -> None:
        if unproven := [lease for lease in ready if not lease.ready and not lease.heard]:
            for lease in unproven:
                self.set_up(lease)
            return
        machines = (
            count(planned, "machine") if len(ready) == planned else f"{len(ready)} of {planned} machines"
        )
        text = f"The sweep is on {machines}, and this computer may sleep. Each saves its results and releases itself."
        say(self._out, text, "green")
        for lease in ready:
            self._warn_of_key(lease)

    def watch(self, lease: Lease, following: Callable[[], bool]) -> None:
        def footer(results: Results) -> str:
            return f"{_spending(results)} · {lease.title}, ${lease.usd_per_hour:.2f} an hour"

        Watcher(self._out, lease.folder, footer).watch(
            lambda results: not following() or (self._detach and bool(results.live.get("attempts")))
        )

    def watch_fleet(self, folder: Folder, is_set_up: Callable[[], bool], going: Callable[[], bool]) -> None:
        def footer(results: Results) -> str:
            billing = [lease for lease in results.leases if not lease.released]
            price = sum(lease.usd_per_hour for lease in billing)
            lines = [f"{_spending(results)} · {count(len(billing), 'machine')}, ${price:.2f} an hour"]
            return "\n".join([*lines, *(f"  {fleet_line(lease, results)}" for lease in billing)])

        Watcher(self._out, folder, footer).watch(
            lambda results: (
                not going() or (self._detach and is_set_up() and bool(results.live.get("attempts")))
            )
        )


def _spending(results: Results) -> str:
    spent, cloud = sum(one.usd(time.time()) for one in results.leases), results.settings["cloud"]
    return f"Spent {dollars(spent)} of {dollars(cloud['budget_usd'] if cloud else 0.0)}"


def show_price(out: Console, upload: Upload, quoted: Quote, estimate: str = "unknown") -> None:
    offer = quoted.offers[0]
    others = quoted.spares if isinstance(offer, Fleet) else quoted.offers[1:]
    for text in (*upload.warnings, *quoted.notes):
        say(out, text, "yellow")
    if offer.est_usd is not None and offer.est_hours is not None:
        estimate = f"{dollars(offer.est_usd)} for {duration(offer.est_hours * 3600)} ({BASES[offer.basis]})"
        if offer.est_usd_low and offer.est_usd_high:
            estimate += f"; its range is {span(dollars(offer.est_usd_low), dollars(offer.est_usd_high))}"
        if (offer.cautious_usd or 0.0) > quoted.left_usd:
            estimate += f". The budget {'will' if offer.est_usd > quoted.left_usd else 'may'} run short"
    spent = f"{dollars(quoted.left_usd)}, what is left of " if quoted.spent_usd else ""
    lasts = duration(budget.seconds(quoted.left_usd, offer.usd_per_hour))
    waits = ": the machine waits, billing, until you pull or the budget ends" * (
        upload.results == leases.LAPTOP
    )
    provider = ", ".join(TERMS[cloud].title for cloud in sorted(offer.clouds))
    dearest = max((one.usd_per_hour for one in others), default=0.0)
    fallback = f"{count(len(others), 'more offer')}, at up to ${dearest:.2f} an hour, under the same cap"
    own = (
        "the instance's role on AWS"
        if offer.cloud == "aws"
        else f"the key of the cloud it is rented from ({provider})"
    )
    if isinstance(offer, Fleet):
        own = f"each machine gets only its own cloud's key or role ({provider})"
        lines = [f"a {offer.shape}, ${offer.usd_per_hour:.2f} an hour", *map(_offer_line, offer.leases)]
    else:
        lines = [_offer_line(offer)]
    rows = [
        *zip(["Offer", *[""] * len(lines)], lines, strict=False),
        ("Fallback", fallback if others else ""),
        ("Estimate", estimate),
        ("Cap", f"{spent}{dollars(quoted.budget_usd)}, which pays for {lasts}"),
        ("Upload", f"{count(len(upload.files), 'file')}, {decimal(upload.upload_bytes)}"),
        ("Results", f"{upload.results}{waits}"),
        ("Credentials", ", ".join([own, *upload.credentials])),
    ]
    terminal.labelled(out, rows)


def _offer_line(offer: Offer) -> str:
    place = f"{TERMS[offer.cloud].title} in {offer.region}"
    return f"{offer.shape}{' (spot)' * offer.spot} on {place}, ${offer.usd_per_hour:.2f} an hour"


def sum_up(out: Console, lease: Lease) -> int:
    """Print the summary of a sweep whose last lease is released, and return the exit status."""
    results = Results(lease.folder)
    session = results.session if lease.fleet else results.history.session
    ours = session is not None and (
        session.start == lease.fleet.start if lease.fleet else session.lease == lease.id
    )
    if session and ours and session.outcome == Outcome.ERROR:
        raise SweeperError(session.message)
    if lease.reason != Ending.STOPPED and not (session and ours and session.outcome):
        say(out, f"The machine's logs, as far as they arrived, are in {lease.folder.leases}.")
    summarize(out, results, this_session=ours)
    return results.exit_status if results.state == "finished" or (ours and not lease.why) else 3


def say_detached(out: Console, folder: Folder) -> None:
    name, billing = folder.name, [lease for lease in leases.unsettled(folder) if not lease.released]
    working = [lease for lease in billing if (lease.ready or lease.heard) and not lease.cancelled]
    if working:
        say(
            out,
            f"Detached. {fleet_billing_line(working) if working[0].fleet else billing_line(working[0])}",
            "yellow",
        )
        say(out, f"Watch: the same command   Look: sweeper status {name}   End it: sweeper stop {name}")
    for lease in (lease for lease in billing if lease not in working):
        say(out, f"{lease.title} may still be billing. Release it: sweeper down {name}", "bold red")
    if not billing:
        say(out, "Interrupted. Nothing is billing.")
