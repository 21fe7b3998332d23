"""Makes a Hydra app that is started with --info say where it looks for its config, and exit.

It runs in the app's own interpreter, which may be old and without sweeper installed.
"""

import json
import os
import sys
from importlib.util import find_spec
from typing import Any


def install(marker: str) -> None:
    try:
        from hydra._internal.hydra import Hydra
    except Exception:  # a launcher's Python, and not the app's
        return

    def answer(self: Any, info: str, config_name: Any, overrides: Any, **_: Any) -> None:
        places = [one for one in self.config_loader.get_search_path().get_path() if one.provider != "hydra"]
        folders = [folder for place in places for folder in _folders(place.path)]
        sys.stdout.flush()
        os.write(1, f"\n{marker}{json.dumps({'name': config_name, 'folders': folders})}\n".encode())
        os._exit(0)

    Hydra.show_info = answer  # type: ignore[method-assign, assignment]


def _folders(place: str) -> "list[str]":
    # The latter are Hydra's own plugins.
    if place.startswith(("structured://", "pkg://hydra_plugins.hydra_")):
        return []
    if not place.startswith("pkg://"):
        return [os.path.abspath(place.replace("file://", "", 1))]
    try:
        spec = find_spec(place[len("pkg://") :].replace("/", ".").strip("."))
    except (ImportError, ValueError):
        return []
    return list(spec.submodule_search_locations or []) if spec else []
