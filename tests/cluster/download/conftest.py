import os

import pytest
from huggingface_hub import constants

from tests.support.hubs import Hub


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """A stand-in for the hub, with an empty cache. This process and its children use both."""
    with Hub(tiny, tmp_path) as server:
        for name in os.environ.keys() - server.env.keys():
            monkeypatch.delenv(name)
        for name, value in server.env.items() - os.environ.items():
            monkeypatch.setenv(name, value)
        # The hub's client has read the environment already, when it was imported.
        monkeypatch.setattr(constants, "ENDPOINT", server.env["HF_ENDPOINT"])
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache.parent))
        yield server
