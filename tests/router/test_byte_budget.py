import contextlib
import functools
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from moesaic.protos.errors import OverloadedError
from moesaic.router.byte_budget import ByteBudget

LIMIT_BYTES, MOST_BYTES = 1 << 20, 300_000
STEPS = st.lists(st.tuples(st.integers(0, 30), st.none() | st.integers(1, MOST_BYTES), st.booleans()), min_size=20)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(STEPS)
def test_holds_overdraw_it_by_at_most_one_and_all_comes_back(steps):
    budget, held = ByteBudget(LIMIT_BYTES, "bytes"), {}
    with mock.patch("moesaic.router.byte_budget._GRACE_S", 0):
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
