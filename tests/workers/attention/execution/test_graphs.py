"""Decode through graphs gives the bits of decode without. With no GPU, the capture is simulated."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from bench.harness.bare_workers import new_job
from bench.harness.device import ON_GPU, device_kernels
from moesaic.workers.attention.execution.cuda_graphs import CudaCapture, DecodeGraphs
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import write_granite
from tests.support.runners import assemble, scored_tokens


class SimulatedCapture(TorchDispatchMode):
    """Like a CUDA graph, a replay repeats torch's and the kernels' operations on the very same tensors, with the same
    scalars, and runs none of the Python around them. It is also the kernel set, so that it sees those calls.
    """

    def __init__(self, kernels):
        super().__init__()
        self._kernels, self._calls = kernels, None

    def begin(self):
        self._calls = []
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)
        calls, self._calls = self._calls, None

        def replay():
            for function, arguments, options, results in calls:
                for old, new in zip(tree_leaves(results), tree_leaves(function(*arguments, **options)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        return self._record(function, arguments, options or {})

    def __getattr__(self, name):
        value = getattr(self._kernels, name)
        return (lambda *arguments: self._record(value, arguments, {})) if callable(value) else value

    def _record(self, function, arguments, options):
        with _disable_current_modes():
            results = function(*arguments, **options)
        if self._calls is not None:
            self._calls.append((function, arguments, options, results))
        return results


class AsIfRemote:
    is_local = False

    def __init__(self, experts):
        self._experts, self.waits, self.rows = experts, experts.waits, set()

    def dispatch(self, layer, rows, expert_ids, weights):
        self.rows.add(len(rows))
        return self._experts.dispatch(layer, rows, expert_ids, weights)


@pytest.mark.parametrize(
    ("colocated", "shared", "parts"),
    [(True, 0, 1), (False, 0, 1), (False, 24, 2)],
    ids=["whole step", "stretches", "micro-batches and a shared expert"],
)
def test_graphs_change_no_bit_as_the_batch_shrinks(tmp_path, colocated, shared, parts):
    model = open_model(write_granite(tmp_path, shared_intermediate_size=shared))
    rng, kernels = random.Random(0), device_kernels(torch.bfloat16)
    jobs = [
        new_job(rng.choices(range(271), k=rng.choice([1, 15, 40, 510])), max_tokens=3 + 2 * i, logprobs=2)
        for i in range(7)
    ]
    simulated = SimulatedCapture(kernels)
    replayed, remotes = [], []

    class CountedGraphs(DecodeGraphs):
        def __init__(self, decoder, cache, experts):
            remotes.append(AsIfRemote(experts))
            super().__init__(
                decoder, cache, experts if colocated else remotes[-1], 6, CudaCapture() if ON_GPU else simulated
            )
            remotes[-1].rows.clear()

        def forward(self, batch):
            replayed.append(batch.sequences)
            return super().forward(batch)

    def graphs(*arguments):
        return [CountedGraphs(*arguments) for _ in range(parts)]

    with_graphs = scored_tokens(assemble(model, kernels if ON_GPU else simulated, graphs, micro_batches=parts), jobs)
    assert with_graphs == scored_tokens(assemble(model, kernels), jobs)
    assert set(replayed) >= {1, 2, 3}
    assert set().union(*(remote.rows for remote in remotes)) == (
        set() if colocated else set(replayed)
    )  # no padding crosses a link
