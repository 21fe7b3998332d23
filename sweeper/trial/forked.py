"""Makes a fork of the warm server behave like a process that was started afresh."""

import atexit
import ctypes
import gc
import io
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

from sweeper.trial import devices, reaping, title
from sweeper.trial.preloaded import Preloaded


def become_attempt(
    server: int, reply: socket.socket, output: int, inherited: Iterable[socket.socket], preloaded: Preloaded
) -> NoReturn:
    status = 1
    try:
        os.setsid()
        reaping.die_with_parent()
        reaping.adopt_orphans()  # so that the server's orphans are only ever those of ended attempts
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        for other in inherited:
            other.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        with reply, reply.makefile("rb") as file:
            request = json.loads(file.readline())
        if os.getppid() == server:
            status = _run(request["env"], request["cwd"], request["argv"], preloaded)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _run(env: dict[str, str], cwd: str, argv: list[str] | None, preloaded: Preloaded) -> int:
    if argv:
        os.environ.clear()  # an entry keeps what the libraries set as the server imported them
    os.environ.update(env)  # before the exec too, which `used` logs only for an attempt that it finds there
    os.chdir(cwd)
    if argv:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
        try:
            os.execvp(argv[0], argv)
        except OSError as error:
            print(f"Cannot start {argv[0]}: {error.strerror}", file=sys.stderr)
            return 127
    from sweeper.trial import child

    devices.install()
    _set_threads(env)  # before the guard, which would take the variable that threadpoolctl sets for the run's
    preloaded.guard(env, cwd)
    title.set_short_name()
    title.set_command_line()
    sys.path_importer_cache.clear()  # those for the project were made before its snapshot was known
    sys.dont_write_bytecode = "PYTHONDONTWRITEBYTECODE" in env
    _reseed()
    status = child.main()
    _finish_process()
    return status


def _reseed() -> None:
    """Reseed NumPy and torch, or every fork would draw the same numbers. Python's generator reseeds itself."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _set_threads(env: dict[str, str]) -> None:
    """Set the libraries' thread counts. They read their variables when the server imported them, and saw 1."""

    def count(library: str) -> int:
        values = (env.get(f"{name}_NUM_THREADS", "") for name in (library.upper(), "OMP"))
        return next((int(value) for value in values if value.isdigit() and int(value)), 1)

    if "numpy" in sys.modules and max(map(count, ("omp", "mkl", "openblas"))) > 1:
        import threadpoolctl

        for library in threadpoolctl.ThreadpoolController().lib_controllers:
            library.set_num_threads(count(library.internal_api))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count("mkl"))  # as it does by itself, with or without MKL


def _finish_process() -> None:
    """Join threads, run exit hooks and close files as an ordinary exit does, without its slow module teardown."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    files = [thing for thing in gc.get_objects() if issubclass(type(thing), io.IOBase)]
    plain = io.BufferedWriter | io.BufferedRandom | io.FileIO
    for file in (sys.stdout, sys.stderr):
        with suppress(Exception):
            file.flush()
    for file in sorted(
        files, key=lambda file: (isinstance(file, plain), not isinstance(file, io.TextIOBase))
    ):
        if not isinstance(file, io.FileIO):
            with suppress(Exception):
                file.close()
    ctypes.CDLL(None).fflush(None)
