import threading
from contextlib import ExitStack

import pytest

from sweeper.backends.cloud.providers import direct, rest
from sweeper.backends.cloud.providers.lambda_cloud import Lambda
from sweeper.waiting import side_by_side
from tests.cloud.markets import put
from tests.standins.cloud import lambda_api, runpod_api, vast_api
from tests.standins.cloud.web import on_loopback


class Clock:
    """Lets clients wait in no time. It moves on when all of them are asleep."""

    def __init__(self):
        self.now, self._clients, self._sleepers, self._lock = 0.0, 1, [], threading.Lock()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        with self._lock:
            self._sleepers.append((self.now + seconds, woken := threading.Event()))
            self._move_on()
        woken.wait()

    def _move_on(self):
        if self._sleepers and len(self._sleepers) >= self._clients:
            self._sleepers.remove(first := min(self._sleepers, key=lambda one: one[0]))
            self.now = first[0]
            first[1].set()

    def side_by_side(self, call, items):
        def client(item):
            try:
                return call(item)
            finally:
                with self._lock:
                    self._clients = max(1, self._clients - 1)
                    self._move_on()

        self._clients = len(items)
        return side_by_side(client, items)


@pytest.fixture
def account(tmp_path, monkeypatch):
    """Returns a function that opens an account at a provider's stand-in, and returns the stand-in."""
    monkeypatch.setenv("HOME", str(tmp_path))
    clock = Clock()
    rest.account_of.cache_clear()
    for module in (rest, direct):
        monkeypatch.setattr(module, "time", clock)

    def open_account(cloud):
        api = {"lambda": lambda_api.LambdaApi, "runpod": runpod_api.RunPodApi, "vast": vast_api.VastApi}[
            cloud
        ]()
        api.clock, url = clock, servers.enter_context(on_loopback(api.answer, tmp_path / "api.log"))
        if cloud == "lambda":
            monkeypatch.setattr(Lambda, "url", f"{url}/api/v1")
        else:
            monkeypatch.setenv("VAST_URL" if cloud == "vast" else "RUNPOD_API_BASE_URL", url)
        if cloud == "vast":
            api.asks = {1: vast_api.ask(1, 0.3)}
        for path, text in api.files().items():
            put(tmp_path / path, text.encode())
        return api

    with ExitStack() as servers:
        servers.callback(rest.account_of.cache_clear)  # its times are this clock's
        yield open_account
