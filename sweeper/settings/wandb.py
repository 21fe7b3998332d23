"""Defines the `sweeper.wandb` section."""

import re
from typing import Literal

from pydantic import field_validator

from sweeper.settings.base import Section


class Wandb(Section):
    project: str | None = None
    entity: str | None = None
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"

    @field_validator("project", "entity")
    @classmethod
    def _acceptable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", name):
            raise ValueError(f"W&B refuses the name {name!r}. Use 1 to 128 characters, without / \\ # ? % :")
        return name
