"""Ids come from the network. Bad ones fail their own call, also on kernels that cannot refuse them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.harness.bare_workers import worker_settings
from bench.harness.device import DEVICE
from moesaic.workers.experts import worker as worker_module
from moesaic.workers.experts.call_merger import CallMerger
from moesaic.workers.experts.merge_policy import MergePolicy
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.model import open_model
from tests.support.clusters import wait_for
from tests.support.triton import triton_kernels

GOOD = [[0, 1, 2]], 3
BAD = {
    "one id too many": [([[0, 1, 2]], 2)],
    "one id too few": [([[0, 1, -1]], 3)],
    "two errors that cancel": [([[0, 1, 2]], 2), ([[0, 1, -1]], 3)],
    "one expert three times": [([[0, 0, 0]], 3)],
    "no such expert": [([[0, 1, 2**31 - 1]], 3), ([[0, 1, -2]], 3)],
}


@pytest.fixture(scope="module", params=["triton", "cpu"])
def worker(request, tiny):
    kernels = triton_kernels(torch.float32) if request.param == "triton" else load_kernels("auto", torch.float32, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker_module, "open_model_and_kernels", lambda settings: (open_model(tiny), kernels))
        worker = worker_module.ExpertWorker(worker_settings(tiny, "cpu"), [(1, expert) for expert in range(3)])
    yield worker, DEVICE if request.param == "triton" else "cpu"
    worker.close()


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_call_fails_and_changes_no_row_of_one_that_it_is_merged_with(worker, fault):
    (worker, device), release = worker, threading.Event()
    rows = torch.linspace(-1, 1, 72, device=device)[None]

    def call(ids, pairs, layer=1):
        out = torch.zeros(pairs, 72, device=device)
        merger.compute(layer, rows, torch.tensor(ids, dtype=torch.int32, device=device), out)
        return out

    merger = CallMerger(
        lambda layer, *rest: worker._run_pass(layer, *rest) if layer else release.wait(), MergePolicy(3, 99)
    )
    expected = call(*GOOD)
    with ThreadPoolExecutor(4) as threads:
        threads.submit(call, *GOOD, layer=0)
        wait_for(lambda: merger._busy)
        futures = []
        for arguments in [BAD[fault][0], GOOD, *BAD[fault][1:]]:
            futures.append(threads.submit(call, *arguments))
            wait_for(lambda: len(merger._waiting) == len(futures))
        release.set()
    assert torch.equal(futures.pop(1).result(), expected)
    assert all(isinstance(future.exception(), ValueError) for future in futures)
