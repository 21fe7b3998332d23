"""Renting and ending a lease's machines through the provider's own API, on the clouds where sweeper has a client.

A machine's id is written down the moment that it is known, and everything later goes by that id.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from sweeper.backends.cloud.providers.lambda_cloud import Lambda
from sweeper.backends.cloud.providers.rest import (
    Api,
    ApiError,
    Boot,
    Instance,
    InstanceStatus,
    NotRented,
    check_price,
)
from sweeper.backends.cloud.providers.runpod import RunPod
from sweeper.backends.cloud.providers.vast.api import Vast
from sweeper.offer import Offer

APIS: dict[str, type[Api]] = {api.cloud: api for api in (Lambda, RunPod, Vast)}

POLL_S = 3.0
LATE_S = 5.0  # a request to rent that was cut off may still take effect
NO_ADDRESS_S = 90.0  # how long a running machine may take to get a public address
NO_ADDRESS = "it has no public address for SSH"
_CONFIRM_S = 90.0
_TURN_S = 0.2
_LISTED_S = 60.0  # how long a new machine may take to be known by its id


def names(cluster: str) -> tuple[str, str]:
    """Return the names of a cluster's head and workers. SkyPilot's autodown looks for these."""
    return f"{cluster}-head", f"{cluster}-worker"


def rent(
    api: Api,
    offer: Offer,
    cluster: str,
    boot: Boot,
    boot_s: float,
    remember: Callable[[str], None],
    begin: Callable[[], object] = lambda: None,
) -> list[Instance]:
    """Rent the offer's machines, and return them, head first, once they have booted.

    `begin` is called when it is this lease's turn to rent. Raises NotRented. The caller then releases the ids that it
    was given through `remember`.
    """
    give_up, ids = time.monotonic() + boot_s, dict[str, str]()
    while not api.account.renting.acquire(blocking=False):
        api.sleep(_TURN_S)
    try:
        begin()
        for rank in range(offer.machines):
            name = names(cluster)[rank > 0]
            ids[instance_id := _create(api, offer, name, boot, list(ids))] = name
            remember(instance_id)
    except ApiError as error:
        raise _not_rented(error) from None
    finally:
        api.account.renting.release()
    return [_wait_for_boot(api, offer, name, one, boot, give_up, boot_s) for one, name in ids.items()]


def _not_rented(error: ApiError) -> NotRented:
    """Return a provider's error as a failure for which no host is to blame."""
    of_account = error.status in (401, 402) or "credit" in str(error) or "account" in error.code
    return NotRented(str(error), of_account=of_account)


def _create(api: Api, offer: Offer, name: str, boot: Boot, earlier: list[str]) -> str:
    try:
        return api.create(offer, name, boot)
    except ApiError as error:
        # Only the answer may have been lost.
        if error.status is None or error.status >= 500:
            for instance in api.named(name):
                if instance.id not in earlier:
                    return instance.id
        raise


def _wait_for_boot(
    api: Api, offer: Offer, name: str, instance_id: str, boot: Boot, give_up: float, boot_s: float
) -> Instance:
    """Return the machine once it takes our SSH key. It is asked for by its id unless the listing shows it booting."""
    began, running_since = time.monotonic(), None
    while True:
        failure = NotRented(f"it did not boot within {boot_s / 60:.3g} minutes", 30)
        is_late = time.monotonic() >= give_up
        try:
            instance = api.account.listed(api, name, instance_id, POLL_S)
            is_new = time.monotonic() - began < _LISTED_S
            if is_late or (instance.status is not InstanceStatus.BOOTING if instance else not is_new):
                instance = api.instance(instance_id)
            if instance:
                _check_booting(instance, offer, is_new)
            if instance and instance.status is InstanceStatus.RUNNING:
                if instance.ssh_host and instance.ssh_port:
                    api.register_key(instance_id, boot.public_key)
                    return instance
                running_since = running_since or time.monotonic()
                if time.monotonic() - running_since >= NO_ADDRESS_S:
                    raise NotRented(NO_ADDRESS, 30)
        except ApiError as error:
            failure = _not_rented(error)
        if is_late or failure.of_account:
            raise failure
        api.sleep(POLL_S)


def _check_booting(instance: Instance, offer: Offer, is_new: bool) -> None:
    check_price(instance.usd_per_hour, offer, 30)
    if instance.status is InstanceStatus.GONE and not is_new:
        raise NotRented("it disappeared before it had booted", 1)
    if instance.status in (
        InstanceStatus.STOPPED,
        InstanceStatus.SILENT,
    ):  # Vast's manual: it will never boot
        if offer.spot and instance.word in ("stopped", "exited"):
            raise NotRented("our bid was beaten", 1)
        raise NotRented(f"it was {instance.word} before it had booted", 30)


def head_status(api: Api, cluster: str, ids: Sequence[str]) -> InstanceStatus:
    heads = [api.instance(ids[0])] if ids else api.named(names(cluster)[0])
    return next(
        (head.status for head in heads if head.status is not InstanceStatus.GONE), InstanceStatus.GONE
    )


def terminate(api: Api, cluster: str, ids: Sequence[str], all_known: bool) -> bool:
    """End a cluster's machines and see each one gone. Return whether its head was still alive.

    Unless `all_known`, machines whose ids never arrived are looked for by name as well.
    """
    alive = False
    with suppress(ApiError):  # a machine whose status cannot be read can be ended all the same
        alive = bool(ids) and head_status(api, cluster, ids) not in (
            InstanceStatus.STOPPED,
            InstanceStatus.GONE,
        )
    _end(api, ids)
    if not all_known:
        time.sleep(LATE_S)
        unknown = [one.id for one in api.named(*names(cluster)) if one.status is not InstanceStatus.GONE]
        _end(api, unknown)
        alive |= bool(unknown)
    return alive


def _end(api: Api, ids: Sequence[str]) -> None:
    for instance_id in ids:
        api.terminate(instance_id)
    give_up = time.monotonic() + _CONFIRM_S
    for instance_id in ids:
        while api.instance(instance_id).status is not InstanceStatus.GONE:
            if time.monotonic() > give_up:
                raise ApiError(f"{api.title} still lists {instance_id}")
            time.sleep(POLL_S)
