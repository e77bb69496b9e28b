import functools

import pytest

from moesaic.workers.models.model import open_model
from tests.cluster.controller.fake_cluster import FakeCluster, first_state


@pytest.fixture(scope="session")
def state_with(tiny, tmp_path_factory):
    """A function from settings to the first state of a simulated cluster."""
    return functools.cache(functools.partial(first_state, open_model(tiny), tmp_path_factory.mktemp("keys")))


@pytest.fixture
def start(state_with):
    return lambda settings=None, **options: FakeCluster(state_with(**settings or {}), **options).start()
