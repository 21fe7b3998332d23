"""Renting exactly one Vast offer, at no more than its price, or leaving nothing behind."""

import shlex
import time
from contextlib import suppress
from dataclasses import dataclass

from sweeper.lease import node_paths
from sweeper.offer import Offer
from sweeper.providers.vast import marketplace
from sweeper.providers.vast.api import Row, Vast, VastError

REGION = "anywhere"  # what SkyPilot is told: an offer's id already says where it is
_POLL_S = 5.0  # Vast limits the rate of each kind of request
_ROUNDING_USD = 1e-4
DEAD = ("exited", "stopped", "offline")


@dataclass
class NotRented(Exception):
    reason: str
    avoid_days: float = 0  # 0: the host is not to blame
    of_account: bool = False  # no other offer would fare better

    def __str__(self) -> str:
        return self.reason


def rent(
    vast: Vast,
    offer: Offer,
    label: str,
    boot_s: float,
    public_key: str,
    image: str,
    unclaimed_s: float,
) -> int:
    """The id of a running instance. Asked twice under one label, it rents once.

    The instance destroys itself if its fuse has not been lit `unclaimed_s` after it started.
    """
    assert offer.host
    try:
        if not vast.instances(label):
            _check_listing(vast, offer)
            try:
                vast.create(
                    int(offer.instance),
                    label=label,
                    image=image,
                    disk=offer.disk_gib,
                    price=offer.host.bid_usd_per_hour,
                    cancel_unavail=True,  # or a losing bid leaves a stopped instance, billing for its disk
                    onstart_cmd=f"{_let_in(public_key)}; {_guard(vast.url, unclaimed_s)}",
                )
            except VastError as error:
                # The SDK repeats a request whose answer was lost, and then finds the offer taken: by us.
                if not vast.instances(label):
                    gone = error.status in (404, 410)
                    raise (NotRented("its offer was gone", 1) if gone else error) from None
        return _wait_for_boot(vast, offer, label, boot_s)
    except BaseException as error:
        with suppress(VastError):  # the lease's own release checks, and tries again
            release(vast, label)
        if isinstance(error, VastError):
            of_account = error.status in (401, 402) or "credit" in str(error)
            raise NotRented(str(error), of_account=of_account) from None
        raise


def release(vast: Vast, label: str) -> None:
    for instance in vast.instances(label):
        vast.destroy(instance["id"])


def _let_in(public_key: str) -> str:
    """A team's account cannot hold SSH keys, and Vast's images put every login into tmux."""
    add_key = f"printf '\\n%s\\n' {shlex.quote(public_key.strip())} >> ~/.ssh/authorized_keys"
    return f"touch ~/.no_auto_tmux; mkdir -p -m 700 ~/.ssh; {add_key}; chmod 600 ~/.ssh/authorized_keys"


def _guard(url: str, unclaimed_s: float) -> str:
    """Vast runs this at every start: also when an instance that was outbid wins again, with nobody watching.

    It gives each container its id, and a key that is good for that instance alone.
    """
    base, instance = f"~/{node_paths.BASE}", f"{shlex.quote(url)}/api/v0/instances/$CONTAINER_ID/"
    destroy = f'echo "Authorization: Bearer $CONTAINER_API_KEY" | curl -sf -m 30 -X DELETE -H @- {instance}'
    watch = f"sleep {unclaimed_s:.0f}; until [ -e {base}/fuse.lock ] || {destroy}; do sleep 10; done"
    return (
        f"if [ -e {base}/fuse.terms ]; then bash {base}/fuse.sh wake; "
        f"else setsid -f bash -c {shlex.quote(watch)} >/dev/null 2>&1 </dev/null; fi"
    )


def _listing(vast: Vast, shown: Offer, machine_id: int) -> tuple[Row, Offer]:
    # One filter may miss an offer that is still there: a search shows one of a machine's equal offers.
    for key, value in (("id", int(shown.instance)), ("machine_id", machine_id)):
        for row in vast.search({key: {"eq": value}}, shown.spot, shown.disk_gib):
            now = marketplace.offer_from(row, shown.spot, shown.disk_gib)
            if now and now.instance == shown.instance:
                return row, now
    raise NotRented("its offer was gone", 1)


def _check_listing(vast: Vast, shown: Offer) -> None:
    """Renting takes no highest price, so look once more just before."""
    assert shown.host
    row, now = _listing(vast, shown, shown.host.machine_id)
    assert now.host
    if (now.card, now.gpus, now.gpu_memory_gib) != (shown.card, shown.gpus, shown.gpu_memory_gib):
        raise NotRented(f"its offer became one of {now.shape} with {now.gpu_memory_gib:g} GiB", 1)
    if now.usd_per_gb_out > shown.usd_per_gb_out or now.host.usd_per_gb_in > shown.host.usd_per_gb_in:
        raise NotRented("its price for traffic rose", 1)
    bid = shown.host.bid_usd_per_hour
    if bid and marketplace.number(row, "min_bid") > bid:
        raise NotRented("its lowest bid rose above ours", 1)
    _check_price(
        bid + marketplace.disk_usd_per_hour(row, shown.disk_gib) if bid else now.usd_per_hour, shown, 1
    )


def _check_price(usd_per_hour: float, shown: Offer, avoid_days: float) -> None:
    if usd_per_hour > shown.usd_per_hour + _ROUNDING_USD:
        raise NotRented(
            f"its price rose from ${shown.usd_per_hour:.3f} to ${usd_per_hour:.3f} an hour", avoid_days
        )


def _wait_for_boot(vast: Vast, offer: Offer, label: str, boot_s: float) -> int:
    give_up = time.monotonic() + boot_s
    blamed = NotRented("Vast did not list the new instance")
    while True:
        try:
            found = vast.instances(label)
        except VastError as error:
            found, blamed = [], NotRented(str(error))
        for spare in found[1:]:
            vast.destroy(spare["id"])
        if found:
            if _is_ready(found[0], offer):
                return int(found[0]["id"])
            blamed = NotRented(f"it did not boot within {boot_s / 60:.3g} minutes", 30)
        if time.monotonic() >= give_up:
            raise blamed
        time.sleep(_POLL_S)


def _is_ready(instance: Row, offer: Offer) -> bool:
    _check_price(marketplace.number(instance, "dph_total"), offer, 30)
    status = instance.get("actual_status")
    if status in DEAD or instance.get("intended_status") == "stopped":
        if offer.spot and status != "offline":
            raise NotRented("our bid was beaten", 1)
        raise NotRented(f"it was {status or 'stopped'} before it had booted", 30)
    return status == "running" and bool(instance.get("ssh_port"))
