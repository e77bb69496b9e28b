"""What images change in a forward pass. They touch only their own tokens, so all others keep their bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.workers.models.layers.model_spec import ModelSpec
from moesaic.workers.models.layers.residuals.pre_norm import ResidualStream


class ImageRows(NamedTuple):
    """A batch's tokens that belong to images."""

    places: Tensor  # [N], in the batch, rising
    rows: Tensor  # [N, bytes], as the encoder worker sent them
    cells: Tensor  # [N, 2], each one's row and column in its image's grid

    def replace_embeddings(self, embedded: Tensor, dtype: torch.dtype) -> None:
        embedded[self.places] = self._layer(0, embedded.shape[1], dtype)

    def add_after(self, layer: int, stream: object, spec: ModelSpec, dtype: torch.dtype) -> None:
        """Add the rows that belong after this layer, if it is one of the first few."""
        if spec.vision and layer < spec.vision.deep_layers:
            assert isinstance(stream, ResidualStream)
            stream.add_to(self.places, self._layer(layer + 1, spec.width, dtype))

    def positions_by_column(self, positions: Tensor, axes: tuple[int, ...]) -> Tensor:
        """As `RotaryPositions.by_column`. RoPE's table has a column for each pair's cosine, and then for each sine."""
        by_axis = positions.long()[:, None].repeat(1, 3)
        by_axis[self.places, 1:] += self.cells
        return by_axis[:, list(axes * 2)]

    def _layer(self, index: int, width: int, dtype: torch.dtype) -> Tensor:
        return self.rows.view(dtype)[:, index * width : (index + 1) * width].float()
