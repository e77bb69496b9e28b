"""The rows and the positions of a step's image tokens, as arrays."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from moesaic.workers.attention.scheduling.prompt_images import ChunkImages
from moesaic.workers.attention.scheduling.step import Chunk, StepPlan
from moesaic.workers.kernels.memory import upload
from moesaic.workers.models.image_rows import ImageRows


class HostImageRows(NamedTuple):
    """`ImageRows` before they go to the device. That class documents the fields."""

    places: NDArray[np.int64]
    rows: NDArray[np.uint8]
    cells: NDArray[np.int64]

    @classmethod
    def of(cls, plan: StepPlan) -> Self | None:
        """The image rows of a step, or None if it has no token of an image."""
        pieces = [piece for chunk, own, first in _chunks(plan) for piece in _pieces(chunk, own, first)]
        return cls(*map(np.concatenate, zip(*pieces, strict=True))) if pieces else None

    def part(self, begin: int, end: int) -> "HostImageRows | None":
        """The rows that belong to the micro-batch from the step's token `begin` to `end`."""
        own = slice(*self.places.searchsorted([begin, end]))
        if own.start >= own.stop:
            return None
        return HostImageRows(self.places[own] - begin, self.rows[own], self.cells[own])

    def to_device(self, device: torch.device) -> ImageRows:
        return ImageRows(*(upload(array, device) for array in self))


def lagging_positions(plan: StepPlan, positions: NDArray[np.int32]) -> NDArray[np.int32]:
    """The position that RoPE goes by, for each of the step's tokens. All tokens of a grid have that of its first."""
    lagging = positions.copy()
    for chunk, own, first in _chunks(plan):
        view = lagging[first : first + chunk.end - chunk.start]
        if chunk.start >= own.images[-1].end:
            view -= own.images[-1].lag_after
            continue
        for image in own.images:
            start, end = (max(bound - chunk.start, 0) for bound in (image.start, image.end))
            view[start:end] = image.start - image.lag_before
            view[end:] -= image.lag_after - image.lag_before
    return lagging


def _chunks(plan: StepPlan) -> Iterator[tuple[Chunk, ChunkImages, int]]:
    """The chunks of sequences with images, each with the place of its first token in the step."""
    first = 0
    for chunk in plan.chunks if plan.images else ():
        if own := plan.images.get(chunk.sequence_id):
            yield chunk, own, first
        first += chunk.end - chunk.start


def _pieces(chunk: Chunk, own: ChunkImages, first: int) -> Iterator[HostImageRows]:
    """The rows of each image that has tokens in the chunk."""
    for image in own.images if chunk.start < own.images[-1].end else ():
        if image.start < chunk.end and chunk.start < image.end:
            message = image.message
            positions = np.add.outer(list(message.run_starts), np.arange(message.run_tokens)).ravel()
            begin, end = positions.searchsorted([chunk.start, chunk.end])
            rows = np.frombuffer(own.rows[image.digest], np.uint8).reshape(image.tokens, -1)
            cells = np.stack(np.divmod(np.arange(begin, end), message.columns or 1), axis=1)
            if begin < end:  # or else the chunk lies between two tiles
                yield HostImageRows(positions[begin:end] - chunk.start + first, rows[begin:end], cells)
