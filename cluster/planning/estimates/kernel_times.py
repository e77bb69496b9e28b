"""The time that a model's kernels take on a GPU, or on all of a node's cores."""

import math
from typing import NamedTuple

from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.cluster.planning.hardware.devices import HOPPER, Hardware
from moesaic.protos.contracts.settings import ELEMENT_BYTES
from moesaic.workers.kernels.formats import NVFP4, PLAIN, Quantization
from moesaic.workers.kernels.gpu import tiles

_HOPPER_SHARED_BYTES = 227 << 10


class Kernel(NamedTuple):
    """The speeds that a kernel reaches. It computes whole tiles, so a tile's spare rows cost arithmetic."""

    bytes_per_s: float
    flops_per_s: float
    tile_rows: int = 0  # 0 on a CPU, which computes no spare rows

    def time_s(self, read_bytes: float, flops: float) -> float:
        """Reading and computing overlap only partly."""
        return math.hypot(read_bytes / self.bytes_per_s, flops / self.flops_per_s)

    def computed_rows(self, rows: float) -> float:
        return math.ceil(rows / self.tile_rows) * self.tile_rows if self.tile_rows else rows

    def computed_pairs(self, pairs: float, experts: float) -> float:
        """Each expert has at least one tile. If it has many, its last is half empty on average."""
        return max(experts * self.tile_rows, pairs + experts * self.tile_rows / 2)


class NumaUse(NamedTuple):
    """How a pool's workers on one node lie on its NUMA nodes."""

    width: int  # the NUMA nodes that each has
    parts: int  # of the node, which work separately
    evenness: float  # the mean number of workers on a part, over the most


class DeviceKernels:
    """The kernels that one kind of device runs for a model."""

    def __init__(self, hardware: Hardware, device: str, sizes: ModelSizes, rounds_to_fp8: bool, numa: NumaUse) -> None:
        self._constants = hardware.constants
        self._is_gpu = device == "cuda"
        self._is_hopper = hardware.gpu_capability == HOPPER
        self._sizes = sizes
        self._numa = numa
        self._rounds_to_fp8 = rounds_to_fp8
        self._element_bytes = ELEMENT_BYTES[sizes.weights.dtype]

    def attention(self) -> Kernel:
        if not self._is_gpu:
            return self._on_cpu("cpu_attention_rate")
        is_latent = self._sizes.has_latent_attention
        # A tile's rows depend on neither the exact widths nor the number of processors.
        shape = tiles.Attention(128, 64 if is_latent else 0, self._element_bytes)
        tile = shape.default_tile(tiles.Gpu(_HOPPER_SHARED_BYTES if self._is_hopper else 0, 1))
        latent = "latent_attention" if self._is_hopper else "small_latent_attention"
        return self._on_gpu(latent if is_latent else "grouped_query_attention", tile.rows)

    def recurrence(self) -> Kernel:
        """States are float32 in any model."""
        return self._on_gpu("float32", 0) if self._is_gpu else self._on_cpu("cpu_recurrence_rate")

    def experts(self) -> Kernel:
        return self._product(self._sizes.spec.expert_width, self._sizes.quantization or PLAIN, is_grouped=True)

    def dense(self) -> Kernel:
        kernel = self._product(self._sizes.spec.width, self._sizes.foretold.dense_quantization or PLAIN)
        share = self._constants["dense_tiles"] if self._is_gpu else 1
        return kernel._replace(flops_per_s=share * kernel.flops_per_s)

    def head(self) -> Kernel:
        return self._product(self._sizes.spec.vocab_size, PLAIN)

    def _product(self, outputs: int, quantization: Quantization, is_grouped: bool = False) -> Kernel:
        if not self._is_gpu:
            return self._on_cpu("cpu_rate")
        spec = self._sizes.spec
        has_fp8_rows = quantization.is_fp8 and self._rounds_to_fp8
        row_element_bytes = 1 if has_fp8_rows else self._element_bytes
        matrices = spec.experts if is_grouped else 1
        tile = tiles.Product(outputs, spec.width, matrices, is_grouped, row_element_bytes, quantization).default_tile()
        return self._on_gpu("fp8_weights" if has_fp8_rows else _unpacking_share(quantization), tile.rows)

    def _on_gpu(self, share: str, tile_rows: int) -> Kernel:
        constants = self._constants
        if self._element_bytes == 4 and share != "fp8_weights":
            share = "float32"
        bytes_per_s = constants["gpu_bandwidth"] * constants["gpu_memory_rate"]
        return Kernel(bytes_per_s, constants[share] * constants["gpu_rate"], tile_rows)

    def _on_cpu(self, rate: str) -> Kernel:
        constants = self._constants
        bytes_per_s = constants["memory_rate"] * (constants["numa_span"] if self._numa.width > 1 else 1)
        return Kernel(bytes_per_s * self._numa.evenness, constants[rate] * self._numa.evenness)


def _unpacking_share(quantization: Quantization) -> str:
    """The name of the constant for multiplying 16-bit rows by weights of this form."""
    if quantization.is_fp8:
        return "unpacked_fp8_weights"
    if quantization.floats:
        return "nvfp4_weights" if quantization.group == NVFP4.group else "mxfp4_weights"
    return f"int{quantization.bits}_weights" if quantization.bits else "16_bit_weights"
