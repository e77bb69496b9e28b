import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moesaic.workers.exchange.protocol.native import native
from moesaic.workers.experts.call_merger import CallMerger
from moesaic.workers.experts.merge_policy import MAX_HOLD_S, MergePolicy, WaitingCall
from tests.support.clusters import wait_for

LAYERS, PASS_S = 24, 0.005


def simulate(layers, away_s, passes=600, pairs=8, leaves_at=None, kind=MergePolicy):
    """Callers that begin at `layers`. Returns each pass's number of calls, each call's wait, and the idle time."""
    policy, now_s, sizes, waits_s, idle_s = kind(LAYERS, large_call_pairs=100), 0.0, [], [], 0.0
    coming, waiting = {caller: WaitingCall(layer, pairs, 0.0) for caller, layer in enumerate(layers)}, {}
    while len(sizes) < passes:
        if len(sizes) == leaves_at:
            coming.pop(0, None)
            waiting.pop(0, None)
        for caller in [caller for caller, call in coming.items() if call.since_s <= now_s]:
            waiting[caller] = coming.pop(caller)
            policy.arrived(caller, waiting[caller])
        layer, wait_s = policy.choose(waiting, now_s) if waiting else (None, 1e9)
        if layer is None:
            then_s = min([now_s + wait_s + 1e-9, *(call.since_s for call in coming.values())])
            idle_s, now_s = idle_s + (then_s - now_s) * bool(waiting), then_s
            continue
        served = {caller: waiting.pop(caller) for caller, call in list(waiting.items()) if call.layer == layer}
        sizes.append(len(served))
        waits_s += [now_s - call.since_s for call in served.values()]
        policy.served(served, now_s, now_s := now_s + PASS_S)
        coming |= {
            caller: WaitingCall((layer + 1) % LAYERS, pairs, now_s + away_s * (1 + caller / 9)) for caller in served
        }
    return sizes, waits_s, idle_s


@given(st.lists(st.integers(0, LAYERS - 1), min_size=2, max_size=6))
def test_callers_that_saturate_the_experts_meet_and_none_waits_long(layers):
    sizes, waits_s, _ = simulate(layers, away_s=0.002)
    assert set(sizes[-100:]) == {len(layers)}
    assert max(waits_s) <= MAX_HOLD_S + len(layers) * PASS_S


@pytest.mark.parametrize(("away_s", "pairs"), [(0.05, 8), (0.002, 100)], ids=["experts to spare", "large calls"])
def test_nobody_is_held_where_it_gains_nothing(away_s, pairs):
    assert simulate([0, 5, 11, 17], away_s, pairs=pairs)[2] < 2 * PASS_S


def test_a_caller_that_leaves_is_waited_for_once():
    assert simulate([3] * 4, 0.002, leaves_at=100)[2] <= simulate([3] * 4, 0.002)[2] + 3 * PASS_S


class BothPolicies:
    """The policy in Python, which checks that the one in C++ makes each of its decisions too."""

    def __init__(self, layers, large_call_pairs):
        self._python, self._native = MergePolicy(layers, large_call_pairs), native.MergePolicy(layers, large_call_pairs)

    def arrived(self, caller, call):
        self._python.arrived(caller, call)
        self._native.arrived((caller, *call))

    def served(self, calls, *times_s):
        self._python.served(calls, *times_s)
        self._native.served([(caller, *call) for caller, call in calls.items()], *times_s)

    def choose(self, waiting, now_s):
        decision = self._python.choose(waiting, now_s)
        assert self._native.choose([(caller, *call) for caller, call in waiting.items()], now_s) == decision
        return decision


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, LAYERS - 1), min_size=2, max_size=6),
    st.sampled_from([0.0005, 0.002, 0.01, 0.3]),
    st.sampled_from([8, 100]),
    st.integers(0, 200),
)
def test_the_policy_in_native_code_decides_the_same(layers, away_s, pairs, leaves_at):
    assert len(simulate(layers, away_s, 200, pairs, leaves_at, BothPolicies)[0]) == 200


def test_calls_for_one_layer_share_a_pass_and_a_bad_one_fails_alone():
    passes, release = [], threading.Event()

    def run_pass(layer, rows, expert_ids, out):
        passes.append((layer, len(rows)))
        release.wait()
        if (expert_ids > 9).any():
            raise ValueError("not held")
        out[:] = rows * expert_ids

    def call(layer, expert, count):
        out = torch.empty(count, 2)
        merger.compute(layer, torch.ones(count, 2), torch.full((count, 1), expert), out)
        return out.unique().tolist()

    merger = CallMerger(run_pass, MergePolicy(LAYERS, 100))
    with ThreadPoolExecutor(6) as threads:
        first = threads.submit(call, 0, 1, 1)
        wait_for(lambda: passes)
        *good, bad = [threads.submit(call, *arguments) for arguments in [(5, 2, 2), (5, 3, 3), (7, 4, 1), (7, 10, 1)]]
        wait_for(lambda: len(merger._waiting) == 4)
        release.set()
    assert [future.result() for future in (first, *good)] == [[1], [2], [3], [4]]
    assert isinstance(bad.exception(), ValueError)
    assert sorted(passes) == [(0, 1), (5, 5), (7, 1), (7, 1), (7, 2)]
