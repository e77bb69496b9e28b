"""A prefill worker's calls are cut into pieces, between which other calls run."""

import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moesaic.workers.exchange.protocol.received import ExpertRows
from moesaic.workers.experts import background
from moesaic.workers.experts.background import BackgroundCalls
from moesaic.workers.experts.call_merger import CallMerger
from moesaic.workers.kernels.memory import CPU


def scale_by_expert(layer, rows, ids, out):
    tokens, ranks = torch.nonzero(ids >= 0, as_tuple=True)
    out.copy_(rows[tokens] * (ids[tokens, ranks, None] + 1))


def call_of(tokens, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.rand(tokens, 9, generator=generator).argsort(1)[:, :3].int() - 1
    return ExpertRows(torch.randn(tokens, 4, generator=generator), ids, torch.empty(int((ids >= 0).sum()), 4))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 400), st.integers(0, 99))
def test_pieces_give_each_pair_its_own_output(tokens, seed):
    merger, call = CallMerger(scale_by_expert, None), call_of(tokens, seed)
    calls = BackgroundCalls(merger.compute_at_once, time.monotonic_ns, CPU)
    calls.compute(0, call.rows, call.expert_ids, call.out)
    scale_by_expert(0, call.rows, call.expert_ids, whole := torch.empty_like(call.out))
    assert call.out.equal(whole)


def test_a_call_that_comes_during_a_piece_runs_before_the_next(monkeypatch):
    monkeypatch.setattr(background, "_LONE_PIECE_S", 0)
    passes, small, large = [], call_of(1), call_of(200)

    def run_pass(layer, *rest):
        passes.append(layer)
        if len(passes) == 2:
            decoding.start()
            while not merger._next.locked():
                time.sleep(0.001)
        scale_by_expert(layer, *rest)

    merger = CallMerger(run_pass, None)
    decoding = threading.Thread(target=merger.compute, args=(1, small.rows, small.expert_ids, small.out))
    BackgroundCalls(merger.compute_at_once, merger.count_passes, CPU).compute(
        0, large.rows, large.expert_ids, large.out
    )
    decoding.join()
    assert passes[:4] == [0, 0, 1, 0]


def test_a_call_with_the_wrong_number_of_outputs_fails_alone():
    merger, good, bad = CallMerger(scale_by_expert, None), call_of(5), call_of(5)
    bad.out = bad.out[1:]
    BackgroundCalls(merger.compute_at_once, merger.count_passes, CPU).compute_each(0, [bad, good])
    assert isinstance(good.result, tuple)
    with pytest.raises(ValueError, match="disagree"):
        raise bad.result
