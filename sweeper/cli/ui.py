"""`sweeper ui`."""

import os
import socket
import threading
import webbrowser
from contextlib import suppress
from urllib.parse import urlsplit

from sweeper.store.folder import Folder


def ui(sweep: str | None, port: int | None, opens_browser: bool) -> None:
    named = Folder.find(sweep) if sweep else None
    is_remote = "SSH_CONNECTION" in os.environ

    def announce(address: str, one_time_address: str) -> None:
        own = urlsplit(address).port
        tunnel = f"On your own computer, first run: ssh -L {own}:127.0.0.1:{own} {socket.gethostname()}\n"
        print(
            f"{address}\n{tunnel * is_remote}Keep that address to yourself. Ctrl-C ends only the page.",
            flush=True,
        )
        if opens_browser and not is_remote:  # there it would be a text browser, which takes over the terminal
            threading.Thread(target=webbrowser.open, args=[one_time_address], daemon=True).start()

    from sweeper.ui.server import serve

    with suppress(KeyboardInterrupt):
        serve(named, port, announce)
