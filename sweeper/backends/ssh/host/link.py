"""Connects the SSH hosts of a sweep to its head, which runs the controller.

The others ask the head where its Ray is, and one of them keeps a copy of the sweep folder in case the head dies.
Each end proves to the other that it has the lease's token.
"""

import json
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from sweeper.store import jsonl
from sweeper.store.folder import Folder
from sweeper.sync import stream

ROUND_S = 1.0
# A stranger's bytes fail an assert.
BROKEN = (OSError, EOFError, ValueError, AuthenticationError, AssertionError)
_ANSWER_S = 10
_PRESENT_S = 20.0
_COPY_SILENCE_S = 120
_MOST_BYTES = 4096


@dataclass(frozen=True)
class Answer:
    ray: str | None  # the address of the head's Ray, while that is up
    wants_copy: bool
    own_address: str  # the one by which this host has reached the head


class LinkServer:
    """Answers the other hosts, on threads of its own."""

    def __init__(self, address: str, token: bytes, folder: Folder, lease_id: str) -> None:
        self._token, self._folder, self._lease_id = token, folder, lease_id
        self._socket = socket.create_server((address, 0))
        self.address = f"{address}:{self._socket.getsockname()[1]}"
        self.ray: str | None = None
        self._seen: dict[str, float] = {}
        self._copying = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def joined(self) -> list[str]:
        """Return the names of the hosts whose Ray has joined ours."""
        return sorted(name for name, at in self._seen.copy().items() if time.monotonic() - at < _PRESENT_S)

    def stop_copying(self) -> bool:
        """Let no more copies begin, and return True, unless a host is still copying the sweep."""
        return self._copying.acquire(blocking=False)

    def _accept(self) -> None:
        while True:
            try:
                threading.Thread(target=self._serve, args=[self._socket.accept()[0]], daemon=True).start()
            except (OSError, RuntimeError):  # too many files or threads, for now
                time.sleep(ROUND_S)

    def _serve(self, peer: socket.socket) -> None:
        with suppress(*BROKEN), peer, _messages(peer) as messages:
            deliver_challenge(messages, self._token)
            answer_challenge(messages, self._token)
            asked = json.loads(messages.recv_bytes(_MOST_BYTES))
            if "copy" not in asked:
                if self.ray and asked["ray"] == self.ray:
                    self._seen[asked["name"]] = time.monotonic()
                else:
                    self._seen.pop(asked["name"], None)
                _send(messages, ray=self.ray, wants_copy=not self._copying.locked())
            elif self._copying.acquire(blocking=False):
                try:
                    peer.settimeout(_COPY_SILENCE_S)
                    with peer.makefile("rb") as requests, peer.makefile("wb") as replies:
                        stream.serve(self._folder, self._lease_id, requests, replies)
                finally:
                    self._copying.release()


@dataclass(frozen=True)
class LinkClient:
    """Its methods raise one of `BROKEN`, and ConnectionRefusedError once the head's job is over."""

    head: str  # ADDRESS:PORT
    token: bytes
    name: str

    def ask(self, ray: str | None) -> Answer:
        """Tell the head which Ray this host has joined, and return what it says."""
        with self._connect(name=self.name, ray=ray) as (peer, messages):
            said = json.loads(messages.recv_bytes(_MOST_BYTES))
            return Answer(said["ray"], said["wants_copy"], peer.getsockname()[0])

    def copy(self, folder: Folder, lease_id: str) -> None:
        """Mirror the head's sweep folder, checkpoints included, until the sweep is over."""
        with self._connect(copy=True) as (peer, _):
            peer.settimeout(_COPY_SILENCE_S)
            with peer.makefile("wb") as requests, peer.makefile("rb") as replies:
                receiver, over = stream.Receiver(folder, requests, replies), False
                while not over:
                    over = any(
                        one["event"] == "waiting" for one in jsonl.read(folder.lease_report(lease_id))[-1:]
                    )
                    began = time.monotonic()
                    receiver.pull(heavy=True)
                    time.sleep(0 if over else max(ROUND_S, min(30.0, 10 * (time.monotonic() - began))))

    @contextmanager
    def _connect(self, **asked: Any) -> Iterator[tuple[socket.socket, Connection]]:
        address, _, port = self.head.rpartition(":")
        with socket.create_connection((address, int(port)), _ANSWER_S) as peer, _messages(peer) as messages:
            answer_challenge(messages, self.token)
            deliver_challenge(messages, self.token)
            _send(messages, **asked)
            yield peer, messages


def _messages(peer: socket.socket) -> Connection:
    """Wrap a socket for whole messages. That needs a blocking one, so the kernel keeps the time limit."""
    peer.setblocking(True)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a host that goes away says nothing
    for option, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 5), ("TCP_USER_TIMEOUT", 30_000)):
        if hasattr(socket, option):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _ANSWER_S, 0))
    return Connection(os.dup(peer.fileno()))


def _send(messages: Connection, **values: Any) -> None:
    messages.send_bytes(json.dumps(values).encode())
