"""What a link's requests and replies consist of, and how large they are. The planner needs no torch to import this."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from moesaic.protos.contracts.settings import ELEMENT_BYTES, MAX_MICRO_BATCHES
from moesaic.workers.kernels.formats import Quantization

ALIGNMENT = 64  # of every field, since a GPU kernel is compiled for its operands' alignment
SCALE_GROUP = 64  # the number of elements in a compact row that have one scale


def aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT


class Field(NamedTuple):
    """One array of a request. It has an entry of `shape` for each row."""

    shape: tuple[int, ...]
    dtype: str

    def size_bytes(self, rows: int) -> int:
        return rows * math.prod(self.shape) * ELEMENT_BYTES[self.dtype]


class BufferSizes(NamedTuple):
    """The sizes of one micro-batch's buffers."""

    max_rows: int
    request_bytes: int  # for each peer
    replies_bytes: int  # for all peers together


@dataclass(frozen=True)
class Payloads:
    """The layout of the requests and replies for one model, in one link format."""

    width: int
    top_k: int
    dtype: str
    format: str
    fp8_rows: Quantization | None = None  # the form in which exact requests carry their rows, if not in `dtype`

    @property
    def row_bytes(self) -> int:
        return self.width * ELEMENT_BYTES[self.dtype]

    @cached_property
    def request_fields(self) -> list[Field]:
        """The first field has the expert ids, with -1 for each expert that another worker serves."""
        expert_ids = Field((self.top_k,), "int32")
        if self.fp8_rows:
            return [expert_ids, Field((self.fp8_rows.row_words(self.width),), "int32")]
        if self.format == "exact":
            return [expert_ids, Field((self.width,), self.dtype)]
        groups = -(-self.width // SCALE_GROUP)
        weights = Field((self.top_k,), "float32")
        return [expert_ids, weights, Field((groups, 1), "float32"), Field((groups, SCALE_GROUP), "int8")]

    def request_bytes(self, rows: int) -> int:
        return sum(aligned(field.size_bytes(rows)) for field in self.request_fields)

    def buffer_sizes(self, max_rows: int) -> list[BufferSizes]:
        """The n-th micro-batch exists only if a step is cut into n or more equal parts, so it gets room for 1/n."""
        counts = [-(-max_rows // parts) for parts in range(1, MAX_MICRO_BATCHES + 1)]
        return [
            BufferSizes(rows, self.request_bytes(rows), aligned(rows * self.top_k * self.row_bytes)) for rows in counts
        ]

    def pool_bytes(self, peers: int, max_rows: int) -> int:
        """The memory of all micro-batches' buffers, for steps of up to `max_rows` rows."""
        return sum(peers * sizes.request_bytes + sizes.replies_bytes for sizes in self.buffer_sizes(max_rows))
