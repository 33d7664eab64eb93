import pytest

from music_support import collection


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A library beside its songs. A test that changes either must work on a copy."""
    return collection(tmp_path_factory.mktemp("music"))
