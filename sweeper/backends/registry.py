"""Lists the back ends. Each is a folder beside this file, and is imported only when a sweep needs it."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from sweeper.store import leases
from sweeper.store.folder import Folder

if TYPE_CHECKING:
    from sweeper.backends.base import Backend, Job, Listener


HERE = "local"


def _has_leases(folder: Folder) -> bool:
    return os.path.isdir(folder.leases) or bool(leases.unsettled(folder))


# By the name of its flag and its settings: a back end's class, and a quick test of whether it has used a folder.
# The tests never raise, since a folder that cannot be read must not keep `down` from releasing its machines.
# Local comes last, since a launch elsewhere holds the folder's lock, and Slurm's workers look like any others.
_TABLE: dict[str, tuple[str, Callable[[Folder], bool]]] = {
    "cloud": ("cloud.backend.CloudBackend", _has_leases),
    "hosts": ("ssh.backend.SshBackend", _has_leases),
    "slurm": ("slurm.backend.SlurmBackend", lambda folder: os.path.isdir(folder.slurm)),
    HERE: ("local.backend.LocalBackend", lambda folder: os.path.isdir(folder.path)),
}


def load(name: str) -> type["Backend"]:
    module, _, backend = _TABLE[name][0].rpartition(".")
    return getattr(import_module(f"{__package__}.{module}"), backend)  # type: ignore[no-any-return]


def used_by(folder: Folder) -> list[type["Backend"]]:
    """Return the back ends that may have a job or results of this sweep."""
    return [load(name) for name, (_, has_used) in _TABLE.items() if has_used(folder)]


def is_only_local(folder: Folder) -> bool:
    """Say whether no other back end has used this folder, without importing any."""
    return not any(has_used(folder) for name, (_, has_used) in _TABLE.items() if name != HERE)


def of(folder: Folder, listener: "Listener") -> list["Backend"]:
    return [backend(folder, listener) for backend in used_by(folder)]


def running(folder: Folder, listener: "Listener") -> "tuple[Backend, Job] | tuple[None, None]":
    """Return the back end that the sweep is on, and its job there."""
    for backend in of(folder, listener):
        if job := backend.find():
            return backend, job
    return None, None
