"""Defines `sweeper.env`, the environment variables that each run gets."""

import re
from typing import Annotated

from pydantic import BeforeValidator

_GPUS = (
    "Each run sees only its own GPUs. To say how many, set sweeper.resources.gpus. To choose those that the sweep "
    "may use, export the variable in your shell"
)
# These are the variables that sweeper sets for each run, and what to do instead.
_OURS = {
    r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER": _GPUS,
    r"WANDB_(MODE|PROJECT|ENTITY)": "Set sweeper.wandb.mode, project or entity",
    r"WANDB_(RUN_ID|RUN_GROUP|NAME)": "W&B's runs are named after their params, and grouped by sweeper.name",
    r"SWEEPER_.*": "Choose another name",
}


def check(variables: object) -> object:
    """Raise if a name or a value cannot be a run's. No message shows a value, which may be a secret."""
    if not isinstance(variables, dict):
        raise ValueError("it should hold names with their values, as in env: {HF_HUB_OFFLINE: 1}")
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
            shown = re.sub("(?s)([=:]).*", r"\1...", str(name))
            raise ValueError(f"{shown!r} cannot name a variable. Write NAME: VALUE, as in HF_HUB_OFFLINE: 1")
        if isinstance(value, dict | list) or "\0" in str(value):
            raise ValueError(
                f"{name} should be one piece of text, a number, true, false or null. To vary it, vary a key of the "
                f"config, and write {name}: ${{KEY}}"
            )
        for pattern, advice in _OURS.items():
            if re.fullmatch(pattern, name):
                raise ValueError(f"sweeper sets {name} itself. {advice}")
    return variables


# None unsets a variable. `Settings.env` holds the first run's values: read a run's own from `Run.variables`.
Env = Annotated[dict[str, str | None], BeforeValidator(check)]
