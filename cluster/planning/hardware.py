"""What the planner knows of some machines that are all alike."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """A GPU, or all of a machine's cores. Rates are those that the kernels reach, not the peaks."""

    memory_bytes: int
    bytes_per_s: float
    flops_per_s: float
    attention_flops_per_s: float
    layer_s: float  # the fixed cost of a layer's calls
    message_s: float  # of one call on a link and its reply, without their payloads
    report_s: float = 0.0  # that a step's tokens take from its cores, on their way through the router

    def product_s(self, read_bytes: float, flops: float) -> float:
        """Reading and arithmetic overlap, but not wholly where they take about as long."""
        return math.hypot(read_bytes / self.bytes_per_s, flops / self.flops_per_s)


@dataclass(frozen=True)
class Hardware:
    name: str
    origin: str  # of the figures
    host: Device
    gpu: Device | None = None
    nodes: int = 1
    gpus: int = 0  # in each node
    price: float = 0.0  # dollars for a node and hour
    process_bytes: int = 300 << 20  # of a worker without tensors
    disk_bytes: int = 2 << 40
    disk_bytes_per_s: float = 3e9  # for a node
    upload_bytes_per_s: float = 25e9  # from host memory to each GPU
    gpu_link_bytes_per_s: float = 25e9  # one way, between GPUs of one node
    network_bytes_per_s: float = 3e9  # one way, for a node

    def device(self, kind: str) -> Device:
        return self.gpu if kind == "cuda" and self.gpu else self.host
