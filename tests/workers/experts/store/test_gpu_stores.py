"""What keeps a GPU's calls from waiting while its experts change, with host memory standing in for the GPU's."""

import contextlib
import threading

import pytest
import torch

from moesaic.workers.experts.store import loader, resident
from moesaic.workers.experts.store.interface import open_store
from moesaic.workers.experts.store.resizable import ResizableStore
from moesaic.workers.experts.store.tier import Budget
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.model import open_model


@pytest.fixture
def kernels():
    return load_kernels("auto", torch.float32, 1)


def test_a_change_of_experts_copies_on_a_side_stream_between_two_waits(tiny, kernels, monkeypatch):
    store = open_store(open_model(tiny), kernels, [(0, 0)])
    events, per_thread = [], threading.local()

    class Stream:
        def __init__(self, device=None):
            self.follow_compute, self.finish = lambda: events.append("follow"), lambda: events.append("finish")

        @contextlib.contextmanager
        def current(self):
            per_thread.stream = "side"
            yield
            del per_thread.stream

    def noting(name):
        return lambda *arguments: events.append(f"{name} on {getattr(per_thread, 'stream', 'compute')}")

    store._stream = Stream()
    monkeypatch.setattr(loader, "SideStream", Stream)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "copy_", noting("copy"))
    monkeypatch.setattr(loader, "read_expert", lambda *arguments: [])
    monkeypatch.setattr(type(kernels), "pack_expert", noting("upload"))
    assert isinstance(store, resident.ResidentExperts)
    store.hold([(0, 0), (0, 1)])
    assert events == ["follow", "copy on side", "finish", "follow", "upload on side", "finish"]


@pytest.mark.parametrize(("device", "runs_gates"), [(torch.device("cuda"), True), (CPU, False)], ids=str)
def test_a_gpu_compiles_the_prefetchers_gates_before_any_call(tiny, kernels, monkeypatch, device, runs_gates):
    model, calls, gate = open_model(tiny), [], type(kernels).gate
    monkeypatch.setattr(type(kernels), "gate", lambda *arguments: calls.append(1) or gate(*arguments))
    ResizableStore(model, kernels, [(0, 0)], [Budget("first", device, 1 << 30)]).store.close()
    assert len(calls) == (model.spec.moe_layer_count - 1 if runs_gates else 0)
