"""An HTTP endpoint for Apprise's json:// URLs."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "t0ken-in-the-path"


class Inbox(ThreadingHTTPServer):
    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"json://{host}:{self.server_port}/{TOKEN}?rto=50&cto=50"
        self.messages = []  # each a title and a body
        self.is_broken, self.refused = False, 0
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if known := self.path == f"/{TOKEN}" and not self.server.is_broken:
            self.server.messages.append((message["title"], message["message"]))
        else:
            self.server.refused += 1
        self.server.answering.wait()
        self.send_response(200 if known else 404)
        self.end_headers()

    def log_message(self, *_):
        pass
