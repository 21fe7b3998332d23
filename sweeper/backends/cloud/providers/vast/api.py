"""Vast's API: renting exactly one offer at no more than its price, and ending instances."""

import json
import os
from typing import Any

from sweeper.backends.cloud.providers.container import start_script
from sweeper.backends.cloud.providers.rest import (
    Api,
    ApiError,
    Boot,
    Call,
    Instance,
    InstanceStatus,
    NotRented,
    Row,
    check_price,
    rows,
)
from sweeper.backends.cloud.providers.vast import marketplace
from sweeper.backends.cloud.providers.vast.marketplace import number
from sweeper.offer import Offer
from sweeper.offers.needs import Needs

_STATUSES = {
    "running": InstanceStatus.RUNNING,
    "exited": InstanceStatus.STOPPED,
    "stopped": InstanceStatus.STOPPED,
    "offline": InstanceStatus.SILENT,
    "unknown": InstanceStatus.SILENT,
}
_RENTABLE = {"verified": True, "external": False, "rentable": True, "rented": False}
_NEW_KEY = "create a new key at cloud.vast.ai/manage-keys, and run: uvx vastai set api-key KEY"


class Vast(Api):
    cloud = "vast"
    _NOT_FOUND = ("not_found", "no_such_instance")  # Vast also answers 404 to a key that has expired
    _NO_SUCH_ID = "0"

    def __init__(self, key: str | None = None, patience_s: float = 75.0) -> None:
        super().__init__(key, patience_s)
        self.url = os.environ.get("VAST_URL", "https://console.vast.ai").rstrip("/") + "/api"

    def in_stock(self, listed: list[Offer], needs: Needs) -> list[Offer]:
        """Search for the cheapest by the hour and the best for the money, as either may be the cheapest sweep."""
        found: dict[tuple[str, bool], Offer] = {}
        for order in (["dph_total", "asc"], ["dlperf_per_dphtotal", "desc"]):
            try:
                for bid in (False, True) if needs.limits.spot else (False,):
                    for _, offer in self._search(marketplace.filters(needs), bid, needs.disk_gib, order):
                        found[offer.instance, bid] = offer
            except ApiError as error:
                if error.status != 429 or not found:  # a part of the market is better than none
                    raise
                break
        return marketplace.with_speeds(list(found.values()))

    def _search(self, filters: Row, bid: bool, disk_gib: int, order: list[str]) -> list[tuple[Row, Offer]]:
        query = {name: {"eq": value} for name, value in _RENTABLE.items()} | filters
        options = {"type": "bid" if bid else "on-demand", "order": [order], "allocated_storage": disk_gib}
        with self.reading():
            listed = self.send(Call("POST", "/v0/bundles/", query | options | {"limit": 200}))["offers"]
            found = [
                (row, marketplace.offer_from(row, bid, disk_gib)) for row in listed if isinstance(row, dict)
            ]
        return [(row, offer) for row, offer in found if offer]

    def create(self, offer: Offer, name: str, boot: Boot) -> str:
        assert offer.host
        self._check_listing(offer)
        # Vast's images put every login into tmux unless this file is there.
        script = f"touch ~/.no_auto_tmux; {start_script(self, boot, 'CONTAINER_ID', 'CONTAINER_API_KEY')}"
        body: Row = {
            "label": name,
            "image": boot.image,
            "disk": offer.disk_gib,
            "runtype": "ssh",
            "onstart": script,
        }
        body["cancel_unavail"] = True  # or a losing bid leaves a stopped instance, billing for its disk
        body |= {"price": offer.host.bid_usd_per_hour} if offer.spot else {}
        try:
            with self.reading():
                return str(self.send(Call("PUT", f"/v0/asks/{offer.instance}/", body))["new_contract"])
        except ApiError as error:
            raise NotRented("its offer was gone", 1) if error.status in (404, 410) else error from None

    def register_key(self, instance_id: str, public_key: str) -> None:
        """Attach the key, since Vast rewrites authorized_keys after some hours with only the keys that it knows."""
        self.send(Call("POST", f"/v0/instances/{instance_id}/ssh/", {"ssh_key": public_key.strip()}))

    def _check_listing(self, shown: Offer) -> None:
        """Look the offer up once more, since a request to rent takes no highest price."""
        row, now = self._look_up(shown)
        assert shown.host and now.host
        if (now.card, now.gpus, now.gpu_memory_gib) != (shown.card, shown.gpus, shown.gpu_memory_gib):
            raise NotRented(f"its offer became one of {now.shape} with {now.gpu_memory_gib:g} GiB", 1)
        if now.usd_per_gb_out > shown.usd_per_gb_out or now.host.usd_per_gb_in > shown.host.usd_per_gb_in:
            raise NotRented("its price for traffic rose", 1)
        bid = shown.host.bid_usd_per_hour
        if bid and number(row, "min_bid") > bid:
            raise NotRented("its lowest bid rose above ours", 1)
        check_price(
            bid + marketplace.disk_usd_per_hour(row, shown.disk_gib) if bid else now.usd_per_hour, shown, 1
        )

    def _look_up(self, shown: Offer) -> tuple[Row, Offer]:
        assert shown.host
        # A search does not filter by `id`, and shows only one of a machine's equal offers.
        for key, value in (("ask_contract_id", int(shown.instance)), ("machine_id", shown.host.machine_id)):
            for row, now in self._search(
                {key: {"eq": value}}, shown.spot, shown.disk_gib, ["dph_total", "asc"]
            ):
                if now.instance == shown.instance:
                    return row, now
        raise NotRented("its offer was gone", 1)

    def named(self, *names: str) -> list[Instance]:
        found: list[Instance] = []
        query: Row = {"select_filters": json.dumps({"label": {"in": names}})} if names else {}
        with self.reading():
            while True:
                page = self.send(Call("GET", "/v1/instances/"), **query, limit=25)
                found += rows(page["instances"], _read, lambda row: row.get("label") in names)
                if not (names and page.get("next_token")):
                    return found
                query["after_token"] = page["next_token"]

    def show_call(self, instance_id: str) -> Call:
        return Call("GET", f"/v0/instances/{instance_id}/")

    def terminate_call(self, instance_id: str) -> Call:
        return Call("DELETE", f"/v0/instances/{instance_id}/")

    def _shown(self, reply: Any) -> Instance | None:
        return None if reply["instances"] is None else _read(reply["instances"])

    def _explain(self, status: int, reply: Any) -> tuple[str, str]:
        return str(reply.get("error")), str(reply.get("msg") or reply.get("detail") or reply["error"])

    def _fix(self, status: int, said: str) -> str:
        if "Two Factor" in said:
            return (
                ". `vastai tfa login` will not do, as it can expire while a machine bills. "
                f"Log in to Vast's console with your second factor, {_NEW_KEY}"
            )
        if status in (401, 403) and "Invalid user key" not in said:
            return f". The key needs the permissions misc, instance_read and instance_write: {_NEW_KEY}"
        return super()._fix(401 if "Invalid user key" in said else status, said)


def _read(row: Row) -> Instance:
    word = "stopped" if row.get("intended_status") == "stopped" else row.get("actual_status") or "new"
    status = _STATUSES.get(word, InstanceStatus.BOOTING)
    address = [*(row.get("local_ipaddrs") or "").split(), "127.0.0.1"][0]
    return Instance(
        str(row["id"]),
        status,
        word,
        number(row, "dph_total"),
        row.get("ssh_host"),
        row.get("ssh_port"),
        address,
    )
