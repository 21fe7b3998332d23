import pytest

from tests.cloud.scenarios.conftest import disks  # noqa: F401
from tests.hosts.conftest import lab, pytest_runtest_makereport  # noqa: F401


@pytest.fixture
def place(request, tmp_path):
    """The place that the test is parametrized with. A failed test shows every command and its output."""
    with request.param(tmp_path, request) as made:
        yield made
        print(*(command for command in made.commands if "--json" not in command.process.args), sep="\n\n")
