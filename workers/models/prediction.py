"""The forward pass of a prediction layer."""

import torch
from torch import Tensor

from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.drafting import PredictionInputs
from moesaic.workers.models.layers.loader import Loader
from moesaic.workers.models.model import Model


class PredictionDecoder(Decoder):
    """A decoder of one layer. A position's input is a final row of the main model, and the token after that row's."""

    def __init__(
        self, model: Model, inputs: PredictionInputs, main: Decoder, max_positions: int, max_rows: int
    ) -> None:
        super().__init__(model, main.kernels, max_positions, tables_of=main)
        loader = Loader(main.kernels)
        self._norms = inputs.embedding_norm.load(loader), inputs.row_norm.load(loader)
        self._joining = loader.matrix(inputs.joining)
        self._eps = inputs.eps
        self._rows = allocate((max_rows, model.spec.width), torch.float32, main.kernels.device)

    def take_rows(self, rows: Tensor) -> None:
        """For the next pass. A graph pads a pass with copies of its last token, to at most twice its size."""
        self._rows[: len(rows)] = rows
        self._rows[len(rows) : 2 * len(rows)] = rows[-1]

    def embed(self, token_ids: Tensor) -> Tensor:
        parts = super().embed(token_ids), self._rows[: len(token_ids)]
        normed = [
            self.kernels.add_norm(own, own, 0.0, norm, self._eps) for own, norm in zip(parts, self._norms, strict=True)
        ]
        return self.kernels.linear(torch.cat(normed, dim=1), self._joining)
