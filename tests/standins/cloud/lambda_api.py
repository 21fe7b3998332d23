"""Lambda's API, and the price catalog that goes with it.

Sources: [spec] is Lambda's OpenAPI description, and [docs] the page "Cloud API" of docs.lambda.ai.
"""

import json
import uuid
from collections import deque
from dataclasses import dataclass, replace

from tests.standins.cloud import catalogs
from tests.standins.cloud.machine import Hardware
from tests.standins.cloud.web import ProviderApi

KEY = "lambda-key-0123456789"
HOSTS = ("cloud.lambda.ai", "cloud.lambdalabs.com")  # [spec]; SkyPilot's autodown calls the second
REGIONS = ("us-east-1", "us-west-1")
_DRIVER_570 = 12080  # on Lambda's stock image (dstackai/dstack#4007)
_LAUNCH_FIELDS = {
    "region_name",
    "instance_type_name",
    "ssh_key_names",
    "file_system_names",
    "quantity",
    "name",
    "user_data",
}


@dataclass(frozen=True)
class InstanceType:
    accelerator: str  # the catalog's name for the GPU
    usd_per_hour: float
    hardware: Hardware


TYPES = {
    "gpu_1x_a10": InstanceType("A10", 0.75, Hardware("NVIDIA A10", 1, 23028, cuda=_DRIVER_570)),
    "gpu_1x_a6000": InstanceType("A6000", 1.09, Hardware("NVIDIA RTX A6000", 1, 49140, cuda=_DRIVER_570)),
}


class LambdaApi(ProviderApi):
    def __init__(self, types=TYPES):
        super().__init__()
        self.types = types
        self.sold_out = set()  # of (instance type, region)
        self.taken = set()  # the same, but still shown as in stock
        self.flaws = deque()  # changes to the Hardware of the next machines, one each
        self.failing_terminations = 0  # how many of the next ones get a server error
        self.allowed = None  # if set, the only address that the key is accepted from
        self.launches = []  # every (instance type, region) that was rented
        self.user_data = {}  # by instance; [spec]: no reply has it
        self._keys = []

    def files(self):
        """Return what a laptop with an account has in its home. The catalog knows nothing of the stock."""
        rows = [
            catalogs.row(name, kind.accelerator, kind.hardware, kind.usd_per_hour, region)
            for name, kind in self.types.items()
            for region in REGIONS
        ]
        return {".lambda_cloud/lambda_keys": f"api_key = {KEY}\n", **catalogs.files("lambda", rows)}

    def _answer(self, request):
        if request.body and isinstance(
            request.body, bytes
        ):  # SkyPilot's client sends JSON with no Content-Type
            request = replace(request, body=json.loads(request.body))
        if request.key != KEY or self.allowed not in (None, request.sender):
            return _error(401, "global/invalid-api-key")
        path = request.path.removeprefix("/api/v1/")
        # [docs]: a request a second, and a launch every ten. The refusal is Cloudflare's, and is not JSON.
        if self._wait_s(request.sender, 1, 1) or (path.endswith("/launch") and self._wait_s("launch", 1, 10)):
            return 429, b"error code: 1015"
        match request.method, *path.split("/"):
            case "GET", "instances":
                return 200, {"data": list(map(self._shown, self.instances))}
            case "GET", "instances", name if name in self.instances:
                return 200, {"data": self._shown(name)}
            case "GET", "instance-types":
                return 200, {"data": {name: self._stock(name) for name in self.types}}
            case "GET", "ssh-keys":
                return 200, {"data": self._keys}
            case "POST", "ssh-keys":
                self._keys.append(request.body | {"id": uuid.uuid4().hex})
                return 200, {"data": self._keys[-1]}
            case "POST", "instance-operations", "launch":
                return self._launch(request.body)
            case "POST", "instance-operations", "terminate":
                return self._terminate(request.body["instance_ids"], request.sender)
        return _error(404, "global/object-does-not-exist")  # the firewall too: sweeper opens no port

    def _type(self, name):
        kind = self.types[name]
        specs = {"vcpus": 30, "memory_gib": 200, "storage_gib": 512, "gpus": kind.hardware.gpus}
        return {
            "name": name,
            "description": name,
            "gpu_description": kind.accelerator,
            "price_cents_per_hour": round(kind.usd_per_hour * 100),
            "specs": specs,
        }

    def _stock(self, name):
        regions = [{"name": one, "description": one} for one in REGIONS if (name, one) not in self.sold_out]
        return {"instance_type": self._type(name), "regions_with_capacity_available": regions}

    def _shown(self, name):
        """[spec]: an instance has no address until it has booted."""
        if not self._is_up(name):
            return self.instances[name] | {"status": "booting"}
        address = self.machines.address(name) if self.machines else "127.0.0.1"
        return {"status": "active", "ip": address, "private_ip": address} | self.instances[name]

    def _launch(self, body):
        wanted = body.get("instance_type_name"), body.get("region_name")
        keys = [key["public_key"] for key in self._keys if [key["name"]] == body.get("ssh_key_names")]
        # [spec]: exactly one SSH key, and a name of at most 64 characters.
        if body.keys() - _LAUNCH_FIELDS or not keys or wanted[0] not in self.types or len(body["name"]) > 64:
            return _error(400, "global/invalid-parameters")
        # [spec]: plain text for cloud-init, of at most 1 MB. That runs a script only if it starts with #!.
        if len(user_data := body.get("user_data", "")) > 1e6:
            return _error(400, "global/invalid-parameters")
        if wanted in self.sold_out | self.taken:
            return _error(400, "instance-operations/launch/insufficient-capacity")
        kind, name = self.types[wanted[0]], uuid.uuid4().hex
        self.launches.append(wanted)
        self.user_data[name] = user_data if user_data.startswith("#!") else ""
        self.instances[name] = {
            "id": name,
            "name": body["name"],
            "instance_type": self._type(wanted[0]),
            "region": {"name": wanted[1], "description": wanted[1]},
            "ssh_key_names": body["ssh_key_names"],
            "file_system_names": [],
            "actions": {
                one: {"available": True}
                for one in ("migrate", "rebuild", "restart", "cold_reboot", "terminate")
            },
        }
        if self.machines:
            hardware = replace(kind.hardware, **(self.flaws.popleft() if self.flaws else {}))
            self.machines.start(
                name, hardware, kind.usd_per_hour, public_key=keys[0], user_data=self.user_data[name]
            )
        return 200, {"data": {"instance_ids": [name]}}

    def _terminate(self, ids, sender):
        if set(ids) - self.instances.keys():
            return _error(404, "global/object-does-not-exist")
        if ids and self.failing_terminations:
            self.failing_terminations -= 1
            return _error(500, "global/unknown")
        for name in ids:
            self._end(name, sender)
        ended = [self.instances.pop(name) | {"status": "terminating"} for name in ids]
        return 200, {"data": {"terminated_instances": ended}}


def _error(status, code):
    return status, {"error": {"code": code, "message": code.rpartition("/")[2].replace("-", " ")}}
