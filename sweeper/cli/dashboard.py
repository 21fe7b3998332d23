"""`sweeper dashboard`."""

import threading
import time
import webbrowser
from urllib.parse import urlsplit

from sweeper.app import jobs
from sweeper.app.dashboard import SignIn, find, wait_until_up
from sweeper.cli import terminal
from sweeper.cli.listener import Printer, refreshed

_LINK_LASTS_S = 300


def dashboard(sweep: str) -> None:
    folder = refreshed(sweep)
    if tunnel := jobs.holder(folder, Printer(terminal.console())).dashboard():
        with tunnel as (url, token):
            print("The tunnel stays open until Ctrl-C. It does not keep the machine up.", flush=True)
            open_dashboard(url, token)
        return
    url, token_file = find(folder)
    if urlsplit(url).hostname not in ("127.0.0.1", "localhost"):  # our cookie would not reach it
        print(f"Open {url}" + (f" and paste the token that is in {token_file}" if token_file else ""))
        return
    if token_file:
        print(f"To sign in by hand, as through an SSH tunnel, paste the token that is in {token_file}")
    open_dashboard(url, token_file.read_text().strip() if token_file else "")


def open_dashboard(url: str, token: str) -> None:
    wait_until_up(url)
    with SignIn(url, token) as server:
        print(f"Opening {url} through this link, which signs you in once:\n  {server.link}", flush=True)
        threading.Thread(target=webbrowser.open, args=[server.link], daemon=True).start()
        give_up = time.monotonic() + _LINK_LASTS_S
        while not server.used and time.monotonic() < give_up:
            server.handle_request()
