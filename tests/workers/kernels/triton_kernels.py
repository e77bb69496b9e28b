"""The names of all Triton kernels."""

from moesaic.workers.kernels.gpu import attention, products, rowwise

KERNELS = [
    name
    for module in (attention, products, rowwise)
    for name, value in vars(module).items()
    if hasattr(value, "run") and not name.startswith("_")
]
