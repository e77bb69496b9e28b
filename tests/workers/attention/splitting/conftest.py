import pytest

from moesaic.workers.attention.splitting import payoff


@pytest.fixture(autouse=True)
def heads_always_pay(monkeypatch):
    """On a tiny model they never do."""
    monkeypatch.setattr(payoff, "_SHARED_STEPS", 1 << 30)
