"""Answers the live page's requests. Each names its sweep in `?sweep=`."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import resources
from typing import Any
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from sweeper.errors import SweeperError
from sweeper.report.listings import is_file_of
from sweeper.report.page import PLOTLY, templates
from sweeper.store.folder import Folder
from sweeper.ui.page import SECTIONS, macro
from sweeper.ui.run import image_type
from sweeper.ui.watch import Watch

_SCRIPTS = {
    "plotly.js": PLOTLY,
    "page.js": ("sweeper.report", "assets/page.js"),
    "curves.js": ("sweeper.report", "assets/curves.js"),
    "live.js": ("sweeper.ui", "assets/live.js"),
}
_LOOK_EVERY_S = 0.25
_LONGEST_WAIT_S = 30
_MOST_POINTS = 20_000


class Site:
    """Serves the sweeps under sweeps/, and one other if it was named."""

    def __init__(self, named: Folder | None, tunnels: ExitStack) -> None:
        self._watches = {named.name: Watch(named)} if named else {}
        self._tunnels = tunnels
        self.is_closing: Callable[[], bool] = lambda: False
        self.app = Starlette(
            routes=[
                Route("/", self.page),
                Route("/script/{name}", self.script),
                Route("/wait", self.wait),
                Route("/sections", self.sections, methods=["POST"]),
                Route("/series", self.series, methods=["POST"]),
                Route("/file", self.file),
                Route("/dashboard", self.dashboard),
                Route("/steer", self.steer, methods=["POST"]),
            ],
            middleware=[Middleware(GZipMiddleware, minimum_size=20_000, compresslevel=1)],  # for `ssh -L`
            exception_handlers={SweeperError: _refuse, OSError: _refuse},
        )

    def watches(self) -> dict[str, Watch]:
        for folder in Folder.here():
            self._watches.setdefault(folder.name, Watch(folder))
        return {name: watch for name, watch in self._watches.copy().items() if watch.folder.exists()}

    def _watch(self, request: Request) -> Watch:
        name = request.query_params.get("sweep", "")
        watch = self._watches.get(name) or self.watches().get(name)
        if not watch or not watch.folder.exists():
            raise HTTPException(404, f"There is no sweep {name} here.")
        return watch

    def page(self, request: Request) -> Response:
        name, token = request.query_params.get("sweep"), request.query_params["token"]
        sections = SECTIONS if name else ("sweeps",)
        template = templates("sweeper.ui").get_template("live.html")
        html = template.render(title=name or "Sweeps", sweep=name, token=token, sections=sections)
        return HTMLResponse(html, headers={"cache-control": "no-store"})

    def script(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in _SCRIPTS:
            raise HTTPException(404)
        text = (resources.files(_SCRIPTS[name][0]) / _SCRIPTS[name][1]).read_bytes()
        # Its address has the token, so a new server's scripts are fetched anew.
        return Response(
            text, media_type="text/javascript", headers={"cache-control": "private, max-age=86400"}
        )

    async def wait(self, request: Request) -> Response:
        """Answer once the folder's stamp is another, so that an idle page does nothing meanwhile."""
        stamp = self._watch(request).stamp if "sweep" in request.query_params else self._stamp_of_all
        give_up_at = time.monotonic() + _LONGEST_WAIT_S
        while stamp() == request.query_params.get("stamp") and time.monotonic() < give_up_at:
            if self.is_closing():
                break
            await asyncio.sleep(_LOOK_EVERY_S if "sweep" in request.query_params else 2)
        return Response(status_code=204)

    async def sections(self, request: Request) -> Response:
        asked = await _body(request, shown=dict, run=str)
        if "sweep" not in request.query_params:
            return _json(await run_in_threadpool(self._listing))
        if not asked["shown"].keys() <= {*SECTIONS, "run", "log"}:
            raise HTTPException(400)
        return _json(await run_in_threadpool(self._watch(request).sections, asked["shown"], asked["run"]))

    def _stamp_of_all(self) -> str:
        return str(hash(tuple(watch.stamp() for watch in self.watches().values())))

    def _listing(self) -> str:
        stamp, rows = self._stamp_of_all(), []
        for name, watch in self.watches().items():
            try:
                with watch.results() as results:
                    rows.append(
                        (not results.running, name, macro("sweep_row")(name, results, watch.backends.status))
                    )
            except (SweeperError, OSError) as error:
                rows.append((True, name, macro("unreadable_row")(name, str(error))))
        html = macro("sweeps")([row for *_, row in sorted(rows)])
        return json.dumps({"stamp": stamp, "sections": {"sweeps": ["", {"html": html, "data": {}}]}})

    async def series(self, request: Request) -> Response:
        asked = await _body(request, runs=list, metric=str, over=str, points=int, window=list)
        arguments = list(map(str, asked["runs"])), asked["metric"], asked["over"]
        window = [end for end in asked["window"] if isinstance(end, int | float)]
        points = min(max(asked["points"], 10), _MOST_POINTS)
        found = await run_in_threadpool(self._watch(request).series, *arguments, points, window)
        return _json(json.dumps(found, separators=(",", ":")))

    def file(self, request: Request) -> Response:
        """Send a file of a run: as an image, as plain text, or else to be saved. It is never a page."""
        folder, asked = self._watch(request).folder, request.query_params
        path = folder.run(asked.get("run", "")) / asked.get("name", "")
        if not is_file_of(folder, path):
            raise HTTPException(404, "The sweep's folder has no such file. No link out of it is followed.")
        with open(path, "rb") as file:
            is_text = b"\0" not in file.read(4096)
        kind = image_type(path.name) or ("text/plain" if is_text else None)
        return FileResponse(
            path,
            media_type=kind or "application/octet-stream",
            filename=path.name,
            content_disposition_type="inline" if kind else "attachment",
            headers={"cache-control": "no-cache"},
        )

    def dashboard(self, request: Request) -> Response:
        """Send the browser to Ray's dashboard, signed in."""
        from sweeper.app import dashboard, jobs

        watch = self._watch(request)
        if tunnel := jobs.holder(watch.folder, watch.backends).dashboard():
            url, token = self._tunnels.enter_context(tunnel)
        else:
            url, token_file = dashboard.find(watch.folder)
            token = token_file.read_text().strip() if token_file else ""
        dashboard.wait_until_up(url)
        address = urlsplit(url)
        if address.hostname not in ("127.0.0.1", "localhost"):  # our cookie would not reach it
            return RedirectResponse(url)
        response = RedirectResponse(f"http://{request.url.hostname}:{address.port}/#/actors")
        response.set_cookie(dashboard.COOKIE, token, httponly=True, samesite="strict")
        return response

    async def steer(self, request: Request) -> Response:
        asked = await _body(request, command=str, runs=list)
        if (
            asked["command"] not in ("stop", "redo") or not asked["runs"]
        ):  # with no runs, `stop` ends the sweep
            raise HTTPException(400)
        return await run_in_threadpool(_steer, self._watch(request), asked["command"], asked["runs"])


def _steer(watch: Watch, command: str, run_ids: list[object]) -> Response:
    """Run the very command that the user would type, and answer with what it prints."""
    with watch.results():
        ids = [watch.run(str(one)).id for one in run_ids]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "sweeper", command, str(watch.folder.path), *ids],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # closing the server does not cut it short
    )
    return PlainTextResponse(done.stdout, 409 if done.returncode else 200)


async def _body(request: Request, **fields: type) -> dict[str, Any]:
    """Return a request's JSON, which must have fields of these types."""
    with suppress(ValueError):
        body = await request.json()
        if isinstance(body, dict) and all(isinstance(body.get(name), kind) for name, kind in fields.items()):
            return body
    raise HTTPException(400)


def _json(text: str) -> Response:
    return Response(text, media_type="application/json")


def _refuse(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error).encode(errors="replace"), 409)
