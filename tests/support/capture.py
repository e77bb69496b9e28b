"""CUDA graphs without a GPU."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_active = threading.local()
_READS_VALUES = torch.ops.aten._local_scalar_dense.default


class SimulatedCapture(TorchDispatchMode):
    """Like a CUDA graph, a replay repeats torch's operations and the kernels on the very same tensors, with the same
    scalars, and runs none of the Python around them.
    """

    captures = replays = 0

    def begin(self):
        _active.calls = []
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)
        calls, _active.calls = _active.calls, None
        SimulatedCapture.captures += 1

        def replay():
            SimulatedCapture.replays += 1
            for function, arguments, options, results in calls:
                for old, new in zip(tree_leaves(results), tree_leaves(function(*arguments, **options)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not _READS_VALUES, "a graph cannot wait for the GPU"
        return _record(function, arguments, options or {})


def _record(function, arguments, options):
    with _disable_current_modes():
        results = function(*arguments, **options)
    if getattr(_active, "calls", None) is not None:
        _active.calls.append((function, arguments, options, results))
    return results


class CapturedKernels:
    """A CPU's kernel set, whose calls a `SimulatedCapture` sees."""

    def __init__(self, kernels):
        self._kernels = kernels

    def extension(self, definition):
        return CapturedKernels(self._kernels.extension(definition))

    def __getattr__(self, name):
        value = getattr(self._kernels, name)
        return (lambda *arguments: _record(value, arguments, {})) if callable(value) else value


def simulate_graphs(set_attribute):
    """Runners with Triton's kernels then use graphs under the interpreter. As on a GPU, capturing runs no kernel."""
    from triton.runtime.interpreter import InterpretedFunction

    from moesaic.workers.attention.execution import build_runner

    run = InterpretedFunction.run

    def launch(*arguments, **options):
        run(*arguments, **options)

    def run_or_record(*arguments, **options):
        if getattr(_active, "calls", None) is None:
            return launch(*arguments, **options)
        return _active.calls.append((launch, arguments, options, None))

    set_attribute(InterpretedFunction, "run", run_or_record)
    set_attribute(build_runner, "CudaCapture", SimulatedCapture)
