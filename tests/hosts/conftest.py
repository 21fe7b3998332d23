import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cloud.scenarios.conftest import pytest_runtest_makereport  # noqa: F401


@pytest.fixture
def lab(request):
    """A laptop, to which a test adds hosts. A failed test's disks and logs are kept."""
    from tests.standins.lab.lab import Lab

    path = Path(tempfile.mkdtemp(prefix="standin-"))
    # Each host's environment is tens of thousands of links, which a disk can take a minute to delete.
    subprocess.run(["mount", "-t", "tmpfs", "none", path], check=True)
    try:
        lab = Lab(path)
        yield lab
        lab.world.close()
        if request.node.failed:
            print(f"Disks and logs: {path}-kept")
            with suppress(shutil.Error):  # sockets cannot be copied
                shutil.copytree(
                    path, f"{path}-kept", symlinks=True, ignore=shutil.ignore_patterns("env", "uv")
                )
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
        path.rmdir()
