"""Lambda's API: its stock and prices, and renting and ending its machines."""

import hashlib
import shlex
import time
from dataclasses import replace
from typing import Any

from sweeper.backends.cloud.providers import boot_timer
from sweeper.backends.cloud.providers.rest import Api, Boot, Call, Instance, InstanceStatus, Row, rows
from sweeper.offer import Offer
from sweeper.offers.needs import Needs

# A status that is not listed here is taken for a machine that is there and billing.
_STATUSES = {"active": InstanceStatus.RUNNING, "preempted": InstanceStatus.STOPPED} | dict.fromkeys(
    ("terminating", "terminated"), InstanceStatus.GONE
)
# Turns the list of instances into the body of the call that ends those of one name. cloud-init needs Python too.
_NAMED = (
    "import json, sys; rows = json.load(sys.stdin)['data']; print(json.dumps({'instance_ids': [row['id'] "
    "for row in rows if row.get('name') == sys.argv[1] and not row['status'].startswith('terminat')]}))"
)


class Lambda(Api):
    cloud, url = "lambda", "https://cloud.lambda.ai/api/v1"
    _NOT_FOUND = ("global/object-does-not-exist",)

    def in_stock(self, listed: list[Offer], needs: Needs) -> list[Offer]:
        """Return the catalog's machines in the regions that have them now, at today's prices."""
        with self.reading():
            types = self.send(Call("GET", "/instance-types"))["data"]
            return [
                replace(
                    offer,
                    region=str(region["name"]),
                    usd_per_hour=types[name]["instance_type"]["price_cents_per_hour"] / 100,
                    in_stock=True,
                )
                for name, offer in {offer.instance: offer for offer in listed}.items()
                if name in types.keys()  # noqa: SIM118 (a reply that is no mapping must raise)
                for region in types[name]["regions_with_capacity_available"]
            ]

    def create(self, offer: Offer, name: str, boot: Boot) -> str:
        body = {"region_name": offer.region, "instance_type_name": offer.instance, "name": name}
        body["user_data"] = self._start_script(name, boot)
        with self.reading():
            keys = {"ssh_key_names": [self._key_name(boot.public_key)]}
            reply = self.send(Call("POST", "/instance-operations/launch", body | keys))
            return str(reply["data"]["instance_ids"][0])

    def _start_script(self, name: str, boot: Boot) -> str:
        """Return the script for cloud-init. A machine finds its id by its name, and bills on if it only shuts down."""
        call, url = 'echo "Authorization: Bearer $KEY" | curl -sf -m 30 -H @-', shlex.quote(self.url)
        release = (
            f"ids=$({call} {url}/instances | python3 -c {shlex.quote(_NAMED)} {shlex.quote(name)}) && sleep 2 && "
            f'{call} -H Content-Type:application/json -d "$ids" {url}{self.terminate_call("").path}'
        )
        timer = boot_timer.command(time.time() + boot.unclaimed_s, release)
        return f"#!/bin/bash\nKEY={shlex.quote(self.key)} {timer}\n"

    def _key_name(self, public_key: str) -> str:
        """Return the account's name for this SSH key, adding the key if it is new."""
        for key in self.send(Call("GET", "/ssh-keys"))["data"]:
            if key["public_key"].split()[:2] == public_key.split()[:2]:
                return str(key["name"])
        name = f"sweeper-{hashlib.sha256(public_key.encode()).hexdigest()[:12]}"
        self.send(Call("POST", "/ssh-keys", {"name": name, "public_key": public_key.strip()}))
        return name

    def named(self, *names: str) -> list[Instance]:
        with self.reading():
            return rows(
                self.send(Call("GET", "/instances"))["data"], _read, lambda row: row.get("name") in names
            )

    def show_call(self, instance_id: str) -> Call:
        return Call("GET", f"/instances/{instance_id}")

    def terminate_call(self, instance_id: str) -> Call:
        return Call("POST", "/instance-operations/terminate", {"instance_ids": [instance_id]})

    def _shown(self, reply: Any) -> Instance:
        return _read(reply["data"])

    def _explain(self, status: int, reply: Any) -> tuple[str, str]:
        error = reply["error"]
        return error["code"], f"{error['code']}: {error['message']}"


def _read(row: Row) -> Instance:
    return Instance(
        str(row["id"]),
        _STATUSES.get(row["status"], InstanceStatus.BOOTING),
        row["status"],
        (row.get("instance_type") or {}).get("price_cents_per_hour", 0) / 100,
        row.get("ip"),
        22,
        row.get("private_ip") or "127.0.0.1",  # Lambda does not always give one
    )
