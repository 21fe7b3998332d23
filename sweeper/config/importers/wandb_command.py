"""The macros in a W&B sweep's `command`."""

import json
import re
from collections.abc import Callable
from typing import Any

from sweeper.config.resolve import World
from sweeper.config.tree import Tree
from sweeper.errors import SweeperError
from sweeper.model import CONFIG_FILE
from sweeper.store.literals import unpack

ARGS: dict[str, Callable[[dict[str, Any]], list[str]]] = {
    "args": lambda config: [f"--{key}={value}" for key, value in config.items()],
    "args_no_hyphens": lambda config: [f"{key}={value}" for key, value in config.items()],
    "args_no_boolean_flags": lambda config: [
        f"--{key}" if value is True else f"--{key}={value}"
        for key, value in config.items()
        if value is not False
    ],
    "args_no_equals": lambda config: [
        word for key, value in config.items() for word in (f"--{key}", str(value))
    ],
    "args_append_hydra": lambda config: [f"+{key}={value}" for key, value in config.items()],
    "args_override_hydra": lambda config: [f"++{key}={value}" for key, value in config.items()],
    "args_json": lambda config: [json.dumps(config)],
    "args_json_file": lambda config: [CONFIG_FILE],
}
ENVVAR = re.compile(r"\$\{envvar:([A-Z0-9_]+)\}")


def expand(command: list[str], config: Tree, world: World) -> list[str]:
    def variable(match: re.Match[str]) -> str:
        value = world.getenv(match[1])
        if value is None:
            raise SweeperError(f"{world.source}: command reads ${match[1]}, which is not set. Export it.")
        return value

    argv = []
    for word in command:
        macro = ARGS.get(word[2:-1]) if word.startswith("${") and word.endswith("}") else None
        argv += macro(unpack(config)) if macro else [ENVVAR.sub(variable, word)]
    return argv
