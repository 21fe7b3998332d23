import shutil
import tempfile
from pathlib import Path

import pytest

from tests.standins.slurm import Cluster


@pytest.fixture(scope="module")
def cluster(request):
    """The tests of a module share one cluster. Its logs are kept if one of them fails."""
    path, failed = Path(tempfile.mkdtemp(prefix="slurm-")), request.session.testsfailed
    print(f"Slurm's logs: {path}")
    with Cluster(path) as made:
        yield made
    if request.session.testsfailed == failed:
        shutil.rmtree(path)
