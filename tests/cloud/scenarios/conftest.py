import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.failed = getattr(item, "failed", False) or report.failed
    return report


@pytest.fixture
def scene(request):
    """A scene on Lambda, unless it is parametrized with another cloud. A failed scenario's disks and logs are kept."""
    from tests.standins.cloud.scene import Scene

    path = Path(tempfile.mkdtemp(prefix="standin-"))
    print(f"Disks and logs: {path}")
    scene = Scene(path, getattr(request, "param", "lambda"))
    yield scene
    for one in scene.world.rentals:
        print(f"{one.machine.name}: billed ${one.usd:.4f}, ended by {one.ended_by}")
    scene.world.close()
    if not request.node.failed:
        shutil.rmtree(path)
