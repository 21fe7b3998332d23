"""Vast's API.

Sources: [spec] is Vast's OpenAPI description, [limits], [permissions] and [start] are the pages "Rate Limits and
Errors", "Permissions" and "Hello world" of its API manual, and [cli] is its command-line client.
"""

import itertools
import json
import operator
import re
import time

from tests.standins.cloud.machine import Hardware, driver_number
from tests.standins.cloud.web import ProviderApi

KEY = "vast-key-0123456789abcdef"
HOSTS = ("console.vast.ai",)
# By endpoint: its permission [permissions], and how many calls are allowed in how many seconds. The intervals are
# the thresholds in [spec]'s 429s. Ten searches a minute is what Vast is reported to allow; [spec] gives no figure.
_ENDPOINTS = {
    ("POST", "v0/bundles"): ("misc", 10, 60),
    ("PUT", "v0/asks/ID"): ("instance_write", 1, 4.5),
    ("GET", "v1/instances"): ("instance_read", 1, 1),
    ("GET", "v0/instances/ID"): ("instance_read", 1, 2),
    ("DELETE", "v0/instances/ID"): ("instance_write", 1, 3),
    ("POST", "v0/instances/ID/ssh"): ("instance_write", 1, 1),
    ("GET", "v0/ssh"): ("instance_read", 1, 1),
    ("POST", "v0/ssh"): ("user_write", 1, 1),
}
_TWO_FACTOR = (
    "Authorization Error. This action requires you to have logged in using Two Factor Authentication"  # [cli]
)
_OPERATORS = {
    **{name: getattr(operator, name) for name in ("eq", "gt", "lt")},
    "neq": operator.ne,
    "gte": operator.ge,
    "lte": operator.le,
    "in": lambda value, allowed: value in allowed,
}
_CARDS = {  # MiB, compute capability, dlperf
    "RTX 3090": (24576, 860, 44.0),
    "RTX 4090": (24564, 890, 100.0),
    "H200": (143771, 900, 450.0),
    "Tesla V100": (16384, 700, 25.0),
}


def ask(number, price, card="RTX 4090", gpus=1, **changes):
    """An offer, on a machine of its own whose id is 1000 more."""
    mib, capability, dlperf = _CARDS[card]
    return {
        "id": number,
        "ask_contract_id": number,
        "machine_id": 1000 + number,
        "host_id": 7,
        "hosting_type": 0,  # [cli]: 1 is a data centre, and the filter `datacenter` asks for that
        "gpu_name": card,
        "num_gpus": gpus,
        "gpu_ram": mib,
        "gpu_total_ram": mib * gpus,
        "gpu_arch": "nvidia",
        "compute_cap": capability,
        "bw_nvlink": 0.0,
        "dlperf": dlperf * gpus,
        "cuda_max_good": 13.0,
        "driver_version": "580.95.05",
        "cpu_arch": "amd64",
        "cpu_cores": 64,
        "cpu_cores_effective": 16.0,
        "cpu_ram": 64393,  # the offer's own share: [cli]'s self-test compares it with the offer's GPU memory
        "disk_space": 500.0,
        "dph_base": price,
        "min_bid": price / 2,
        "storage_cost": 0.18,
        "duration": 30 * 86400.0,
        "inet_down": 1000.0,
        "inet_up": 800.0,
        "inet_down_cost": 0.002,
        "inet_up_cost": 0.003,
        "reliability": 0.99,
        "reliability2": 0.99,
        "verification": "verified",
        "external": None,
        "rentable": True,
        "rented": False,
        "geolocation": "Utah, US",
        **changes,
    }


def container(instance):
    """Return the variables that an instance's start script has. Its key is good for that instance alone. [start]"""
    return {"CONTAINER_ID": str(instance), "CONTAINER_API_KEY": f"only-for-{instance}"}


