"""Every machine that the clouds list, from their catalogs and from Vast's live search."""

import threading
import time
from dataclasses import dataclass, field

from sweeper.lease import bad_hosts
from sweeper.offer import Offer, Rejection
from sweeper.offers import catalog, prices
from sweeper.offers.clouds import TERMS
from sweeper.offers.needs import Needs
from sweeper.providers.vast import marketplace
from sweeper.providers.vast.api import VastError

_LIVE_PATIENCE_S = 12.0  # with the import of Vast's SDK


@dataclass
class Listings:
    offers: list[Offer] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    price_age_s: dict[str, float] = field(default_factory=dict)


def gather(needs: Needs, set_up: frozenset[str]) -> Listings:
    clouds = [cloud for cloud in dict.fromkeys(needs.limits.clouds or TERMS) if needs.gpus or cloud != "vast"]
    outcome: list[list[Offer] | Exception] = []
    live = threading.Thread(target=_search, args=(needs, outcome), daemon=True)
    deadline = time.monotonic() + _LIVE_PATIENCE_S
    if searching := "vast" in clouds and "vast" in set_up:
        live.start()
    catalogs = prices.catalogs(clouds)

    listings = Listings()
    if searching:
        live.join(max(0.0, deadline - time.monotonic()))
        found = outcome[0] if outcome else VastError("Vast did not answer in time")
        if isinstance(found, VastError):
            listings.notes.append(f"No Vast host can be rented for now. {found}.")
        elif isinstance(found, Exception):
            raise found
        else:
            _add_live(listings, found)
            clouds.remove("vast")
    for cloud in clouds:
        if cloud in catalogs:
            _add_catalog(listings, catalogs[cloud], needs)
    if missing := [TERMS[cloud].title for cloud in clouds if cloud not in catalogs]:
        listings.notes.append(
            f"No prices could be fetched (is this machine offline?) for {', '.join(missing)}."
        )
    if stale := [TERMS[cloud].title for cloud in clouds if cloud in catalogs and catalogs[cloud].stale]:
        listings.notes.append(f"Newer prices could not be fetched for {', '.join(stale)}.")
    return listings


def _search(needs: Needs, outcome: list[list[Offer] | Exception]) -> None:
    try:
        outcome.append(marketplace.search(needs))
    except Exception as error:  # handed to the thread that waits
        outcome.append(error)


def _add_live(listings: Listings, offers: list[Offer]) -> None:
    listings.price_age_s["vast"] = 0.0
    avoided = bad_hosts.avoided()
    for offer in offers:
        if offer.host and (reason := avoided.get(offer.host.machine_id)):
            listings.rejected.append(Rejection(offer, f"this host is being avoided: {reason}"))
        else:
            listings.offers.append(offer)
    if not offers:
        listings.notes.append("No Vast host meets the sweep's needs and limits right now.")


def _add_catalog(listings: Listings, file: prices.Catalog, needs: Needs) -> None:
    try:
        offers = catalog.offers(file.cloud, file.data, bool(needs.gpus), needs.limits.spot, needs.disk_gib)
    except catalog.Unreadable as error:
        listings.notes.append(f"Skipped {file.path}: {error}. Delete it, and it will be fetched again.")
        return
    if needs.gpus and not offers:
        listings.notes.append(f"Skipped {file.path}: it gives no price for a machine with GPUs.")
        return
    listings.offers += offers
    listings.price_age_s[file.cloud] = file.age_s
    if file.cloud == "vast":
        listings.notes.append(
            "Vast's rows are past prices, without disk or traffic. With a key, it is searched live."
        )
