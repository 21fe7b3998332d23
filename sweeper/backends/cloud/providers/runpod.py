"""RunPod's REST API v2: its stock and prices, and renting and ending its pods.

SkyPilot's own launcher uses the GraphQL API, which RunPod retires in 2027.
"""

import base64
import os
from collections.abc import Iterator
from typing import Any

from sweeper.backends.cloud.providers.container import start_script
from sweeper.backends.cloud.providers.rest import (
    Api,
    Boot,
    Call,
    Instance,
    InstanceStatus,
    Row,
    printable,
    rows,
)
from sweeper.offer import Offer
from sweeper.offers import gpu_specs, torch_builds
from sweeper.offers.clouds import HOURS_A_MONTH, TERMS, is_marketplace
from sweeper.offers.needs import Needs

ANYWHERE = "any region"  # the region of a pod that RunPod places itself
_COUNTS = (1, 2, 4, 8)
_CORES, _MEMORY_GIB = 4, 16  # assumed for each GPU where no catalog says, since the API does not
_STATUSES = {"RUNNING": InstanceStatus.RUNNING, "TERMINATED": InstanceStatus.GONE} | dict.fromkeys(
    ("EXITED", "ERROR"), InstanceStatus.STOPPED
)
# A pod that has restarted has only its own key. If that may not delete it, stopping ends the GPU's bill.
_STOP = Call("POST", "/pods/$RUNPOD_POD_ID/action", {"action": "stop"})
# An image need not have any of these. The guard comes first, as the install may hang.
_SERVE_SSH = (
    "command -v sshd rsync curl patch | wc -l | grep -qx 4 || "
    "{ apt-get update; DEBIAN_FRONTEND=noninteractive apt-get install -y openssh-server rsync curl patch; }; "
    "mkdir -p /run/sshd; ssh-keygen -A; "
    "sed -i 's/^session\\s*required\\s*pam_loginuid/session optional pam_loginuid/' /etc/pam.d/sshd; "
    "export -p | grep -v RUNPOD_API_KEY > /etc/profile.d/container_env_var.sh; "
    "command -v sudo || echo 'alias sudo=\"\"' >> ~/.bashrc; /usr/sbin/sshd; sleep infinity"
)


def is_community(offer: Offer) -> bool:
    return offer.cloud == "runpod" and is_marketplace(offer)


class RunPod(Api):
    cloud = "runpod"
    _NOT_FOUND = ("404",)
    _NO_SUCH_ID = "0"

    def __init__(self, key: str | None = None, patience_s: float = 75.0) -> None:
        super().__init__(key, patience_s)
        self.url = os.environ.get("RUNPOD_API_BASE_URL", "https://api.runpod.io").rstrip("/") + "/v2"

    def in_stock(self, listed: list[Offer], needs: Needs) -> list[Offer] | None:
        """Return the GPU pods that can be had now, in both of RunPod's clouds. `listed` gives their sizes."""
        if not needs.gpus:
            return None
        most = needs.limits.max_gpus or max(_COUNTS)
        counts = sorted(count for count in {*_COUNTS, needs.gpus} if needs.gpus <= count <= most)
        offers: list[Offer] = []
        for count in counts:
            for tier in ("SECURE", "COMMUNITY"):
                query = {"include": "AVAILABILITY", "product": "POD", "count": count, "cloud": tier}
                reply = self.send(
                    Call("GET", "/catalog/gpus"), **query, minCudaVersion=needs.build.least_cuda()
                )
                with self.reading():
                    offers += [
                        one for row in reply["gpus"] for one in _offers(row, count, tier, listed, needs)
                    ]
        return offers

    def create(self, offer: Offer, name: str, boot: Boot) -> str:
        script = f"{start_script(self, boot, 'RUNPOD_POD_ID', 'RUNPOD_API_KEY', _STOP)}; {_SERVE_SSH}"
        # RunPod splits the arguments itself, and base64 keeps the script's quotes out of that.
        args = (
            f"bash -c 'echo {base64.b64encode(script.encode()).decode()} | base64 -d > /start; bash /start'"
        )
        body: Row = {
            "name": name,
            "image": boot.image,
            "args": args,
            "disk": offer.disk_gib,
            "ports": ["22/tcp"],
        }
        body["cloud"] = "COMMUNITY" if is_community(offer) else "SECURE"
        body["dataCenterIds"] = [offer.zone] if offer.zone else []
        if offer.card:
            cuda = torch_builds.node_build().least_cuda(gpu_specs.GPU_SPECS[offer.card].capability)
            body["gpu"] = {"id": offer.gpu_id, "count": offer.gpus, "minCudaVersion": str(cuda)}
        else:
            body["cpu"] = {"id": offer.instance.partition("-")[0], "vcpuCount": int(offer.cores)}
        with self.reading():
            return str(self.send(Call("POST", "/pods", body))["id"])

    def named(self, *names: str) -> list[Instance]:
        with self.reading():
            return rows(self.send(Call("GET", "/pods"))["pods"], _read, lambda row: row["name"] in names)

    def show_call(self, instance_id: str) -> Call:
        return Call("GET", f"/pods/{instance_id}")

    def terminate_call(self, instance_id: str) -> Call:
        return Call("DELETE", f"/pods/{instance_id}")

    def _shown(self, reply: Any) -> Instance:
        return _read(reply)

    def _explain(self, status: int, reply: Any) -> tuple[str, str]:
        return str(reply["status"]), "; ".join([reply["detail"], *reply.get("errors", [])])

    def _fix(self, status: int, said: str) -> str:
        return ". The key needs permission to write pods" if status == 403 else super()._fix(status, said)


