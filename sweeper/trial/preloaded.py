"""Imports libraries in the warm server, and gives up a fork in which they would miss a variable.

A library reads some variables only as it loads. If a run changes one of those before its own import of that
library, the fork's copy has the old value, so the process is replaced by a fresh one.
"""

import importlib
import os
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from sweeper import process_tree, programs
from sweeper.store.attempt_context import AttemptContext
from sweeper.trial import devices
from sweeper.trial.recorder import current

# What Python reads is observed. What compiled code reads cannot be, and these are the prefixes that it uses.
_OF_COMPILED_CODE = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "VECLIB_", "NPY_", "ARROW_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "DNNL_", "ONEDNN_", "FBGEMM_", "KINETO_", "GLOG_"),
)
_PASSES_ON = ("os", "collections.abc", "_collections_abc", devices.__name__, __name__)


class Preloaded:
    def __init__(self, names: list[str]) -> None:
        self._first_env = dict(os.environ)
        self._reads: dict[str, set[str]] = {}  # the variables that each import looked up
        for name in names:
            self._import(name)
        self._modules = set(sys.modules)
        self._set_by_libraries = os.environ.keys() - self._first_env.keys()

    def _import(self, name: str) -> None:
        reads = self._reads[name] = set()
        listed: set[Any] = set()
        look_up, iterate = os._Environ.__getitem__, os._Environ.__iter__

        def listing(environ: Any) -> Any:
            listed.update(iterate(environ))
            return iterate(environ)

        def noting(environ: Any, key: Any) -> Any:
            # torch copies the whole environment for a subprocess, which is no use of each variable.
            if key not in listed or sys._getframe(1).f_code.co_name in ("get", "setdefault", "__contains__"):
                reads.add(os.fsdecode(key))
            listed.discard(key)
            return look_up(environ, key)

        _replace(__getitem__=noting, __iter__=listing)
        with suppress(Exception):  # the attempt will meet the same error, and show it
            importlib.import_module(name)
        _replace(__getitem__=look_up, __iter__=iterate)
        reads -= {name for name in reads if name.startswith("SWEEPER_")}  # our own hooks look at these

    def guard(self, env: Mapping[str, str], cwd: str) -> None:
        """In a fork that has got `env`, start afresh, now or later, if a library would miss a variable."""
        context = AttemptContext.received()
        if not self._reads or not context:
            return
        pid, needs_fresh = os.getpid(), Path(context.stop_file).with_name(f"no-fork-{context.entry}")

        def start_afresh() -> NoReturn:
            process_tree.kill(process_tree.descendants(psutil.Process()))
            os.chdir(cwd)
            os.execve(
                sys.executable, programs.command_in(sys.executable, "attempt"), {**self._first_env, **env}
            )

        def on_use(name: str) -> None:
            if os.getpid() != pid or not self._is_the_runs(_caller()) or not (library := self._missing(name)):
                return
            recorder, said = current(), f"sweeper: {library} reads {name} as it loads"
            if recorder.next_step or recorder.loop_step is not None or _holds_mps_client():
                print(f"{said}, and it is too late to start again. Set it earlier.", file=sys.stderr)
                return
            sys.stdout.flush()
            print(f"{said}, so the run starts again, without a fork.", file=sys.stderr, flush=True)
            with suppress(OSError):
                needs_fresh.touch()  # so that later runs do nothing twice
            start_afresh()

        def on_event(event: str, args: tuple[Any, ...]) -> None:
            if event in ("os.putenv", "os.unsetenv"):
                name, *value = map(os.fsdecode, args)
                if os.environ.get(name) != next(iter(value), None):
                    on_use(name)

        def asking(method: Callable[..., Any]) -> Callable[..., Any]:
            """Watch `setdefault` and `in`, which would find a library's own value and leave the run's unset."""

            def ask(environ: Any, key: Any, *default: Any, **named: Any) -> Any:
                if key in self._set_by_libraries:
                    on_use(key)
                return method(environ, key, *default, **named)

            return ask

        # The server has one thread, and a fork passes its own count on to the libraries by other means.
        threads = {
            name for name, value in self._first_env.items() if name.endswith("_THREADS") and value == "1"
        }
        own = (name for name in env.keys() - threads if env[name] != self._first_env.get(name))
        if needs_fresh.exists() or any(map(self._missing, own)):
            start_afresh()
        sys.addaudithook(on_event)
        if self._set_by_libraries:
            _replace(setdefault=asking(os._Environ.setdefault), __contains__=asking(os._Environ.__contains__))

    def _missing(self, variable: str) -> str | None:
        """Return a library that reads this variable as it loads, and that the run has not imported yet."""
        for library, reads in self._reads.items():
            compiled = variable.startswith(_OF_COMPILED_CODE) and library not in ("hydra", "torch._dynamo")
            if (compiled or variable in reads) and not self._is_imported(library):
                return library
        return None

    def _is_imported(self, library: str) -> bool:
        """Say whether the run's code holds the library, or a module, class or function of it."""
        spaces = [
            getattr(sys.modules.get(name), "__dict__", {}) for name in sys.modules.keys() - self._modules
        ]
        spaces += [frame.f_locals for frame, _ in traceback.walk_stack(None) if self._is_the_runs(frame)]
        signs = (f"{library}.", "torch._inductor.") if library == "torch._dynamo" else f"{library}."
        return any(f"{_home(value)}.".startswith(signs) for space in spaces for value in list(space.values()))

    def _is_the_runs(self, frame: types.FrameType) -> bool:
        return frame.f_globals.get("__name__") not in self._modules


def _home(value: object) -> str:
    """Return the name of a module, or of the one that defines a class or function, without waking a lazy object."""
    if issubclass(type(value), types.ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__"))
    return str(value.__module__) if issubclass(type(value), type | types.FunctionType) else ""


def _replace(**methods: Callable[..., Any]) -> None:
    for name, function in methods.items():
        setattr(os._Environ, name, function)


def _caller() -> types.FrameType:
    """Return the frame of the code that is using the environment."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _PASSES_ON:
        frame = frame.f_back
    return frame


def _holds_mps_client() -> bool:
    """Say whether replacing this process would cut off a client of MPS, which harms the other runs on its GPU."""
    cuda = sys.modules.get("torch.cuda")
    return "SWEEPER_MPS_FAULT_FILE" in os.environ and bool(cuda and cuda.is_initialized())
