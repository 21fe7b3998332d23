"""Decides who may use the live page. Other users of the machine can reach its port, and so can any web site."""

import secrets
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK = ("127.0.0.1", "localhost", "::1")  # on any port, as `ssh -L` may change that
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'unsafe-inline'; img-src 'self' data: blob:; "
        b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]


class Guard:
    """Lets a request through only if it has the token, and does not come from another site.

    The token is in every address. A cookie would also go to the other servers on this machine's ports.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self.token = app, secrets.token_urlsafe(24)
        self._once: dict[str, str] = {}

    def one_time_path(self, target: str) -> str:
        """Return a path that leads to `target` once. Anyone can read a browser's command line, so it gets this."""
        path = f"/open/{secrets.token_urlsafe(24)}"
        self._once[path] = target
        return path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        await (self._intercept(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        is_own = request.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        if _host_name(host) not in _LOOPBACK or origin not in (None, f"http://{host}") or not is_own:
            text = (
                "This page answers no other site. Paste the address that `sweeper ui` printed into a new tab."
            )
            return PlainTextResponse(text, 403)
        if target := self._once.pop(request.scope["path"], None):
            return RedirectResponse(target)
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), self.token.encode()):
            return PlainTextResponse("Open the whole address that `sweeper ui` printed, with its token.", 403)
        return None


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
