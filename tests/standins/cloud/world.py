"""A private network with machines on it, and their bill. It knows nothing of any provider's API.

Everything in it ends with the process that made it.
"""

import ctypes
import itertools
import math
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from pathlib import Path

from tests.standins.cloud.image import Image
from tests.standins.cloud.machine import Hardware, Machine
from tests.standins.cloud.web import handler

_CLONE_NEWNET = 0x40000000
GATEWAY = "10.77.0.1"


@dataclass
class Rental:
    machine: Machine
    usd_per_hour: float
    started: float
    ended: float | None = None
    ended_by: str | None = None  # the address that asked, or "provider"

    @property
    def usd(self):
        """Each started minute is billed."""
        return math.ceil(((self.ended or time.time()) - self.started) / 60) * self.usd_per_hour / 60


class World:
    def __init__(self, path: Path, image=None):
        self.path, self.image = path, image or Image()
        self.rentals: list[Rental] = []
        self.hosts: dict[str, str] = {}  # the address of each API
        self._numbers = itertools.count(10)
        self._machines, self._servers, self._processes = [], [], []
        # One thread lives in the private network. What it starts is in there too, and dies with it.
        self._thread = ThreadPoolExecutor(1)
        self.inside(self._make_network)

    def inside(self, function, *args, **kwargs):
        return self._thread.submit(function, *args, **kwargs).result()

    def _make_network(self):
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "The stand-in cloud needs root, to make namespaces")
        for command in (
            "link set lo up",
            "link add br0 address 02:00:00:00:00:01 type bridge",
            f"address add {GATEWAY}/24 dev br0",
            "link set br0 up",
        ):
            subprocess.run(["ip", *command.split()], check=True)

    def start(self, argv, log):
        """Run a server of the outside world, such as a bucket. It can listen on GATEWAY."""
        with open(log, "ab") as output:
            argv = ["setpriv", "--pdeathsig", "KILL", *map(str, argv)]
            process = self.inside(
                subprocess.Popen, argv, stdout=output, stderr=output, stdin=subprocess.DEVNULL
            )
        self._processes.append(process)
        return process

    def serve(self, host, answer, port=443):
        """Answer https://HOST, or plain HTTP on another port, for machines booted from now on."""
        address = self.hosts[host] = f"10.77.0.{next(self._numbers)}"
        key, certificate = self.path / f"{host}.key", self.path / f"{host}.pem"
        subject = ["-subj", f"/CN={host}", "-addext", f"subjectAltName=DNS:{host}"]
        made = ["-keyout", key, "-out", certificate]
        subprocess.run(
            ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *made],
            check=True,
            capture_output=True,
        )
        self.inside(subprocess.run, ["ip", "address", "add", f"{address}/24", "dev", "br0"], check=True)
        server = self.inside(ThreadingHTTPServer, (address, port), handler(answer, self.path / "api.log"))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        if port == 443:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        self._servers.append(server)
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def machine(self, hardware: Hardware, **options) -> Machine:
        """A machine that is not booted yet, and that nobody pays for."""
        self._machines.append(Machine(self, next(self._numbers), hardware, **options))
        return self._machines[-1]

    def rent(self, hardware: Hardware, usd_per_hour: float, **options) -> Rental:
        rental = Rental(self.machine(hardware, **options), usd_per_hour, time.time())
        self.rentals.append(rental)
        rental.machine.boot()
        return rental

    def end(self, rental: Rental, by="provider"):
        if rental.ended is None:
            rental.ended, rental.ended_by = time.time(), by
            rental.machine.power_off()

    @property
    def billing(self) -> list[Rental]:
        return [rental for rental in self.rentals if rental.ended is None]

    @property
    def bill_usd(self) -> float:
        return sum(rental.usd for rental in self.rentals)

    def close(self):
        for machine in self._machines:
            machine.power_off()
        for process in self._processes:
            process.kill()
            process.wait()
        for server in self._servers:
            server.shutdown()
            server.server_close()
        self._thread.shutdown()


class Machines:
    """Boots a machine behind each instance of a provider's API."""

    def __init__(self, world, cloud, api):
        self._world, self._cloud, self._api = world, cloud, api
        self._rentals, self._start_scripts, self._started = {}, {}, set()
        api.machines = self

    def start(
        self, instance, hardware, usd_per_hour, start_script=None, variables=None, user_data="", **options
    ):
        """A machine with a start script is a container, whose user is root. cloud-init runs `user_data` as root."""
        user = "root" if start_script else "ubuntu"
        self._rentals[instance] = self._world.rent(
            hardware, usd_per_hour, cloud=self._cloud, user=user, **options
        )
        self._start_scripts[instance] = start_script or user_data, variables or {}

    def address(self, instance):
        return self._rentals[instance].machine.address

    def is_up(self, instance):
        machine, (script, variables) = self._rentals[instance].machine, self._start_scripts[instance]
        if script and instance not in self._started and machine.has_booted():
            self._started.add(instance)
            self._world.start(
                machine.command("bash", "-c", script, uid=0, **variables), machine.disk / "start.log"
            )
        return machine.is_up() and (not script or machine.file(".ssh/authorized_keys").stat().st_size > 1)

    def restart(self):
        """Keep only the disk, as when a host reboots, or an instance that was outbid wins again."""
        [instance] = self._api.instances
        self._rentals[instance].machine.power_off()
        self._rentals[instance].machine.boot()
        self._started.remove(instance)
        wait_for(lambda: self.is_up(instance), "the machine to restart")

    def end(self, instance, by="provider"):
        if instance in self._rentals:
            self._world.end(self._rentals[instance], by)

    def lose(self, rental):
        """End a machine as its provider would, which then no longer lists it."""
        [instance] = [name for name, one in self._rentals.items() if one is rental]
        self.end(instance)
        del self._api.instances[instance]


def wait_for(condition, what, seconds=300):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"waited {seconds} s for {what}"
        time.sleep(0.3)
    return value
