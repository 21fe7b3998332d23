"""Signs a browser in to Ray's dashboard through a link that works once."""

import secrets
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

from sweeper.errors import SweeperError
from sweeper.store import lock
from sweeper.store.folder import Folder
from sweeper.store.jsonl import read_json
from sweeper.waiting import wait_until
from sweeper.worker.stopping import is_running

COOKIE = "ray-authentication-token"
_START_S = 90


def find(folder: Folder) -> tuple[str, Path | None]:
    """Return the address of a local sweep's dashboard, and the file with its token."""
    if lock.holder(folder) is None and is_running(folder):
        raise SweeperError(
            f"{folder.name} is run on another machine or by workers, and has no dashboard here."
        )
    if lock.holder(folder) is None:
        raise SweeperError(
            f"{folder.name} is not running, and the dashboard lives only as long as a sweep does."
        )
    if not (board := read_json(folder.dashboard)):
        raise SweeperError(
            f"{folder.name} has no dashboard: it is still starting, or sweeper.dashboard is false."
        )
    return board["url"], board["token_file"] and Path(board["token_file"])


def wait_until_up(url: str) -> None:
    """Wait for a dashboard to answer. It starts some seconds after the first runs, so as not to delay them."""

    def answers() -> bool:
        with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
            return True
        return False

    if not wait_until(answers, _START_S, 0.2):
        raise SweeperError(f"The dashboard does not answer at {url}. The sweep does not need it.")


class SignIn(HTTPServer):
    timeout = 0.5

    def __init__(self, url: str, token: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.token, self.used = url, token, False
        self.secret_path = f"/{secrets.token_urlsafe(16)}"
        host = "localhost" if urlsplit(url).hostname == "localhost" else "127.0.0.1"
        self.link = f"http://{host}:{self.server_port}{self.secret_path}"


class _Handler(BaseHTTPRequestHandler):
    server: SignIn
    timeout = 2  # browsers open spare connections and send nothing on them

    def do_GET(self) -> None:
        if self.server.used or not secrets.compare_digest(
            self.path.encode(), self.server.secret_path.encode()
        ):
            self.send_error(404)
            return
        self.server.used = True
        self.send_response(302)
        self.send_header("Set-Cookie", f"{COOKIE}={self.server.token}; Path=/; HttpOnly; SameSite=Strict")
        self.send_header("Location", f"{self.server.target}/#/actors")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass
