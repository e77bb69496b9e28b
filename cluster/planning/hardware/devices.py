"""The hardware that a plan is for."""

from dataclasses import dataclass

from moesaic.cluster.planning.hardware.constants import Constants

MAX_NODES = 1024
FP8_CAPABILITY = (8, 9)  # the first with FP8 tensor cores
HOPPER = (9, 0)


@dataclass(frozen=True)
class Hardware:
    """A number of identical nodes."""

    name: str
    origin: str  # where the figures come from
    nodes: int
    gpus: int  # in each node
    gpu_capability: tuple[int, int] | None  # None if the GPU is not a listed one
    host_memory_bytes: int
    disk_bytes: int
    card_bytes_per_s: float  # the most of a node's network that one GPU can use
    constants: Constants  # all rates, fixed costs and the price
    numa_nodes: int = 1  # in each node

    @property
    def price(self) -> float:
        """Dollars per node and hour."""
        return self.constants["price"]
