"""Operations that only some families need. Each group of them has a package of its own beside this file.

A package's `reference` module has a subclass of `Extension` in plain torch, which defines the operations. Its `cpu` and
`gpu` modules each have a class named `Operations`, which inherits from that one. It replaces every method
that its kernel set could not record, or whose bits would depend on the batch.
"""

import importlib
from typing import Any, TypeVar


class Extension:
    """Further operations of a kernel set. They keep all the rules of `interface`."""

    def __init__(self, kernels: Any) -> None:
        self._kernels = kernels


SomeExtension = TypeVar("SomeExtension", bound=Extension)


def load_extension(definition: type[SomeExtension], module: str, kernels: object) -> SomeExtension:
    """The class that replaces `definition` in that module of its package."""
    package = definition.__module__.rpartition(".")[0]
    operations: SomeExtension = importlib.import_module(f"{package}.{module}").Operations(kernels)
    return operations
