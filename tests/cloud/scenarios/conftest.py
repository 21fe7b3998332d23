import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.failed = getattr(item, "failed", False) or report.failed
    return report


@pytest.fixture
def disks(request):
    """Is a folder for the machines' disks and logs. A failed scenario's are kept."""
    path = Path(tempfile.mkdtemp(prefix="standin-"))
    # Each machine's environment is tens of thousands of links, which a disk can take a minute to delete.
    subprocess.run(["mount", "-t", "tmpfs", "none", path], check=True)
    yield path
    if request.node.failed:
        print(f"Disks and logs: {path}-kept")
        with suppress(shutil.Error):  # sockets cannot be copied
            shutil.copytree(path, f"{path}-kept", symlinks=True, ignore=shutil.ignore_patterns("env", "uv"))
    subprocess.run(["umount", "--lazy", path], check=True)
    path.rmdir()


@pytest.fixture
def scene(request, disks):
    """Is a scene on Lambda, unless it is parametrized with another cloud."""
    from tests.standins.cloud.scene import Scene

    scene = Scene(disks, getattr(request, "param", "lambda"))
    yield scene
    for one in scene.world.rentals:
        print(f"{one.machine.name}: billed ${one.usd:.4f}, ended by {one.ended_by}")
    scene.world.close()
