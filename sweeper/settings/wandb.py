"""Defines the `sweeper.wandb` section."""

import re
from typing import Literal

from pydantic import field_validator

from sweeper.settings.base import Section


class Wandb(Section):
    project: str | None = None
    """Unset, it is `WANDB_PROJECT`, or else the sweep's name. A rehearsal shares its sweep's project, in a
    group of its own.
    """

    entity: str | None = None
    """Unset, it is `WANDB_ENTITY`, or else the key's default team."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """Whether the curves are sent. `sweeper sync` can send them later, whatever the mode was.

    - `auto` is online with a key, and otherwise off. It obeys `WANDB_MODE=offline` and `disabled`.
    - `online` ignores `WANDB_MODE`.
    - `offline` writes each run under `wandb/` in the sweep's folder when it ends.
    - `disabled` writes and sends nothing.
    """

    @field_validator("project", "entity")
    @classmethod
    def _acceptable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", name):
            raise ValueError(f"W&B refuses the name {name!r}. Use 1 to 128 characters, without / \\ # ? % :")
        return name
