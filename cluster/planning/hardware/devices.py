"""The hardware that a plan is for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

MAX_NODES = 1024


@dataclass(frozen=True)
class Device:
    """A GPU, or all of a machine's cores. Rates are those that the kernels reach, not the peaks."""

    memory_bytes: int
    bytes_per_s: float
    flops_per_s: float
    attention_flops_per_s: float
    layer_s: float  # the fixed cost of a layer's calls
    report_s: float = 0.0  # the time that its cores spend on passing a step's tokens through the router

    def matmul_s(self, read_bytes: float, flops: float) -> float:
        """The time of a matrix multiplication. Reading the weights and computing overlap only partly."""
        return math.hypot(read_bytes / self.bytes_per_s, flops / self.flops_per_s)


@dataclass(frozen=True)
class Hardware:
    """A number of identical nodes."""

    name: str
    origin: str  # where the figures come from
    host: Device
    gpu: Device | None
    nodes: int
    gpus: int  # in each node
    price: float  # dollars per node and hour
    disk_bytes: int
    disk_bytes_per_s: float  # for a node
    gpu_link_bytes_per_s: float  # one way, between GPUs of one node
    network_bytes_per_s: float  # one way, for a node
    card_bytes_per_s: float  # the most of that which one GPU can use
    message_s: Mapping[str, float]  # by the kind of link, the time of one call and its reply without their payloads
    upload_bytes_per_s: float = 25e9  # from host memory to each GPU
    process_bytes: int | None = None  # the memory of a CPU worker without tensors, if it was measured

    def device(self, kind: str) -> Device:
        return self.gpu if kind == "cuda" and self.gpu else self.host
