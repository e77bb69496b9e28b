"""The native module, which is missing where Moesaic was installed without a compiler."""

import importlib.util
from typing import TYPE_CHECKING

IS_BUILT = importlib.util.find_spec("moesaic.workers.kernels._native") is not None

if TYPE_CHECKING or IS_BUILT:
    from moesaic.workers.kernels import _native as native
else:
    native = None

__all__ = ["IS_BUILT", "native"]
