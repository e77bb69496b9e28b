import contextlib

import pytest

from moesaic.router.client import Client
from tests.router.resuming.relay import Relay


@pytest.fixture
def stack(scripted):
    """It closes before the clusters do."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def relay(stack):
    return lambda cluster, cuts=(), **options: stack.enter_context(Relay(cluster.address, cuts, **options))


@pytest.fixture
def client_of(stack):
    return lambda *servers, **options: stack.enter_context(Client([one.address for one in servers], **options))
