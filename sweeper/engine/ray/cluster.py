"""Starts a Ray of our own that stays on this machine, or joins one that exists."""

import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from sweeper import process_tree
from sweeper.engine.ray import quick_start
from sweeper.errors import SweeperError

_REAL_HOME = "SWEEPER_REAL_HOME"
_VITAL = ("gcs_server", "raylet")
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # `ray start` posts once even when they are off
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a late call from a thread would start a Ray with none of this
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload and reinstall the project
}


@dataclass(frozen=True)
class Dashboard:
    url: str
    token_file: str | None


def private_dir() -> Path:
    """Make a folder for Ray's sockets, logs and token. Its path is short, because a socket's must be."""
    return Path(tempfile.mkdtemp(prefix="sweeper-", dir=temp_dir()))


def temp_dir() -> Path:
    short = len(os.fsencode(tempfile.gettempdir())) <= 24
    return Path(tempfile.gettempdir() if short else "/tmp")


def ray_environment(private: Path) -> dict[str, str]:
    """Return the variables to start Ray's own processes with. The token is read from `private`/token."""
    # Without this file in its home, Ray asks the metadata addresses of three clouds which one it is on.
    (private / "ray_bootstrap_config.yaml").write_text("{}\n")
    if not (token := private / "token").exists():
        token.touch(mode=0o600)
        token.write_text(secrets.token_hex(32))
    return _QUIET | {
        "HOME": str(private),
        _REAL_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "RAY_worker_niceness": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # it would kill our actors for what a run has used
    }


def without_ray(env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment of one of Ray's workers as its machine's user would have it."""
    clean = {name: value for name, value in env.items() if not name.startswith(("RAY_", "SPT_NOENV"))}
    clean.pop("OMP_NUM_THREADS", None)
    if home := clean.pop(_REAL_HOME, None):
        clean["HOME"] = home
    return clean


@contextmanager
def local(private: Path, gpus: Sequence[str], dashboard: bool) -> Iterator[Dashboard | None]:
    env = (
        ray_environment(private)
        | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # read on import; the one way to stay on loopback
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            "HIP_VISIBLE_DEVICES": ",".join(gpus),  # Ray reads this one where the GPUs are AMD's
            "RAY_enable_metrics_collection": "0",  # only Prometheus reads them, and they keep 17 kB for each run's name
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_health_check_failure_threshold": "1000000",  # a busy or suspended machine is not a dead one
        }
    )
    port = _port(8265) if dashboard else None
    home, others = os.environ.get("HOME"), psutil.Process().children()
    # The first three would belong to another cluster, and Ray refuses the last.
    for name in (
        "RAY_AUTH_TOKEN",
        "RAY_JOB_CONFIG_JSON_ENV_VAR",
        "RAY_RUNTIME_ENV_HOOK",
        "ROCR_VISIBLE_DEVICES",
    ):
        os.environ.pop(name, None)
    os.environ.update(env)
    try:
        import ray

        for tries_left in (2, 1, 0):
            try:
                late = _start(private, len(gpus), port)
                break
            except Exception as error:  # Ray raises the base class when a busy machine misses its 30 s limit
                ours = [child for child in psutil.Process().children() if child not in others]
                process_tree.end([*ours, *process_tree.descendants(*ours)])
                ray.shutdown()
                if not tries_left:
                    raise SweeperError(f"Ray did not start: {error}\nIs this machine overloaded?") from None
    finally:
        os.environ["HOME"] = home or env[_REAL_HOME]
    ours = [child for child in psutil.Process().children() if child not in others]
    has_died = watch_local()
    try:
        with quick_start.started_later(late, private, ours):
            yield Dashboard(f"http://127.0.0.1:{port}", env["RAY_AUTH_TOKEN_PATH"]) if dashboard else None
    finally:
        family = [*ours, *process_tree.descendants(*ours)]
        if not has_died():  # else calls are stuck in it, and to disconnect under them ends this process
            quick_start.shut_down()
        process_tree.end(family)


def _start(private: Path, gpus: int, port: int | None) -> list[Callable[[], None]]:
    """Start Ray, and return the calls that start its dashboard on `port`."""
    import ray

    with quick_start.essentials_only(agents=port is not None) as dashboard_starts:
        ray.init(
            address="local",  # or it might join someone else's
            num_gpus=gpus,
            num_cpus=os.cpu_count(),
            include_dashboard=None if port else False,  # None: do without it if it fails
            dashboard_port=port,
            object_store_memory=100 << 20,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=str(private),
        )
    return dashboard_starts if port else []


def watch_local() -> Callable[[], bool]:
    """Return a check for the death of the Ray that `local` started. Its raylet also dies when an agent does."""
    vital = {}
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() in _VITAL and process_tree.is_alive(child):
                vital[child.name()] = child
    return lambda: not all(name in vital and process_tree.is_alive(vital[name]) for name in _VITAL)


@contextmanager
def joined(address: str) -> Iterator[Dashboard | None]:
    _check_reachable(address)
    os.environ.update(_QUIET)
    import ray

    try:
        context = ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise SweeperError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip()}\n"
            f"Run sweeper on one of its machines, with Ray {ray.__version__} and the cluster's token."
        ) from None
    try:
        token = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
        url = context.dashboard_url
        yield Dashboard(f"http://{url}", str(token) if token.exists() else None) if url else None
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail at once if nothing answers at the address. Ray itself would try for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdigit() or int(port) > 65535:
        raise SweeperError(
            f"--address {address} is not HOST:PORT. Give the one that `ray start --head` printed."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise SweeperError(
            f"Nothing answers at --address {address} ({error}). Check that the Ray cluster is up."
        ) from None


def _port(wanted: int) -> int:
    try:
        return free_port(wanted)
    except OSError:
        return free_port()


def free_port(wanted: int = 0) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", wanted))
        return int(probe.getsockname()[1])
