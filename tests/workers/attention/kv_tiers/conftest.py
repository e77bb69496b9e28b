import pytest

from moesaic.workers.attention.kv_tiers import fetch, fetcher, janitor, tiers


@pytest.fixture(autouse=True)
def slow_prefill(monkeypatch, tmp_path):
    """A tiny model computes faster than anything can be fetched, so workers are told that a token takes long."""
    monkeypatch.setitem(fetcher._FIRST_TOKEN_S, "cpu", 1.0)
    monkeypatch.setattr(fetcher, "_SMOOTHING", 0)
    monkeypatch.setattr(fetch, "LEAST_PATIENCE_S", 10)
    monkeypatch.setattr(tiers, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(janitor, "GRACE_S", 0.0)
