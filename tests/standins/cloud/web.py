"""What the stand-ins for the providers' APIs have in common: HTTP, rate limits and a record of every exchange."""

import json
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: object  # parsed if it was sent as JSON, and otherwise bytes
    sender: str  # an address

    @property
    def key(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")


def handler(answer, log):
    """`answer(Request)` returns a status, a body (bytes, None or something for JSON), and optionally headers."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
            if "json" in self.headers.get("Content-Type", ""):
                body = json.loads(body or "null")
            query, sender = dict(parse_qsl(url.query)), self.client_address[0]
            status, reply, *more = answer(
                Request(self.command, url.path, query, dict(self.headers), body, sender)
            )
            with open(log, "a") as file:
                print(time.strftime("%T"), sender, self.command, self.path, status, file=file)
            raw = reply is None or isinstance(reply, bytes)
            data = reply or b"" if raw else json.dumps(reply).encode()
            headers = {
                "Content-Type": "text/plain" if raw else "application/json",
                **(more[0] if more else {}),
            }
            with suppress(OSError):  # a client that was killed
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(data)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_POST = do_PUT = do_DELETE = respond

        def log_message(self, *args):
            pass

    return Handler


@contextmanager
def on_loopback(answer, log):
    """Serve over plain HTTP, and yield the address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler(answer, log)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class ProviderApi:
    """Its instances are only rows, until `machines` is set to something that boots one behind each."""

    def __init__(self):
        self.clock = time  # a quick test puts a simulated one here and in the client
        self.machines = None
        self.failure = None  # an answer to give to everything
        self.exchanges = []  # of (request, status, reply)
        self.instances = {}
        self._calls, self._lock = defaultdict(list), threading.Lock()

    def answer(self, request):
        with self._lock:
            answer = self.failure or self._answer(request)
            self.exchanges.append((request, *answer[:2]))
        return answer

    def _wait_s(self, who, calls, period_s):
        """Count a call and return 0, or return how long it is until `who` may make one more."""
        now = self.clock.monotonic()
        recent = self._calls[who] = [t for t in self._calls[who] if t > now - period_s]
        if len(recent) >= calls:
            return recent[0] + period_s - now
        recent.append(now)
        return 0

    def _is_up(self, instance_id):
        return self.machines is None or self.machines.is_up(instance_id)

    def _end(self, instance_id, sender):
        if self.machines:
            self.machines.end(instance_id, sender)
