"""The weight of an RMS norm."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from moesaic.workers.models.checkpoint.index import Extent

if TYPE_CHECKING:
    from torch import Tensor

    from moesaic.workers.models.layers.loader import Loader


class Norm(NamedTuple):
    """Where a norm's weight lies. The weight is `(stored + offset) * factor`."""

    stored: Extent
    offset: float = 0.0
    factor: float = 1.0

    def load(self, loader: Loader) -> Tensor:
        weight = loader.vector(self.stored)
        return (weight + self.offset if self.offset else weight) * self.factor
