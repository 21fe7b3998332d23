"""Carries what an attempt's processes need to know from the engine, through their environment."""

import json
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sweeper.store.folder import AttemptDir


@dataclass(frozen=True)
class AttemptContext:
    attempt_dir: str
    run_dir: str
    root: str
    entry: str | None
    earlier: list[str]  # the names of the run's earlier attempts, oldest first
    started: float  # on this machine's clock
    checkpoint_every_s: float
    stop_file: str  # appears when the attempt should save and end
    metric: str | None  # the name that a bare returned number gets
    secrets: list[str]  # names of variables
    device: str  # cuda, mps or cpu
    prepare: bool = False  # `entry` is the sweep's `prepare`, and the config a list of configs
    told_to_resume: bool = False  # its command line has the sweep's `resume_args`
    # With `sweeper.stack`, this has the `attempt_dir`, `run_dir` and `earlier` of each member, its own first.
    stack: list[dict[str, Any]] = field(default_factory=list)
    started_monotonic: float = field(default_factory=time.monotonic)  # all of a machine's processes share it

    def elapsed(self) -> float:
        """Return the seconds since the attempt began, whatever has happened to the wall clock."""
        return round(time.monotonic() - self.started_monotonic, 4)

    @property
    def attempt(self) -> AttemptDir:
        return AttemptDir(Path(self.attempt_dir))

    @property
    def lineage(self) -> list[AttemptDir]:
        return [*map(self.attempt.sibling, self.earlier), self.attempt]

    @property
    def members(self) -> list["AttemptContext"]:
        """Return the context of each run that this process trains."""
        return [replace(self, **own) for own in self.stack] or [self]

    @property
    def dropped_file(self) -> str:
        """This file lists the attempt folders of the members that are to end, while the others go on."""
        return f"{self.stop_file}.dropped"

    def environment(self) -> dict[str, str]:
        return {
            "SWEEPER_OTHER_ATTEMPT_DIRS": "\n".join(own["attempt_dir"] for own in self.stack[1:]),
            "SWEEPER_BRIEF": json.dumps(vars(self)),
            "SWEEPER_ATTEMPT_DIR": self.attempt_dir,
            "SWEEPER_ROOT": self.root,
            "SWEEPER_RUN_DIR": self.run_dir,
            "SWEEPER_DEVICE": self.device,
        }

    @classmethod
    def received(cls) -> "AttemptContext | None":
        text = os.environ.get("SWEEPER_BRIEF")
        return cls(**json.loads(text)) if text else None
