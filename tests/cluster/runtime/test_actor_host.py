import pytest

from moesaic.cluster.controller.processes.interfaces import SupersededError
from moesaic.cluster.runtime import actor_host


def test_a_host_refuses_an_older_controller(monkeypatch):
    monkeypatch.setattr("gc.disable", lambda: None)
    monkeypatch.setattr(actor_host, "exit_with_raylet", lambda: None)
    host = actor_host.ActorHost("worker", "builtins:dict", None)
    host.call(2, "pid")
    with pytest.raises(SupersededError, match="follows controller 2, not 1"):
        host.call(1, "clear")
