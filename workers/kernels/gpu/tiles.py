"""The tiles of matrix multiplication and attention. They depend on the model and the GPU, never on the batch.

A tile decides which program computes what, and changes no bit. What does decide the order of a sum is fixed here too,
but depends on the model alone.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from moesaic.protos.errors import ConfigError
from moesaic.workers.kernels.formats import PLAIN, SCALE_BITS, Quantization

SPAN_TOKENS = 512  # attention's softmax is cut at multiples of this position
TILES_VERSION = 1
SIDES, WARPS, STAGES = (16, 32, 64, 128, 256), (2, 4, 8), range(1, 9)  # that a tile can have
_FULL_WIDTH = 8192  # a matrix with this many outputs fills a GPU even with one row
_PART_MULTIPLE = 256
_MOST_PARTS = 8
_BIG_SHARED_BYTES = 200 << 10  # Hopper's and Blackwell's


class Gpu(NamedTuple):
    """What launches must know of a GPU."""

    shared_bytes: int  # the shared memory that it allows one program
    processors: int


class Tile(NamedTuple):
    """The part of a result that one program computes, and how that program is launched."""

    rows: int
    columns: int
    warps: int
    stages: int  # of loads in flight


@dataclass(frozen=True)
class Layout:
    """What a Triton kernel is told of a matrix's `Quantization`, as one constant."""

    bits: int = 0
    group: int = 0
    floats: bool = False
    scales: str = ""
    zeros: bool = False
    rounded: bool = False
    scale_bits: int = 0
    sharing_rows: int = 1
    level_words: int = 0
    scale_words: int = 0
    side_words: int = 0

    @classmethod
    def of(cls, form: Quantization, inputs: int) -> Self:
        if not form.bits:
            return cls()
        kind = form.bits, form.group, form.floats, form.scales, form.zeros, form.rounded
        words = form.level_words(inputs), form.scale_words(inputs), form.side_words(inputs)
        return cls(*kind, SCALE_BITS[form.scales], form.sharing_rows, *words)


