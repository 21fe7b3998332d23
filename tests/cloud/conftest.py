from contextlib import ExitStack

import pytest

from sweeper.backends.cloud.providers import direct, rest
from sweeper.backends.cloud.providers.lambda_cloud import Lambda
from tests.cloud.markets import put
from tests.standins.cloud import lambda_api, runpod_api, vast_api
from tests.standins.cloud.web import on_loopback


class Clock:
    """Lets a client wait out a rate limit in no time."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def account(tmp_path, monkeypatch):
    """Returns a function that opens an account at a provider's stand-in, and returns the stand-in."""
    monkeypatch.setenv("HOME", str(tmp_path))
    clock = Clock()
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
        yield open_account
