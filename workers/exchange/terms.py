"""What both ends of a link must agree on, and the payload layout that follows from it."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from moesaic.protos.settings import WorkerSettings
from moesaic.protos.version import __version__
from moesaic.workers.exchange.wire import LinkError
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.families import Model


@dataclass(frozen=True)
class LinkTerms:
    fingerprint: str
    dtype: str
    layers: int
    width: int
    top_k: int
    version: str = __version__

    @classmethod
    def of(cls, model: Model, settings: WorkerSettings) -> Self:
        return cls(model.fingerprint, settings.dtype, model.spec.layers, model.spec.width, model.spec.top_k)

    def check(self, offered: dict[str, Any]) -> None:
        for name, own in asdict(self).items():
            if offered.get(name) != own:
                raise LinkError(
                    f"the expert worker's {name} is {own}, but the attention worker's is {offered.get(name)}"
                )

    def new_outputs(self, max_rows: int) -> Tensor:
        """Room for the reply to any call."""
        return allocate((max_rows * self.top_k, self.width), getattr(torch, self.dtype))


class RequestBuffer:
    """Room for any request: [rows, K] int32 expert ids, -1 where another worker serves one, then the rows."""

    def __init__(self, terms: LinkTerms, max_rows: int) -> None:
        self._dtype: torch.dtype = getattr(torch, terms.dtype)
        self._id_bytes = terms.top_k * torch.int32.itemsize
        self._bytes_per_row = self._id_bytes + terms.width * self._dtype.itemsize
        self._memory = allocate((max_rows * self._bytes_per_row,), torch.uint8)
        self._views: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # making a view costs more than a small copy

    def views(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """The whole payload of a request with this many rows, its ids and its rows."""
        if rows not in self._views:
            payload, split = self._memory[: rows * self._bytes_per_row], rows * self._id_bytes
            ids, values = payload[:split].view(torch.int32), payload[split:].view(self._dtype)
            self._views[rows] = payload, ids.view(rows, -1), values.view(rows, -1)
        return self._views[rows]
