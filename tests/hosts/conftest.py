import pytest

from tests.hosts.machines import make_shared_folder


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """One for all tests, so that the kernels are built once."""
    return make_shared_folder(tmp_path_factory.mktemp("shared"))
