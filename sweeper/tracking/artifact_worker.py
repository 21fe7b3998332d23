"""Carries out one call of artifacts.py. It reads a JSON request and writes a JSON reply."""

import json
import math
import os
import re
import signal
import sys
from pathlib import Path

import wandb

from sweeper.store import grids
from sweeper.store.folder import Folder
from sweeper.tracking import open_run, server
from sweeper.tracking.account import RunGroup, shortened

_TYPE = "sweeper-results"
_RESULTS_RUN = "results"  # Only a run can log an artifact, and this is that run's id.


class ArtifactSet:
    def __init__(self, folder: Folder, name: str) -> None:
        grid = grids.newest(folder)
        self._folder = folder
        self._place = server.with_entity(RunGroup.of(folder, grid["name"], grid["settings"]["wandb"]))
        self._name = re.sub(
            r"[^\w.-]", "-", shortened(f"{self._place.group}-{self._place.salt}-{name}"), flags=re.ASCII
        )
        self._path = f"{self._place.entity}/{self._place.project}/{self._name}"

    def put(self, files: dict[str, str], keep: int | None) -> str:
        artifact = wandb.Artifact(self._name, _TYPE)
        for inside, path in files.items():
            # This copies the file first, as a log may still be growing.
            artifact.add_file(path, inside, skip_cache=True)
        name = shortened(f"{self._place.group} {_RESULTS_RUN}")
        run = open_run.start(
            self._folder, self._place, _RESULTS_RUN, online=True, live=False, name=name, job_type=_RESULTS_RUN
        )
        version = run.log_artifact(artifact).wait().version
        run.finish()
        if keep is not None:
            self.delete(max(keep, 1))
        return version

    def get(self, into: str, version: str) -> list[str] | None:
        if not self._all():
            return None
        artifact = wandb.Api().artifact(f"{self._path}:{version}")
        artifact.download(into, skip_cache=True)
        return sorted(artifact.manifest.entries)

    def versions(self) -> list[str]:
        return [artifact.version for artifact in self._all()]

    def delete(self, keep: int) -> None:
        for artifact in self._all()[: -keep or None]:
            artifact.delete(delete_aliases=True)

    def _all(self) -> list[wandb.Artifact]:
        # The client raises alike for "no such artifact" and for a failure, which must not pass for it.
        if not server.has_artifact(self._place, _TYPE, self._name):
            return []
        found = [one for one in wandb.Api().artifacts(_TYPE, self._path) if one.state == "COMMITTED"]
        return sorted(found, key=lambda artifact: int(artifact.version[1:]))


def main() -> None:
    request = json.load(sys.stdin)
    # This ends the process on time even if its caller is killed.
    signal.alarm(math.ceil(request["timeout_s"]) + 1)
    channel = os.dup(1)
    # wandb-core outlives this process by a moment, and the caller would wait for any pipe that it inherited.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        artifacts = ArtifactSet(Folder(Path(request["folder"])), request["with"].pop("name"))
        reply = {"result": getattr(artifacts, request["action"])(**request["with"])}
    except Exception as error:
        trouble = server.as_trouble(error)
        reply = {"trouble": str(trouble), "refused": isinstance(trouble, server.AccessRefused)}
    with open(channel, "w") as file:
        json.dump(reply, file)
    os._exit(0)  # an ordinary exit would wait for the client to flush


if __name__ == "__main__":
    main()
