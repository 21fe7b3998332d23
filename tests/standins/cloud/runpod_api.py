"""RunPod's REST API v2, and the price catalog that goes with it. The GraphQL and v1 APIs are retired here.

Sources: [spec] is the OpenAPI description of v2, [notes] RunPod's release notes, and [variables] the page
"Environment variables" of its manual.
"""

import math
import shlex
import uuid
from dataclasses import dataclass, field

from tests.standins.cloud import catalogs
from tests.standins.cloud.machine import Hardware, driver_number
from tests.standins.cloud.web import ProviderApi

KEY = "runpod-key-0123456789"
HOSTS = ("api.runpod.io",)
_POD_FIELDS = {
    "name",
    "image",
    "args",
    "disk",
    "env",
    "ports",
    "cloud",
    "dataCenterIds",
    "gpu",
    "cpu",
}  # [spec]


@dataclass
class GpuType:
    accelerator: str  # the catalog's name
    gib: int
    usd_per_hour: dict  # by cloud, for one GPU
    # The free hosts, each with one GPU: (cloud, data centre, CUDA, whether it has a public address).
    hosts: list = field(default_factory=list)


def gpu_types():
    return {
        "NVIDIA GeForce RTX 4090": GpuType(
            "RTX4090",
            24,
            {"SECURE": 0.69, "COMMUNITY": 0.34},
            [("SECURE", "EU-RO-1", "12.4", True), ("SECURE", "EU-RO-1", "12.8", True)],
        ),
        "NVIDIA L4": GpuType("L4", 24, {"SECURE": 0.39}),
    }


def container(pod):
    """Return the variables that a pod's start command has. [variables]"""
    return {"RUNPOD_POD_ID": pod, "RUNPOD_API_KEY": f"only-for-{pod}"}


