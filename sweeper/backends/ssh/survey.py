"""Finds out what SSH hosts have, and whether a sweep can use them. It writes nothing on them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from sweeper.backends.remote.connection import Unreachable
from sweeper.backends.ssh import connection
from sweeper.formatting import count, gib
from sweeper.model import GIB, Gpu, Machine
from sweeper.settings.hosts import SshHost

_LEAST_BYTES, _AMPLE_BYTES = GIB, 10 * GIB
_CLOSED_PORT = 61999  # above the ports that Linux hands out
_AT_ONCE = 8  # a jump host's sshd starts to drop logins when ten are under way


@dataclass(frozen=True)
class Survey:
    host: SshHost
    problem: str = ""  # why it cannot be used; it follows the host's name
    may_return: bool = False  # the problem is only that it does not answer
    machine: Machine = field(default_factory=lambda: Machine("", 0, 0, 0))  # with the GPUs that may be used
    address: str | None = None  # at which other hosts should reach it
    driver: tuple[float, int] | None = None  # the newest CUDA that it runs, and its oldest GPU's capability
    notes: list[str] = field(default_factory=list)

    @property
    def description(self) -> str:
        machine, cards = self.machine, defaultdict(list)
        for gpu in machine.gpus:
            cards[gpu.card.removeprefix("NVIDIA ").removeprefix("GeForce ")].append(gpu.id)
        parts = [f"{len(ids)}×{card} (GPU {', '.join(ids)})" for card, ids in cards.items()]
        parts += [count(int(machine.cores), "core"), f"{gib(machine.memory_bytes)} of memory"]
        held = [f"{gib(gpu.used_bytes)} of GPU {gpu.id}" for gpu in machine.gpus if gpu.used_bytes >= GIB]
        return ", ".join(parts) + (f"; in use already: {', '.join(held)}" if held else "")

    def with_problem(self, problem: str) -> "Survey":
        return self if self.problem else replace(self, problem=problem)


def survey_all(hosts: Sequence[SshHost], takes_gpus: bool, leaves_out_cpus: bool = True) -> list[Survey]:
    """Survey the hosts side by side. Where some have GPUs that the sweep takes, the others are of no use."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        found = list(pool.map(lambda host: survey(host, takes_gpus), hosts))
    on_gpus = leaves_out_cpus and any(one.machine.gpus and not one.problem for one in found)
    seen: dict[tuple[str, str | None], str] = {}
    for index, one in enumerate(found):
        if one.problem:
            continue
        if (first := seen.setdefault((one.machine.id, one.address), one.host.name)) != one.host.name:
            found[index] = one.with_problem(f"is the same machine as {first}")
        elif on_gpus:
            found[index] = needing_a_gpu(one)
        if len(hosts) > 1 and not one.address:
            found[index] = found[index].with_problem(
                "has no IPv4 address at which the others could reach it. Give its `address` in sweeper.hosts"
            )
    return found


def reach_all(others: Sequence[Survey], head: Survey) -> list[str]:
    """Return, for each host, why it cannot reach the head. A closed port shows a way there, as no firewall drops it."""

    def reach(one: Survey) -> str:
        try:
            return connection.call(one.host.name, "reach", one.host.dir, f"{head.address}:{_CLOSED_PORT}")
        except Unreachable as error:
            return str(error)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(reach, others))


def needing_a_gpu(one: Survey) -> Survey:
    return one if one.machine.gpus else one.with_problem("has no GPU, and the runs take the other hosts'")


def survey(host: SshHost, takes_gpus: bool) -> Survey:
    try:
        return read(host, connection.call(host.name, "survey", host.dir), takes_gpus)
    except Unreachable as error:
        return Survey(host, f"cannot be reached: {error}", not isinstance(error, connection.Refused))


def read(host: SshHost, text: str, takes_gpus: bool) -> Survey:
    """Interpret what `survey` in host.sh printed."""
    said: dict[str, list[str]] = defaultdict(list)
    for key, _, value in (line.partition("=") for line in text.splitlines()):
        said[key].append(value.strip())
    one = defaultdict(str, {key: values[0] for key, values in said.items()})
    if one["system"] != "Linux":
        return Survey(host, f"runs {one['system'] or 'an unknown system'}, and a host must run Linux")
    if said["missing"]:
        ways = ". sweeper fetches uv with pip or curl, and it has neither" * ("uv" in said["missing"])
        return Survey(host, f"lacks {', '.join(said['missing'])}{ways}")
    elsewhere = "Give it another `dir` in sweeper.hosts"
    if one["unwritable"]:
        return Survey(host, f"does not let you write to {one['unwritable']}. {elsewhere}")
    if (free := _number(one["free_kib"]) << 10) < _LEAST_BYTES:
        return Survey(host, f"has only {gib(free)} free for {host.dir}. {elsewhere}")
    memory = _number(one["memory_kib"]) << 10
    try:
        gpus = _gpus(host, said, memory) if takes_gpus else {}
    except ValueError as error:
        return Survey(host, str(error))
    notes = [f"has only {gib(free)} free for {host.dir}, and torch alone can take 7."] * (free < _AMPLE_BYTES)
    if one["ends_at_logout"]:
        notes.append(
            f"ends your processes when you log out. First run: ssh {host.name} loginctl enable-linger"
        )
    addresses = [one for one in one["addresses"].split() if re.fullmatch(r"(?!127\.)\d+(\.\d+){3}", one)]
    return Survey(
        host,
        machine=Machine(one["hostname"], _number(one["cores"]), memory, memory, tuple(gpus)),
        address=host.address or next(iter(addresses), None),
        driver=(float(one["cuda"]), min(gpus.values())) if gpus else None,
        notes=notes,
    )


def _gpus(host: SshHost, said: dict[str, list[str]], memory_bytes: int) -> dict[Gpu, int]:
    """Return the GPUs that may be used, with their compute capabilities. Raises ValueError with the problem."""
    rows = [row for line in said["gpu"] if len(row := [cell.strip() for cell in line.split(",", 5)]) == 6]
    if said["gpu_error"] or (rows and not said["cuda"]):
        raise ValueError(
            f"has a driver that is too old or does not work. nvidia-smi says: {(said['gpu_error'] or ['no CUDA'])[0]}"
        )
    have = [row[0] for row in rows]
    if host.gpus is not None:
        if absent := [str(gpu) for gpu in host.gpus if str(gpu) not in have]:
            raise ValueError(f"has no GPU {', '.join(absent)}. nvidia-smi lists: {', '.join(have) or 'none'}")
        rows = [row for row in rows if int(row[0]) in host.gpus]
    elif said["visible"]:
        words = [word.strip() for word in said["visible"][0].split(",") if word.strip()]
        rows = [
            row
            for row in rows
            if any(row[0] == word or (word[:4] == "GPU-" and row[1].startswith(word)) for word in words)
        ]
    return {
        # A GPU that reports no memory of its own shares the machine's.
        Gpu(index, name, _number(total) << 20 or memory_bytes, _number(used) << 20): _number(
            cap.replace(".", "")
        )
        for index, _, total, used, cap, name in rows
    }


def _number(text: str) -> int:
    return int(text) if text.isdigit() else 0
