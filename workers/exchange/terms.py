"""What each end brings to a link, and what both must agree on."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import torch

from moesaic.protos.contracts.settings import WorkerSettings
from moesaic.protos.version import __version__
from moesaic.workers.exchange.transports.wire import LinkError
from moesaic.workers.kernels.memory import CPU
from moesaic.workers.models.model import Model


@dataclass(frozen=True)
class LinkTerms:
    fingerprint: str
    dtype: str
    layers: int
    width: int
    top_k: int
    format: str = "exact"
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
    host: str = ""  # a caller prefers copies on its own
    turn: int = 0  # and takes turns with other callers over a hot expert's

    @classmethod
    def of(cls, model: Model, settings: WorkerSettings, device: torch.device) -> Self:
        spec = model.spec
        terms = LinkTerms(
            model.fingerprint, settings.dtype, spec.moe_layer_count, spec.width, spec.top_k, settings.link_format
        )
        usable = ("nccl", "gloo") if device.type == "cuda" else ("shm", "gloo")
        transports = tuple(name for name in usable if settings.link in ("auto", name))
        return cls(terms, transports, settings.peer_timeout_s, device, settings.host, settings.number)

    @property
    def handshake_s(self) -> float:
        """No step waits for a handshake, and the peer may be busy loading."""
        return max(self.timeout_s, 10)

    @property
    def staged(self) -> bool:
        """Whether payloads lie where only NCCL can read them."""
        return self.device != CPU