class RunPodApi(ProviderApi):
    def __init__(self):
        super().__init__()
        self.types, self.orders = gpu_types(), []
        self.pod_key_methods = {
            "GET",
            "POST",
            "DELETE",
        }  # the manual does not say what a pod's own key may do
        self.read_only = False  # the account's key
        self._public = {}

    def files(self):
        """The catalog lists every type in every data centre, on the Secure Cloud only, and with a spot price."""
        rows = [
            catalogs.row(
                f"1x_{kind.accelerator}_SECURE",
                kind.accelerator,
                Hardware(name, 1, kind.gib),  # its memory is in GiB
                kind.usd_per_hour["SECURE"],
                region,
                cores=6,
                memory_gib=41,
                SpotPrice=0.2,
                AvailabilityZone=zone,
            )
            for name, kind in self.types.items()
            for region, zone in (("RO", "EU-RO-1"), ("US", "US-KS-2"))
        ]
        return {".runpod/config.toml": f'[default]\napi_key = "{KEY}"\n', **catalogs.files("runpod", rows)}

    def _answer(self, request):
        if not request.path.startswith("/v2/"):
            return 410, b"This API has been retired."  # [notes]
        parts = request.path.split("/")[2:]
        if request.key != KEY:
            if request.key not in [container(pod)["RUNPOD_API_KEY"] for pod in self.instances]:
                return _error(401, "invalid API key")
            own = ["pods", request.key.removeprefix("only-for-")]
            if request.method not in self.pod_key_methods or parts[:2] != own:
                return _error(403, "access denied")
        elif self.read_only and request.method != "GET":  # [spec]: valid, but not for this action
            return _error(403, "access denied")
        if wait_s := self._wait_s("user", 60, 60):  # [spec]: for each user, with Retry-After
            return *_error(429, "rate limit exceeded for the minute window"), {
                "Retry-After": math.ceil(wait_s)
            }
        match request.method, *parts:
            case "GET", "catalog", "gpus":
                if ("include" in request.query) != ("product" in request.query):  # [spec]
                    return _error(400, "product is required with include=AVAILABILITY")
                return 200, {"gpus": [self._stock(name, request.query) for name in self.types]}
            case "POST", "pods":
                return self._create(request.body)
            case "GET", "pods":
                return 200, {"pods": list(map(self._shown, self.instances))}
            case "GET", "pods", pod if pod in self.instances:
                return 200, self._shown(pod)
            case "POST", "pods", pod, "action" if pod in self.instances:
                if request.body != {"action": "stop"}:  # [spec] has others, which sweeper never asks for
                    return _error(422, "the body does not match the contract")
                self._end(pod, request.sender)
                self.instances[pod]["status"] = "EXITED"
                return 200, self._shown(pod)
            case "DELETE", "pods", pod if pod in self.instances:
                self._end(pod, request.sender)
                del self.instances[pod]
                return 204, None
        return _error(404, "not found")

    def _free(self, name, cloud, count, least_cuda):
        hosts = self.types[name].hosts if int(count) == 1 else []
        return [host for host in hosts if host[0] == cloud and float(host[2]) >= float(least_cuda)]

    def _stock(self, name, query):
        kind = self.types[name]
        free = self._free(
            name, query.get("cloud", "SECURE"), query.get("count", 1), query.get("minCudaVersion", 0)
        )
        centres = [
            {"id": one, "name": one, "availability": "LOW"} for one in {host[1] for host in free} if one
        ]
        return {
            "id": name,
            "name": kind.accelerator,
            "pool": None,
            "manufacturer": "NVIDIA",
            "memory": kind.gib,
            "secure": "SECURE" in kind.usd_per_hour,
            "community": "COMMUNITY" in kind.usd_per_hour,
            "price": {cloud.lower(): kind.usd_per_hour.get(cloud, 0) for cloud in ("SECURE", "COMMUNITY")},
            "maxCount": {"secure": 8, "community": 8},
            "availability": "LOW" if free else "NONE",
            # [spec]: both are left out where there is nothing to list.
            **({"dataCenters": centres} if centres else {}),
            **({"cudaVersions": [{"version": host[2], "available": True} for host in free]} if free else {}),
        }

    def _create(self, body):
        if unknown := body.keys() - _POD_FIELDS or body.get("gpu", {}).get("id") not in self.types:
            return _error(422, f"the body does not match the contract: {unknown}")
        gpu, cloud = body["gpu"], body.get("cloud", "SECURE")
        free = self._free(gpu["id"], cloud, gpu.get("count", 1), gpu.get("minCudaVersion", 0))
        if not (free := [host for host in free if host[1] in (body.get("dataCenterIds") or [host[1]])]):
            return _error(
                400, "There are no instances currently available"
            )  # [spec]: with no code of its own
        kind, pod = self.types[gpu["id"]], uuid.uuid4().hex[:14]
        kind.hosts.remove(free[0])  # the first that fits, which has the oldest driver
        _, centre, cuda, public = free[0]
        self._public[pod] = public and "22/tcp" in body["ports"]
        self.orders.append(body)
        self.instances[pod] = {name: body[name] for name in ("name", "image", "args", "disk", "ports")} | {
            "id": pod,
            "actions": ["terminate"],
            "mounts": {},
            "env": {},
            "registry": None,
            "gpu": {"id": gpu["id"], "count": 1},
            "cloud": cloud,
            "dataCenterId": centre,
            "cudaVersion": cuda,
            "template": None,
            "cost": kind.usd_per_hour[cloud],
            "locked": False,
            "globalNetworking": {"enabled": False},
            "runtime": None,
            "createdAt": "2026-01-01T00:00:00Z",
            "startedAt": None,
        }
        if self.machines:
            hardware = Hardware(
                gpu["id"], 1, kind.gib * 1024 - 12, cuda=driver_number(cuda), compiler=False, sshd=False
            )
            start = shlex.join(shlex.split(body["args"]))
            self.machines.start(
                pod, hardware, kind.usd_per_hour[cloud], start_script=start, variables=container(pod)
            )
        return 201, self.instances[pod] | {"status": "PROVISIONING", "ssh": {"proxy": None, "direct": None}}

    def _shown(self, pod):
        """[spec]: `ssh.direct` is null until the pod runs, and for good unless it has a public port for 22/tcp."""
        up, address = self._is_up(pod), self.machines.address(pod) if self.machines else "127.0.0.1"
        direct = {"host": address, "port": 22, "username": "root", "command": f"ssh root@{address}"}
        ssh = {"proxy": None, "direct": direct if up and self._public[pod] else None}
        return {"status": "RUNNING" if up else "STARTING", "ssh": ssh} | self.instances[pod]


def _error(status, detail):
    return status, {"title": "Error", "status": status, "detail": detail}
