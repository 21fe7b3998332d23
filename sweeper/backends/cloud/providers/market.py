"""Gathers every machine that the clouds list, from their catalogs and, where there is a key, their own APIs."""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from sweeper.offer import Offer
from sweeper.offers import bad_hosts, catalog, prices
from sweeper.offers.clouds import TERMS
from sweeper.offers.needs import Needs
from sweeper.offers.ranking import Rejection

_LOOKING_S, _RENTING_S = 8.0, 75.0  # how long to wait for a rate limit, for `plan` and for `run`
_LIVE = ("lambda", "runpod", "vast")


@dataclass
class Listings:
    offers: list[Offer] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    price_age_s: dict[str, float] = field(default_factory=dict)
    unusable: set[str] = field(default_factory=set)


def gather(needs: Needs, set_up: frozenset[str], to_rent: bool) -> Listings:
    """Return what the clouds list. With `to_rent`, each key is checked, and a rate limit is waited out."""
    clouds = [cloud for cloud in dict.fromkeys(needs.limits.clouds or TERMS) if needs.gpus or cloud != "vast"]
    catalogs, by_cloud = prices.catalogs(clouds), {cloud: Listings() for cloud in clouds}
    for cloud, file in catalogs.items():
        by_cloud[cloud] = _from_catalog(file, needs)
    patience_s = _RENTING_S if to_rent else _LOOKING_S
    asked: dict[str, Future[Listings]] = {
        cloud: Future() for cloud in clouds if cloud in set_up and cloud in _LIVE
    }
    for cloud, answer in asked.items():
        # A daemon, because nothing can interrupt a name look-up that hangs.
        question = (answer, cloud, by_cloud[cloud], needs, to_rent, patience_s)
        threading.Thread(target=_answer, args=question, daemon=True).start()
    give_up = time.monotonic() + 1.5 * patience_s
    for cloud, answer in asked.items():
        try:
            by_cloud[cloud] = answer.result(max(0.0, give_up - time.monotonic()))
        except TimeoutError:
            by_cloud[cloud] = _without_stock(cloud, by_cloud[cloud], needs, "It did not answer in time")

    whole = Listings()
    for part in by_cloud.values():
        whole.offers += part.offers
        whole.rejected += part.rejected
        whole.notes += part.notes
        whole.price_age_s |= part.price_age_s
        whole.unusable |= part.unusable
    past = [cloud for cloud in clouds if whole.price_age_s.get(cloud) != 0]
    if missing := [TERMS[cloud].title for cloud in past if cloud not in catalogs]:
        whole.notes.append(f"No prices could be fetched (is this machine offline?) for {', '.join(missing)}.")
    if stale := [TERMS[cloud].title for cloud in past if cloud in catalogs and catalogs[cloud].stale]:
        whole.notes.append(f"Newer prices could not be fetched for {', '.join(stale)}.")
    return whole


def _answer(
    answer: Future[Listings], cloud: str, listed: Listings, needs: Needs, to_rent: bool, patience_s: float
) -> None:
    try:
        answer.set_result(_from_api(cloud, listed, needs, to_rent, patience_s))
    except Exception as error:
        answer.set_exception(error)


def _from_api(cloud: str, listed: Listings, needs: Needs, to_rent: bool, patience_s: float) -> Listings:
    from sweeper.backends.cloud.providers.direct import (
        APIS,  # only a user with a key pays for importing `requests`
    )
    from sweeper.backends.cloud.providers.rest import ApiError

    try:
        api = APIS[cloud](patience_s=patience_s)
        if to_rent:
            api.check_key()
        offers = api.in_stock(listed.offers, needs)
    except ApiError as error:
        return _without_stock(cloud, listed, needs, str(error), refused=error.status in (401, 403))
    if offers is None:
        return listed
    live, avoided = Listings(price_age_s={cloud: 0.0}), bad_hosts.avoided()
    for offer in offers:
        if offer.host and (reason := avoided.get(offer.host.machine_id)):
            live.rejected.append(Rejection(offer, f"this host is being avoided: {reason}"))
        else:
            live.offers.append(offer)
    if cloud != "vast":  # its catalog has no particular machines
        stocked = {offer.instance for offer in offers}
        sold_out = {offer.instance: offer for offer in listed.offers if offer.instance not in stocked}
        live.rejected += [Rejection(offer, "sold out") for offer in sold_out.values()]
    if not offers:
        live.notes.append(
            f"{TERMS[cloud].title} has no machine that meets the sweep's needs and limits right now."
        )
    return live


def _without_stock(cloud: str, listed: Listings, needs: Needs, why: str, refused: bool = False) -> Listings:
    """Fall back on the catalog. A row of Lambda's is enough to rent by, and the others' rows are not."""
    title = TERMS[cloud].title
    if refused or (cloud != "lambda" and needs.gpus):
        note, unusable = f"Nothing can be rented on {title} for now. {why}.", {cloud}
    else:
        note, unusable = f"{title}'s stock is not known. {why}.", set()
    return Listings(listed.offers, [], [note, *listed.notes], listed.price_age_s, unusable)


def _from_catalog(file: prices.Catalog, needs: Needs) -> Listings:
    try:
        offers = catalog.offers(file.cloud, file.data, bool(needs.gpus), needs.limits.spot, needs.disk_gib)
    except catalog.Unreadable as error:
        return Listings(notes=[f"Skipped {file.path}: {error}. Delete it, and it will be fetched again."])
    if needs.gpus and not offers:
        return Listings(notes=[f"Skipped {file.path}: it gives no price for a machine with GPUs."])
    notes = ["Vast's rows are past prices, without disk or traffic. With a key, it is searched live."]
    return Listings(offers, [], notes * (file.cloud == "vast"), {file.cloud: file.age_s})
