"""The warm server imports the heavy libraries once, and then forks a fresh process for every attempt.

It must stay single-threaded and only ever import. Touching a device or running a threaded tensor operation
here would poison or hang every child. It also sees to it that no process outlives its attempt or the actor.

The actor sends one byte, which is echoed, with two descriptors: a socket and the pipe for output. On that
socket the child reads its request (a JSON line: env, cwd, argv), and the server answers with the pid and
later with [status, CPU seconds, peak bytes].
"""

import atexit
import gc
import importlib
import json
import os
import selectors
import signal
import socket
import sys
import time
import weakref
from contextlib import suppress

from sweeper.trial import forked, reaping
from sweeper.trial.preloaded import Preloaded


def _fork_under_reaper(control: socket.socket) -> None:
    """Return in a new process, and leave this one to clean up if that is killed.

    Ray kills the children of an actor that exits, too soon for them to clean up. It spares grandchildren.
    """
    adopts = reaping.adopt_orphans()
    if server := os.fork():
        control.close()
        os.waitpid(server, 0)
        if adopts:
            reaping.end_orphans(spare=())
        os._exit(0)


def _drop_torchs_exit_work() -> None:
    """Spare each fork a tenth of a second at its exit, in which torch would tidy up after our imports."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False
    if log_compile_times := getattr(sys.modules.get("torch._dynamo.utils"), "dump_compile_times", None):
        atexit.unregister(log_compile_times)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's workers block SIGINT
    _fork_under_reaper(control)
    gc.disable()  # collections take a quarter of torch's import
    with suppress(Exception):  # the attempt will meet the same error, and show it
        importlib.import_module("sweeper.trial.child")
    preloaded = Preloaded(sys.argv[2:])
    _drop_torchs_exit_work()
    gc.freeze()  # or each child's first collection would copy every page
    gc.enable()
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    trees = reaping.ProcessTrees()
    replies: dict[int, socket.socket] = {}
    try:
        while True:
            with selectors.DefaultSelector() as selector:  # it is closed before each fork
                for one in (control, woken):
                    selector.register(one, selectors.EVENT_READ)
                ready = [key.fileobj for key, _ in selector.select(0.5)]
            if woken in ready:
                woken.recv(4096)
            for pid, ending in trees.reap():
                with suppress(OSError), replies.pop(pid) as reply:
                    reply.sendall(json.dumps(ending).encode() + b"\n")
            trees.scan(time.monotonic())
            if control not in ready:
                continue
            message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if not message:
                return  # the actor is gone
            control.sendall(message)
            reply, server = socket.socket(fileno=descriptors[0]), os.getpid()
            # A stop request must wait until the child has dropped our handler, or it would be lost.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            if (pid := os.fork()) == 0:
                forked.become_attempt(
                    server, reply, descriptors[1], [control, woken, wake, *replies.values()], preloaded
                )
            os.close(descriptors[1])
            trees.add(pid)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            replies[pid] = reply
            with suppress(OSError):
                reply.sendall(b"%d\n" % pid)
    finally:
        trees.end_all()
        os._exit(0)


if __name__ == "__main__":
    main()
