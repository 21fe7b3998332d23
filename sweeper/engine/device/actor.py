"""Defines the Ray actor that owns one GPU, or one machine without GPUs."""

import os
from pathlib import Path
from typing import Any

import ray

from sweeper import processes
from sweeper.engine import hardware
from sweeper.engine.device.runner import Runner
from sweeper.engine.messages import ActorInfo, Setup
from sweeper.engine.ray.transfer import RemoteDisk
from sweeper.store import fence
from sweeper.store.folder import Folder


class Worker(Runner):
    def __init__(self, sweep: str, apple: bool) -> None:
        gpus = [hardware.APPLE] if apple else [str(gpu) for gpu in ray.get_gpu_ids()]
        super().__init__(hardware.Device(gpus[0]) if gpus else None)
        self._title = f"{sweep}: {f'GPU {gpus[0]}' if gpus else 'CPUs'} on {self._host}"
        # An actor that has lost its Ray would otherwise wait for its attempts to finish, for nobody.
        processes.when_orphaned(lambda: os._exit(1))

    def join(self, setup: Setup) -> ActorInfo:
        if Folder(Path(setup.folder)).exists():  # a machine with a disk of its own has only a scratch folder
            fence.guard_sweep(setup.folder)
        return super().join(setup)

    def __repr__(self) -> str:
        return self._title  # Ray's dashboard shows this

    def disk(self, method: str, *args: Any) -> Any:
        """Call a method of `RemoteDisk` on this machine."""
        return getattr(RemoteDisk(), method)(*args)