class Product(NamedTuple):
    """A shape of matrix multiplication."""

    outputs: int  # of each matrix
    inputs: int
    matrices: int  # heads or experts
    is_grouped: bool  # whether each matrix has rows of its own, as an expert does
    element_bytes: int  # of the rows, so 1 for FP8 rows
    quantization: Quantization = PLAIN
    is_gated: bool = False  # whether it is an expert's first, which ends in the activation function
    stack_outputs: int = 0  # of the whole matrix, if this is one of its `parts`. They decide the order of its sums.

    @property
    def name(self) -> str:
        bits, group, floats, *_ = self.quantization
        weights = f"{'fp' if floats else 'int'}{bits}/{group}" if bits else "plain"
        weights += " rounded" if self.quantization.rounded else ""
        kind = "gated" if self.is_gated else "grouped" if self.is_grouped else "dense"
        return f"{kind} {self.matrices}x{self.outputs}x{self.inputs} {weights} on {8 * self.element_bytes}-bit rows"

    @property
    def is_unpacked(self) -> bool:
        """Whether its weights are unpacked in registers. A tile's columns are then the tensor cores' rows."""
        return bool(self.quantization.bits) and self.element_bytes > 1

    @property
    def depth(self) -> int:
        """How many terms of a sum one step takes."""
        bits, group, *_ = self.quantization
        if self.element_bytes == 4:  # it runs without tensor cores
            return 32
        if bits and not self.quantization.rounded:
            return math.gcd(group if bits == 8 else self.inputs, 128)
        return 64 if self.is_grouped or (self.stack_outputs or self.outputs) >= _FULL_WIDTH else 128

    @property
    def part(self) -> int:
        """After how many terms a sum is cut, so that several programs can share a narrow product with few rows."""
        outputs = self.stack_outputs or self.outputs
        parts = 1 if self.is_grouped or self.matrices > 1 else min(max(_FULL_WIDTH // outputs, 1), _MOST_PARTS)
        return math.ceil(self.inputs / parts / _PART_MULTIPLE) * _PART_MULTIPLE

    def stage_bytes(self, tile: Tile) -> int:
        weight_bits = self.quantization.bits or 8 * self.element_bytes
        return (tile.rows * 8 * self.element_bytes + tile.columns * weight_bits) * self.depth // 8

    def default_tile(self) -> Tile:
        """It is tall enough for prefill. In a decode step its spare rows cost arithmetic, but no memory traffic."""
        if self.element_bytes == 4:
            return Tile(64, 64, warps=8, stages=2)
        if self.is_grouped and self.matrices > 1:  # with three stages of plain weights, two programs fit a processor
            return Tile(64 if self.is_unpacked else 128, 128, warps=8, stages=4 if self.quantization.bits else 3)
        if self.is_unpacked:
            return Tile(32, 64, warps=4, stages=4)
        if self.outputs < 1024:
            return Tile(64, 16 if self.matrices == 1 else 64, warps=4, stages=6)
        return Tile(64, 64, warps=4, stages=5) if self.outputs < _FULL_WIDTH else Tile(128, 128, warps=8, stages=4)


class Attention(NamedTuple):
    """A shape of attention. Its tile's rows are (token, query head) pairs, and its columns are keys."""

    padded_dim: int
    padded_rotary: int  # of latent attention, or 0
    element_bytes: int

    @property
    def name(self) -> str:
        return f"attention {self.padded_dim}+{self.padded_rotary} on {8 * self.element_bytes}-bit rows"

    def default_tile(self, gpu: Gpu) -> Tile:
        """Only its stages may be tuned, since the rest decides the order of a softmax's sums."""
        if not self.padded_rotary:
            keys = min(64, (16 << 10) // (self.padded_dim * self.element_bytes))
            return Tile(16 if self.element_bytes == 4 else 64, keys, 4 if self.padded_dim <= 128 else 8, stages=3)
        if self.element_bytes == 2 and gpu.shared_bytes >= _BIG_SHARED_BYTES:
            return Tile(64, 64, warps=8, stages=3)
        return Tile(16, 64 // self.element_bytes, warps=8, stages=2)


class TileTable:
    """The tiles for one GPU: those that were tuned on it, and calculated ones for all other shapes."""

    def __init__(self, gpu: Gpu, tuned: Mapping[str, Tile] | None = None) -> None:
        self.gpu = gpu
        self.tuned = dict(tuned or {})  # by the name of a shape
        self.used: dict[Product | Attention, Tile] = {}

    @classmethod
    def read(cls, gpu: Gpu, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != TILES_VERSION:
                raise ValueError(f"its version is {stored['version']}, not {TILES_VERSION}")
            tuned = {name: Tile(**tile) for name, tile in stored["tiles"].items()}
            for name, tile in tuned.items():
                if not ({tile.rows, tile.columns} <= set(SIDES) and tile.warps in WARPS and tile.stages in STAGES):
                    raise ValueError(f"'{name}' has the impossible {tile}")
            return cls(gpu, tuned)
        except FileNotFoundError:
            return cls(gpu)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(f"{path} is not a table of tiles ({error!r}): delete it, or tune again") from None

    def write(self, path: Path) -> None:
        tiles = {name: tile._asdict() for name, tile in sorted(self.tuned.items())}
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        unfinished.write_text(json.dumps({"version": TILES_VERSION, "tiles": tiles}, indent=1) + "\n")
        unfinished.replace(path)

    def tile(self, shape: Product | Attention) -> Tile:
        if shape not in self.used:
            self.used[shape] = self._choose(shape)
        return self.used[shape]

    def _choose(self, shape: Product | Attention) -> Tile:
        tuned = self.tuned.get(shape.name)
        if isinstance(shape, Attention):
            tile = shape.default_tile(self.gpu)
            return tile._replace(stages=tuned.stages) if tuned else tile
        tile = tuned or shape.default_tile()
        most_stages = self.gpu.shared_bytes * 7 // 8 // shape.stage_bytes(tile)  # the rest is for scales
        return tile._replace(stages=max(min(tile.stages, most_stages), 1))
