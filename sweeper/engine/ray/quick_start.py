"""Keeps the processes that runs do not need out of a local Ray's start-up, and ends it without delay.

Ray has no flags for this, so it rests on the version of Ray that pyproject.toml pins.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

_DASHBOARD_AFTER_S = 3
# A raylet insists on two agents, and waits for their ports unless it is given some. Nothing listens on port 9.
_NO_AGENTS = {
    "--dashboard_agent_command": "/bin/sh -c cat",  # it ends when the raylet closes its input
    "--runtime_env_agent_command": "/bin/sh -c cat",
    "--dashboard_agent_listen_port": "9",
    "--runtime_env_agent_port": "9",
    "--metrics-agent-port": "9",
    "--metrics_export_port": "9",
}


@contextmanager
def essentials_only(agents: bool) -> Iterator[list[Callable[[], None]]]:
    """Make `ray.init` leave out its dashboard, and yield the calls that start it.

    The raylet's two agents serve the dashboard and runtime environments, and cannot be started later.
    """
    from ray._private import services, utils
    from ray._private.node import Node

    late: list[Callable[[], None]] = []
    real = services.start_ray_process

    def put_off(start: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: late.append(partial(start, *args, **kwargs))

    def without_agents(command: list[str], kind: str, **kwargs: Any) -> Any:
        if kind == "raylet":
            command = [word for word in command if not word.startswith(tuple(_NO_AGENTS))]
            command += map("=".join, _NO_AGENTS.items())
        return real(command, kind, **kwargs)

    with ExitStack() as stack:
        for name in ("start_monitor", "start_log_monitor", "start_api_server"):
            stack.enter_context(patch.object(Node, name, put_off(getattr(Node, name))))
        if not agents:
            stack.enter_context(patch.object(services, "start_ray_process", without_agents))
            stack.enter_context(patch.object(utils, "get_dashboard_dependency_error"))  # it imports them all
        yield late


@contextmanager
def started_later(starts: list[Callable[[], None]], home: Path, ours: list[psutil.Process]) -> Iterator[None]:
    """Start more of Ray's processes once the first runs are under way, and add them to `ours`."""
    from ray._private import services

    over, lock, real = threading.Event(), threading.Lock(), services.start_ray_process

    def start_process(*args: Any, **kwargs: Any) -> Any:
        with lock:
            if not over.is_set():
                # The dashboard is the process that would ask the metadata addresses.
                kwargs["env_updates"] = (kwargs.get("env_updates") or {}) | {"HOME": str(home)}
                started = real(*args, **kwargs)
                ours.append(psutil.Process(started.process.pid))
                return started
        raise SystemExit  # ends the thread

    def start_all() -> None:
        if not over.wait(_DASHBOARD_AFTER_S):
            with patch.object(services, "start_ray_process", start_process):
                for start in starts:
                    start()
        over.wait()  # on Linux, Ray's processes die with the thread that started them

    if starts:
        threading.Thread(target=start_all, daemon=True).start()
    try:
        yield
    finally:
        with lock:
            over.set()


def shut_down() -> None:
    """Disconnect, and kill Ray's processes. Asked to end, they take a second over state that is thrown away."""
    import ray
    from ray._private.node import Node

    real = Node.kill_all_processes

    def at_once(node: Node, **options: Any) -> None:
        real(node, **options | {"allow_graceful": False})

    with patch.object(Node, "kill_all_processes", at_once):
        ray.shutdown()
