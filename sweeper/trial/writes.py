"""Records the first files that a run writes outside its own folder, so that the controller can see runs clash.

Every Python process of a `command` loads this file, whatever its version: keep it light and plain.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST = 50
_CACHES = ("site-packages", "Caches")


def _sibling(name: str) -> Any:
    """Load a module of this folder by its path, as sitecustomize does."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location(f"_sweeper_{name}", os.path.join(os.path.dirname(__file__), f"{name}.py"))
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def install() -> None:
    if (
        "SWEEPER_BRIEF" not in os.environ
        or not hasattr(sys, "addaudithook")
        or hasattr(sys, "_sweeper_writes")
    ):
        return
    vars(sys)["_sweeper_writes"] = True  # this file may be loaded twice, under two names
    on_write = _Writes(os.environ["SWEEPER_BRIEF"]).on_event
    table_copies = _sibling("table_copies")
    copies = table_copies.Copies(os.environ["SWEEPER_BRIEF"])
    table_copies.install(copies)

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in ("open", "os.rename", "os.mkdir", "import"):
            try:
                on_write(event, args)
                if event == "os.rename":
                    copies.before_rename(os.fsdecode(args[0]), os.fsdecode(args[1]))
                elif event == "open" and not args[2] & os.O_WRONLY and not isinstance(args[0], int):
                    copies.note_read(os.fsdecode(args[0]))
            except Exception:  # it would be raised in the user's own call
                pass

    sys.addaudithook(hook)


class _Places:
    """Holds the paths and secrets that decide whether a write is recorded."""

    def __init__(self, context: dict[str, Any]) -> None:
        self.root = os.path.realpath(context["root"]) + os.sep
        self.logs = [
            os.path.join(one["attempt_dir"], "written.jsonl") for one in context["stack"] or [context]
        ]
        self.stack = [os.path.basename(os.path.dirname(one["attempt_dir"])) for one in context["stack"]]
        own = os.path.dirname(os.path.dirname(os.path.dirname(context["run_dir"])))  # the sweep folder
        self.own = os.path.realpath(own) + os.sep
        shared = ("/dev", "/proc", "/sys", "/tmp", os.environ.get("TMPDIR") or "/tmp")
        self.shared = tuple(os.path.realpath(path) + os.sep for path in shared)
        self.secrets = [os.environ[name] for name in context["secrets"] if os.environ.get(name)]


class _Writes:
    def __init__(self, context_json: str) -> None:
        self._context_json = context_json
        self._places: _Places | None = None  # made at the first write
        self._seen: set[str] = set()
        self._watches_torch = self._noting = False

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if len(self._seen) >= _MOST:
            return
        self._watch_torch()
        if event == "os.rename":
            self._note(args[1])
        elif event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and not args[2] & os.O_APPEND:
            self._note(args[0])

    def _watch_torch(self) -> None:
        """Follow `torch.save` too, which opens its file in C++."""
        module = sys.modules.get("torch.serialization")
        real = getattr(module, "_open_zipfile_writer", None)
        if real and not self._watches_torch:
            self._watches_torch = True

            def opener(file: Any, *args: Any, **kwargs: Any) -> Any:
                sys.audit("open", file, "w", os.O_WRONLY)  # for this hook, and for store/fence.py
                return real(file, *args, **kwargs)

            vars(module)["_open_zipfile_writer"] = opener

    def _note(self, file: Any) -> None:
        if isinstance(file, (str, bytes, os.PathLike)) and len(self._seen) < _MOST and not self._noting:
            self._noting = True  # importing json may itself write a file
            try:
                self._record(os.path.realpath(os.fsdecode(file)))
            finally:
                self._noting = False

    def _record(self, path: str) -> None:
        if f"{os.sep}__pycache__{os.sep}" in path:
            return
        import json  # late, so that a process which writes nothing does not pay for it

        places = self._places = self._places or _Places(json.loads(self._context_json))
        inside = path.startswith(places.root)
        name = path[len(places.root) :] if inside else path
        if (
            name in self._seen
            or path.startswith(places.own)
            or (not inside and (path + os.sep).startswith(places.shared))
            or os.path.isdir(path)  # Python opens a temporary file by its folder's name
            or name.endswith("lock")
            or any(part.startswith(".") or part in _CACHES for part in name.split(os.sep))
            or any(secret in name for secret in places.secrets)
        ):
            return
        record = {"path": name, "stack": places.stack} if places.stack and not self._seen else {"path": name}
        self._seen.add(name)
        try:
            for file in places.logs:
                with open(file, "a") as log:
                    log.write(json.dumps(record) + "\n")
        except OSError:
            pass
