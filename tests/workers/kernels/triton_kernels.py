"""The names of all the kernel set's Triton kernels."""

from moesaic.workers.kernels.gpu import attention, products, rowwise, spans

MODULES = attention, products, rowwise, spans
KERNELS = [
    name
    for module in MODULES
    for name, value in vars(module).items()
    if hasattr(value, "run") and value.fn.__module__ == module.__name__ and not name.startswith("_")
]
