"""Dense layers that stream between graphs, with Triton's kernels: on the GPU if there is one, or interpreted."""

import contextlib

import pytest
import torch

from bench.harness.bare_workers import attention_settings, sole_holder, worker_settings
from bench.harness.device import DEVICE, ON_GPU
from moesaic.workers.attention.worker import AttentionWorker
from moesaic.workers.device import open_model_and_kernels
from tests.support.checkpoints import write_granite
from tests.support.streaming import dense_budget
from tests.workers.exchange.ipc.interpreted import use_triton
from tests.workers.streams import answers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache_home")]


def test_layers_from_host_memory_and_from_disk_change_no_bit(tmp_path, monkeypatch):
    use_triton(monkeypatch.setattr)
    folder = write_granite(tmp_path / "model", torch.bfloat16, num_hidden_layers=12 if ON_GPU else 5)
    prompts = [list(range(length)) for length in ((3, 300) if ON_GPU else (1,))]

    def run(**changes):
        limits = {"max_batch_tokens": 128 if ON_GPU else 1, "max_running": len(prompts), "max_model_len": 512}
        settings = worker_settings(folder, DEVICE.type, peer_timeout_s=200), attention_settings(**limits | changes)
        with contextlib.closing(AttentionWorker(*settings, {}, sole_holder(folder))) as worker:
            return answers(worker.info.address, prompts, 40 if ON_GPU else 2), worker.measure().dense

    expected, _ = run(cuda_graphs=False)
    budget_bytes = dense_budget(folder, kernels=open_model_and_kernels(worker_settings(folder, DEVICE.type))[1])
    streamed, status = run(weights_bytes=budget_bytes, spare_dram_bytes=budget_bytes)
    assert streamed == expected
    assert (status.read_bytes > status.streamed_bytes, status.repacked_layers) == (True, 0)
    assert not ON_GPU or 0 < status.dram_bytes < status.streamed_bytes