def _read(row: Row) -> Instance:
    ssh = (row.get("ssh") or {}).get("direct") or {}
    status = _STATUSES.get(row["status"], InstanceStatus.BOOTING)
    return Instance(
        str(row["id"]), status, row["status"].lower(), row["cost"], ssh.get("host"), ssh.get("port")
    )


def _offers(row: Row, count: int, tier: str, listed: list[Offer], needs: Needs) -> Iterator[Offer]:
    """Yield an offer for each data centre that has this many of one GPU type."""
    spec, price = gpu_specs.find(row["id"], row["memory"]), row["price"][tier.lower()]
    if not (spec and price > 0 and row[tier.lower()] and row.get("availability", "NONE") != "NONE"):
        return
    drivers = [float(one["version"]) for one in row.get("cudaVersions", []) if one["available"]]
    if drivers and max(drivers) < needs.build.least_cuda(spec.capability):
        return
    on_a_board = "SXM" in f"{row['id']} {row['name']}"
    alike = [offer for offer in listed if (offer.card, offer.gpus) == (spec.name, count)]
    like = max(alike, key=lambda offer: ("SXM" in offer.instance) == on_a_board, default=None)
    name = like.accelerator if like else spec.name
    centres = [printable(one["id"]) for one in row.get("dataCenters", []) if one["availability"] != "NONE"]
    for centre in centres or [""]:
        # A data centre is called US-KS-2 or EU-RO-1, and the catalog's regions are countries.
        country = centre.removeprefix("EUR-").removeprefix("EU-").removeprefix("AP-").removeprefix("OC-")
        yield Offer(
            cloud="runpod",
            region=country.partition("-")[0] if country else ANYWHERE,
            instance=f"{count}x_{name}_{tier}",
            card=spec.name,
            gpus=count,
            machines=1,
            gpu_memory_gib=min(gpu_specs.memory_as_sold(spec, row["memory"]), spec.memory_gib),
            cores=like.cores if like else _CORES * count,
            memory_gib=like.memory_gib if like else _MEMORY_GIB * count,
            disk_gib=needs.disk_gib,
            spot=False,
            usd_per_hour=price * count
            + needs.disk_gib * TERMS["runpod"].disk_usd_per_gib_month / HOURS_A_MONTH,
            zone=centre or None,
            accelerator=name,
            gpu_id=row["id"],
            in_stock=True,
        )
