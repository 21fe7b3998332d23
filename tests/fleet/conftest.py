import fsspec
import pytest

from tests.standins.buckets.standin_bucket import StandinBucket


@pytest.fixture
def url(tmp_path, monkeypatch):
    """Is the address of an empty bucket."""
    monkeypatch.setenv("HOME", str(tmp_path))
    fsspec.register_implementation("standin", StandinBucket, clobber=True)
    return f"standin://{tmp_path}/bucket"
