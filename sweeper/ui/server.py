"""Runs the live page's server on loopback, until it is interrupted."""

import socket
from collections.abc import Callable
from contextlib import ExitStack
from urllib.parse import urlencode

import uvicorn

from sweeper.errors import SweeperError
from sweeper.store.folder import Folder
from sweeper.ui.guard import Guard
from sweeper.ui.routes import Site

USUAL_PORT = 8642


def serve(named: Folder | None, port: int | None, announce: Callable[[str, str], None]) -> None:
    """Serve the sweeps here. `announce` gets the page's address, and one that leads to it once."""
    with _listen(port) as listening, ExitStack() as tunnels:
        site = Site(named, tunnels)
        guard = Guard(site.app)
        # The access log would hold the token.
        options = {"access_log": False, "lifespan": "off", "ws": "none", "proxy_headers": False}
        server = uvicorn.Server(uvicorn.Config(guard, log_level="warning", **options))  # type: ignore[arg-type]
        site.is_closing = lambda: server.should_exit
        origin = f"http://127.0.0.1:{listening.getsockname()[1]}"
        path = "/?" + urlencode({"token": guard.token} | ({"sweep": named.name} if named else {}))
        announce(origin + path, origin + guard.one_time_path(path))
        server.run([listening])


def _listen(port: int | None) -> socket.socket:
    """Take the port that was asked for, or else the usual one, or else any."""
    try:
        return socket.create_server(("127.0.0.1", USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        reason = (error.strerror or "").partition(" (")[0]
        raise SweeperError(
            f"Cannot listen on port {port}: {reason}. Leave out --port, or name another."
        ) from None
