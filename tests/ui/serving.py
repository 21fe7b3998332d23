"""The real `sweeper ui`, and a sweep that runs as a test says."""

import signal
import time
from contextlib import ExitStack, contextmanager
from urllib.parse import parse_qs, urlsplit

import requests

from sweeper.store import lock
from sweeper.store.jsonl import Appender, write_json
from tests.folders import Writer


class Server:
    def __init__(self, address):
        self.address, parts = address, urlsplit(address)
        self.origin, self.port = f"http://{parts.netloc}", parts.port
        self.token = parse_qs(parts.query)["token"][0]

    def ask(self, path, body=None, headers=None, **query):
        method = "GET" if body is None else "POST"
        options = {"json": body, "headers": headers, "allow_redirects": False, "timeout": 120}
        return requests.request(method, self.origin + path, params={"token": self.token} | query, **options)

    def html(self, sweep, *names, run=""):
        answer = self.ask("/sections", {"shown": dict.fromkeys(names, ""), "run": run}, sweep=sweep)
        assert answer.ok, answer.text
        return "".join(one["html"] for _, one in answer.json()["sections"].values())


@contextmanager
def serving(project, *words):
    """Fails the test if the server prints a traceback, or does not end quietly at Ctrl-C."""
    process = project.start("ui", "--no-open", "--port", "0", *words)
    try:
        yield Server(process.stdout.readline().strip())
    finally:
        process.send_signal(signal.SIGINT)
        with process:
            said = process.stdout.read()
    assert process.returncode == 0 and "Traceback" not in said, said


class Running(ExitStack):
    """Holds the folder's lock and writes its heartbeat, as a controller does."""

    def __init__(self, path, points, **settings):
        super().__init__()
        self.writer = Writer(path, points, t0=time.time() - 600, **settings)
        self.runs, self.live, self.directories = self.writer.runs, {}, {}
        self.enter_context(lock.held(self.writer.folder))

    def log(self, run, **values):
        if run.id not in self.live:
            self.directories[run.id] = self.writer.attempt(run, [], end=None)
        directory, step = self.directories[run.id], self.live.get(run.id, {"step": -1})["step"] + 1
        log = Appender(directory.metrics)
        log.append({"t": step, "step": step, "values": values})
        log.close()
        with open(directory.output, "a") as output:
            print(f"step {step}", file=output)
        place = {"step": step, "finished": step + 1, "total": 10}
        self.live[run.id] = {"name": directory.path.name, "metrics": values, **place}
        gpu = {"id": "0", "card": "NVIDIA A10", "memory_bytes": 24 << 30, "used_bytes": 6 << 30}
        beat = {"t": self.writer.t0 + 600, "doing": None, "seconds_left": 90, "attempts": self.live}
        gpus = [gpu | {"machine": "m", "use": 0.87, "watts": None}]
        write_json(self.writer.folder.live(self.writer.journal.session), beat | {"gpus": gpus})

    def end(self, run):
        last = self.live.pop(run.id)
        ending = {name: last[name] for name in ("name", "step", "metrics")}
        ending |= {"t": self.writer.t0 + 600, "ended": self.writer.t0 + 600}
        self.writer.journal.write("end", run_id=run.id, reason="done", state="done", **ending)
