import pytest

from tests.cloud.scenarios.conftest import disks, pytest_runtest_makereport  # noqa: F401


@pytest.fixture
def lab(disks):  # noqa: F811
    """Is a laptop, to which a test adds hosts."""
    from tests.standins.lab.lab import Lab

    lab = Lab(disks)
    yield lab
    lab.world.close()
