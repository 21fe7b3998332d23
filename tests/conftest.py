import os
import shutil
import signal
import sys

import pytest
from hypothesis import settings

settings.register_profile("sweeper", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("sweeper")

# A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Set for the whole session, so that subprocesses and module-wide fixtures get them too.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    SKYPILOT_DISABLE_USAGE_COLLECTION="1",
    AWS_EC2_METADATA_DISABLED="true",
    DBUS_SYSTEM_BUS_ADDRESS="unix:path=/dev/null",  # so that systemd-inhibit reaches nothing
    SWEEPER_CATALOG_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
)
os.environ.pop("WANDB_API_KEY", None)
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
# No test may reach a provider, even with a key that it made up.
os.environ.setdefault("PROXY_BEFORE_TESTS", os.environ.get("https_proxy", os.environ.get("HTTPS_PROXY", "")))
os.environ["HTTPS_PROXY"] = os.environ["https_proxy"] = "http://127.0.0.1:9"


@pytest.fixture(scope="session", autouse=True)
def no_real_account(tmp_path_factory):
    """No test may find the developer's keys, leases or caches."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        for name in list(os.environ):
            if name.startswith(("XDG_", "AWS_ACCESS", "AWS_SECRET", "AWS_PROFILE", "VAST_", "RUNPOD_")):
                patch.delenv(name)
        patch.setenv("VAST_URL", "http://127.0.0.1:9")
        yield home


@pytest.fixture
def project(tmp_path):
    from tests.project import Project

    made = Project(tmp_path / "project")
    yield made
    made.end()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        yield driver.chromium.launch(executable_path=chromium, args=flags)
