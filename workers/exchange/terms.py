"""What each end brings to a link, what both must agree on, and the payload layout that follows from it."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from moesaic.protos.settings import WorkerSettings
from moesaic.protos.version import __version__
from moesaic.workers.exchange.wire import LinkError
from moesaic.workers.kernels.memory import CPU, allocate
from moesaic.workers.models.families import Model

_ROW_ALIGNMENT = 64  # a GPU kernel is compiled for its operands' alignment


@dataclass(frozen=True)
class LinkTerms:
    fingerprint: str
    dtype: str
    layers: int
    width: int
    top_k: int
    version: str = __version__

    def check(self, offered: dict[str, Any]) -> None:
        for name, own in asdict(self).items():
            if offered.get(name) != own:
                raise LinkError(
                    f"the expert worker's {name} is {own}, but the attention worker's is {offered.get(name)}"
                )


@dataclass(frozen=True)
class LinkEnd:
    terms: LinkTerms
    transports: tuple[str, ...]  # best first
    timeout_s: float
    device: torch.device = CPU

    @classmethod
    def of(cls, model: Model, settings: WorkerSettings, device: torch.device) -> Self:
        terms = LinkTerms(model.fingerprint, settings.dtype, model.spec.layers, model.spec.width, model.spec.top_k)
        usable = ("nccl", "gloo") if device.type == "cuda" else ("gloo",)
        transports = tuple(name for name in usable if settings.link in ("auto", name))
        return cls(terms, transports, settings.peer_timeout_s, device)

    @property
    def staged(self) -> bool:
        """Whether payloads lie where only NCCL can read them."""
        return self.device != CPU

    def new_outputs(self, max_rows: int) -> Tensor:
        """Room for the reply to any call."""
        terms = self.terms
        return allocate((max_rows * terms.top_k, terms.width), getattr(torch, terms.dtype), self.device)


class RequestBuffer:
    """Room for any request: [rows, K] int32 expert ids, -1 where another worker serves one, then the rows."""

    def __init__(self, end: LinkEnd, max_rows: int) -> None:
        self._terms = end.terms
        self._dtype: torch.dtype = getattr(torch, end.terms.dtype)
        self._memory = allocate((self._layout(max_rows)[-1],), torch.uint8, end.device)
        self._views: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # making a view costs more than a small copy

    def views(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """The whole payload of a request with this many rows, its ids and its rows."""
        if rows not in self._views:
            ids_end, rows_start, size = self._layout(rows)
            with torch.inference_mode(False):  # or they could not be written to outside that mode
                payload = self._memory[:size]
                ids, values = payload[:ids_end].view(torch.int32), payload[rows_start:].view(self._dtype)
                self._views[rows] = payload, ids.view(rows, -1), values.view(rows, -1)
        return self._views[rows]

    def _layout(self, rows: int) -> tuple[int, int, int]:
        ids_end = rows * self._terms.top_k * torch.int32.itemsize
        rows_start = ids_end + -ids_end % _ROW_ALIGNMENT
        return ids_end, rows_start, rows_start + rows * self._terms.width * self._dtype.itemsize