class VastApi(ProviderApi):
    def __init__(self, asks=()):
        super().__init__()
        self.asks = {row["id"]: row for row in asks}
        self.ignores_filters = False  # and lists the offers in the order given
        self.taken = set()  # offers that are still listed, but that someone else has
        self.stuck = {}  # by offer: the status that its instance never leaves
        self.boot_s = 0.0  # how long a new instance is loading, however often it is asked about
        self.surcharge = 0.0  # on a new instance's price
        self.lost_answers = 0  # how many of the next rentals go through, and are answered with a 502
        self.permissions = {"misc", "instance_read", "instance_write"}
        self.two_factor = False  # the account has it, and the key was made without it
        self.attached = {}  # by instance: Vast rewrites authorized_keys with only these (skypilot#10730)
        self.searches, self.orders, self._created = [], [], {}
        self._numbers = itertools.count(9_000_001)

    def files(self):
        return {".config/vastai/vast_api_key": f"{KEY}\n"}

    def _answer(self, request):
        path = request.path.removeprefix("/api/").rstrip("/")
        number = int(found[1]) if (found := re.search(r"/(\d+)(/|$)", path)) else None
        endpoint = request.method, re.sub(r"/\d+(?=/|$)", "/ID", path)
        if endpoint == ("GET", "v0/instances"):  # skypilot-org/skypilot#10517
            return _error(410, "deprecated_endpoint", "Use /api/v1/instances/")
        if endpoint not in _ENDPOINTS:
            return 404, b"Not Found"
        permission, *limit = _ENDPOINTS[endpoint]
        if request.key != KEY:
            if "instances/" not in path or request.key != container(number)["CONTAINER_API_KEY"]:
                return _error(401, "auth_error", "Invalid user key")
        elif self.two_factor and permission != "misc":
            return _error(401, "auth_error", _TWO_FACTOR)
        elif permission not in self.permissions:
            return _error(401, "auth_error", "Authorization Error. Your key lacks proper privileges")
        if self._wait_s((endpoint, request.key, request.sender), *limit):
            return 429, b"API requests too frequent"  # [limits]: plain text, and no Retry-After
        return self._serve(endpoint, number, request)

    def _serve(self, endpoint, number, request):
        match endpoint:
            case "POST", "v0/bundles":
                try:
                    return 200, {"offers": self._search(request.body)}
                except KeyError as error:
                    return _error(400, "invalid_request", f"{error} is not a valid search key")
            case "PUT", _:
                return self._create(number, request.body)
            case "GET", "v1/instances":
                return 200, self._page(request.query)
            case "GET", "v0/instances/ID":  # [cli]: null, and no error, for one that is gone
                return 200, {
                    "instances": self._shown(self.instances[number]) if number in self.instances else None
                }
            case "DELETE", _ if number in self.instances:
                self._end(number, request.sender)
                del self.instances[number]
                return 200, {"success": True, "msg": "Instance destroyed successfully"}
            case "POST", "v0/instances/ID/ssh" if number in self.instances:
                self.attached[number] = request.body["ssh_key"]
                return 200, {"success": True, "msg": "SSH key attached successfully"}
            case "GET", "v0/ssh":
                return 200, []
            case "POST", "v0/ssh":
                return 200, {"success": True, "key": {"id": 1, "public_key": request.body["ssh_key"]}}
        return _error(404, "not_found", "Instance not found")

    def _page(self, query):
        """[spec]: at most 25 to a page."""
        later = [row for number, row in self.instances.items() if number > int(query.get("after_token", 0))]
        later = _filtered(later, json.loads(query.get("select_filters", "{}")), dict.__getitem__)
        page = later[: min(int(query.get("limit", 25)), 25)]
        token = str(page[-1]["id"]) if page != later else None
        return {"success": True, "instances": list(map(self._shown, page)), "next_token": token}

    def _search(self, query):
        self.searches.append(query)
        rented = {instance["ask_contract_id"] for instance in self.instances.values()}
        rows = [
            _priced(
                row, row["min_bid"] if query["type"] == "bid" else row["dph_base"], query["allocated_storage"]
            )
            | {"is_bid": query["type"] == "bid"}
            for row in self.asks.values()
            if row["id"] not in rented
        ]
        if self.ignores_filters:
            return rows
        rows = _filtered(rows, query, _field)
        [(field, direction)] = query["order"]
        return sorted(rows, key=lambda row: row[field], reverse=direction == "desc")[: query.get("limit", 64)]

    def _create(self, offer, body):
        rented = {instance["ask_contract_id"] for instance in self.instances.values()}
        if offer not in self.asks or offer in self.taken | rented:
            return _error(404, "invalid_args", f"error 404/3603: no_such_ask {offer} is not available.")
        if len(body.get("onstart") or "") > 4048:  # [spec]
            return _error(400, "invalid_args", "onstart is too long")
        row, bid = self.asks[offer], body.get("price")
        if bid is not None and bid < max(row["min_bid"], 0.001):
            return _error(400, "invalid_price", "error 400/3468: the bid is too low")
        self.orders.append({"id": offer, **body})
        instance = _priced(row, (bid or row["dph_base"]) + self.surcharge, body["disk"]) | {
            "id": next(self._numbers),
            "label": body["label"],
            "is_bid": bid is not None,
            "start_date": time.time(),
            "extra_env": [],
            "intended_status": "running",
            "external": False,
            "actual_status": None,
            "ssh_host": "ssh4.vast.ai",
            "ssh_port": 10882,
            "local_ipaddrs": "\n",
        }
        self.instances[instance["id"]], self._created[instance["id"]] = instance, self.clock.monotonic()
        if self.machines and offer not in self.stuck:
            name = f"NVIDIA {'GeForce ' * row['gpu_name'].startswith('RTX')}{row['gpu_name']}"
            cuda = driver_number(row["cuda_max_good"])
            hardware = Hardware(name, row["num_gpus"], row["gpu_ram"], cuda=cuda, compiler=False)
            self.machines.start(
                instance["id"], hardware, instance["dph_total"], body["onstart"], container(instance["id"])
            )
            address = self.machines.address(instance["id"])
            instance.update(ssh_host=address, ssh_port=22, local_ipaddrs=f"{address} \n")
        if self.lost_answers:
            self.lost_answers -= 1
            return _error(502, "bad_gateway", "")
        return 200, {"success": True, "new_contract": instance["id"]}

    def _shown(self, instance):
        """A new instance has no status at first, and then is loading."""
        shown = dict(instance)
        if instance["ask_contract_id"] in self.stuck:
            instance["actual_status"] = self.stuck[instance["ask_contract_id"]]
        else:
            is_loaded = self.clock.monotonic() >= self._created[instance["id"]] + self.boot_s
            is_up = shown["actual_status"] and is_loaded and self._is_up(instance["id"])
            instance["actual_status"] = "running" if is_up else "loading"
        return shown


def _filtered(rows, query, read):
    for field, conditions in query.items():
        for name, wanted in conditions.items() if isinstance(conditions, dict) else ():
            rows = [row for row in rows if _OPERATORS[name](read(row, field), wanted)]
    return rows


def _priced(row, usd_per_hour, disk_gb):
    disk = row["storage_cost"] * disk_gb / 720
    total = usd_per_hour + disk
    return row | {
        "dph_base": usd_per_hour,
        "storage_total_cost": disk,
        "dph_total": total,
        "dlperf_per_dphtotal": (row["dlperf"] or 0) / total,
    }


def _field(row, name):
    """Some filters are not the fields that they seem."""
    derived = {
        "id": None,  # [spec] lists this filter, and it matches nothing. ask_contract_id does
        "verified": row["verification"] == "verified",
        "external": bool(row["external"]),
        "datacenter": row.get("hosting_type") == 1,
        "geolocation": row["geolocation"][-2:],
    }
    return derived[name] if name in derived else row[name]


def _error(status, code, message):
    return status, {"success": False, "error": code, "msg": message}
