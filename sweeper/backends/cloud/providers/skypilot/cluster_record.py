"""What the laptop needs to find a lease's machines at their provider. It is written before they are rented."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from sweeper.backends.cloud.providers import accounts, direct
from sweeper.backends.cloud.providers.rest import Api, ApiError, Boot, Call, Instance, NotRented
from sweeper.backends.remote.provider import NoAnswer
from sweeper.offers.clouds import gets_account_key
from sweeper.store import jsonl, leases, schema
from sweeper.store.remote.lease import Lease

_RECORD, _KEY = "cluster.json", "account-key"
FOR_MACHINE = "provider"  # the folder, in the lease's private one, that release.sh reads on the machine
BOOT_SHARE = 0.7  # of a launch's time; the rest is for SkyPilot's set-up


@dataclass
class Cluster:
    name: str  # SkyPilot's name for it at the provider
    provider: dict[str, Any]  # SkyPilot's settings for the provider
    aws_profile: str | None = None
    head: str | None = None  # the head's id, once all of the machines have booted
    ids: list[str] = field(default_factory=list)  # head first, as soon as each is known
    booted: list[dict[str, Any]] = field(default_factory=list)  # where sweeper rented them: their addresses
    silent_since: float | None = None  # when the provider first said that it had lost touch with the head

    @classmethod
    def of(cls, lease_id: str) -> "Cluster":
        path = leases.private_dir(lease_id) / _RECORD
        if not (record := jsonl.read_json(path)):
            raise NoAnswer(f"{path} is missing or damaged")
        cluster = schema.known(cls, record)
        # The first release kept only the head's id.
        cluster.ids = cluster.ids or list(filter(None, [cluster.head]))
        return cluster

    def save(self, lease_id: str) -> None:
        jsonl.write_json(leases.private_dir(lease_id) / _RECORD, asdict(self), durable=True)


def rent(lease: Lease, name: str, boot: Boot) -> None:
    """Rent a lease's machines through sweeper's own client, and wait until they have booted. Raises NotRented."""
    cluster, api = Cluster(name, {}), api_of(lease)
    api.is_cancelled = lambda: leases.get(lease.id).cancelled

    def begin() -> None:
        if api.is_cancelled():
            raise NotRented("it was released")
        cluster.save(lease.id)
        write_key(lease, api)
        leases.write(lease, "rented")

    def remember(instance_id: str) -> None:
        cluster.ids.append(instance_id)
        cluster.save(lease.id)

    boot_s = max(0.0, lease.boot_by - time.time()) * BOOT_SHARE
    try:
        machines = direct.rent(api, lease.offer, name, boot, boot_s, remember, begin)
    except NotRented as error:
        if not cluster.ids and leases.get(lease.id).rented:
            leases.write(lease, "refused", why=error.reason)
        raise
    write_calls(lease, api, machines)
    cluster.booted = [
        {"id": one.id, "private": one.private_address, "host": one.ssh_host, "port": one.ssh_port}
        for one in machines
    ]
    cluster.save(lease.id)


def api_of(lease: Lease) -> Api:
    """Return a client for the account that rented the lease. Another account would say that it is gone."""
    kind, saved = direct.APIS[lease.offer.cloud], leases.private_dir(lease.id) / _KEY
    if not saved.exists():
        return kind()
    then = kind(saved.read_text())
    with suppress(accounts.NoKey):
        if accounts.api_key(then.cloud) != then.key and _is_revoked(then):
            return kind()
    return then


def _is_revoked(api: Api) -> bool:
    try:
        api.named()
    except ApiError as error:
        return error.status in (401, 403)
    return False


def write_key(lease: Lease, api: Api) -> None:
    """Keep the key that rents a lease for its release from here, and for its machines if they need it."""
    private = leases.private_dir(lease.id)
    (private / FOR_MACHINE).mkdir(exist_ok=True)
    for folder in (private, private / FOR_MACHINE) if gets_account_key(lease.offer) else (private,):
        (folder / _KEY).touch(mode=0o600)
        (folder / _KEY).write_text(api.key)


def write_calls(lease: Lease, api: Api, machines: list[Instance]) -> None:
    """Write the requests with which each machine sees and ends itself, as curl's config files."""
    folder = leases.private_dir(lease.id) / FOR_MACHINE
    for machine in machines:
        for action, call in (("see", api.show_call(machine.id)), ("end", api.terminate_call(machine.id))):
            (folder / f"{machine.id}.{action}").write_text(_curl_config(api, call))
    (folder / "machines").write_text("".join(f"{one.id} {one.private_address}\n" for one in machines))


def _curl_config(api: Api, call: Call) -> str:
    options = {"url": api.url + call.path, "request": call.method}
    if call.body:
        options |= {"header": "Content-Type: application/json", "data": json.dumps(call.body)}
    return "".join(f"{name} = {json.dumps(value)}\n" for name, value in options.items())
