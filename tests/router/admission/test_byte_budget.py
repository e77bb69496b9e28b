import contextlib
import functools
import gc
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.harness import connection_loads
from moesaic.protos.errors import OverloadedError
from moesaic.router.admission.byte_budget import ByteBudget
from tests.support.clusters import wait_for

LIMIT_BYTES, MOST_BYTES = 1 << 20, 300_000
STEPS = st.lists(st.tuples(st.integers(0, 30), st.none() | st.integers(1, MOST_BYTES), st.booleans()), min_size=20)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(STEPS)
def test_holds_overdraw_it_by_at_most_one_and_all_comes_back(steps):
    budget, held = ByteBudget(LIMIT_BYTES, "bytes"), {}
    with mock.patch("moesaic.router.admission.byte_budget._GRACE_S", 0):
        for holder, size_bytes, is_droppable in steps:
            if size_bytes is None:
                budget.release(holder)
                held.pop(holder, None)
                continue
            with contextlib.suppress(OverloadedError):
                budget.hold(holder, size_bytes, functools.partial(held.pop, holder) if is_droppable else None)
                held[holder] = size_bytes
            assert sum(held.values()) < LIMIT_BYTES + MOST_BYTES
    for holder in held:
        budget.release(holder)
    budget.hold("first", LIMIT_BYTES * 3 // 4 - 1)
    budget.hold("second", MOST_BYTES)


@pytest.mark.slow
@pytest.mark.parametrize("port", ["http", "grpc"])
def test_refused_requests_are_freed_without_the_garbage_collector(scripted, port):
    cluster = scripted(workers=0)
    cluster.callback(gc.enable)
    cluster.callback(tracemalloc.stop)
    size_bytes, count = connection_loads.REQUEST_BYTES, 6
    gc.disable()
    tracemalloc.start()
    if port == "http":
        assert connection_loads.burst(cluster.router.http_address, count, b"[".ljust(size_bytes)).statuses == {
            "400": count
        }
    else:
        outcome = connection_loads.grpc_messages(cluster.router.grpc_address, count, size_bytes + 1)
        assert outcome.statuses == {"INVALID_ARGUMENT": count}
    wait_for(lambda: tracemalloc.get_traced_memory()[0] < 4 * size_bytes, timeout_s=10)
