import asyncio

import pytest
from ray.exceptions import RayTaskError

from moesaic.cluster.controller.processes.interfaces import SupersededError
from moesaic.cluster.runtime import actor_host
from moesaic.protos.errors import MoesaicError


def test_a_host_refuses_an_older_controller(monkeypatch):
    monkeypatch.setattr("gc.disable", lambda: None)
    monkeypatch.setattr(actor_host, "exit_with_raylet", lambda: None)
    host = actor_host.ActorHost("worker", "builtins:dict", None)
    host.call(2, "pid")
    with pytest.raises(SupersededError, match="follows controller 2, not 1"):
        host.call(1, "clear")


def test_a_bug_in_an_actor_is_reported_with_its_traceback():
    async def call():
        raise RayTaskError("call", "Traceback:\nKeyError: 'x'", KeyError("x")).as_instanceof_cause()

    with pytest.raises(MoesaicError, match=r"(?s)^expert-0 failed:.*KeyError: 'x'"):
        asyncio.run(actor_host.result_of("expert-0", call()))
