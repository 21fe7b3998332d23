import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cloud.scenarios.conftest import pytest_runtest_makereport  # noqa: F401


@pytest.fixture
def lab(request):
    """A laptop, to which a test adds hosts. A failed test's disks and logs are kept."""
    from tests.standins.lab.lab import Lab

    path = Path(tempfile.mkdtemp(prefix="standin-"))
    print(f"Disks and logs: {path}")
    lab = Lab(path)
    yield lab
    lab.world.close()
    if not request.node.failed:
        shutil.rmtree(path)
