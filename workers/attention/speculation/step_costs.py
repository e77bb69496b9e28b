"""How the time of a step grows with its tokens, on this worker and just now."""

import math

import numpy as np
from numpy.typing import NDArray

from moesaic.workers.models.layers.model_spec import ModelSpec

_TOKENS_PER_READ = {"cpu": 30, "cuda": 200}  # that take as long to multiply by a weight as reading it does
_SIZES_PER_OCTAVE = 2
_SCALE_SMOOTHING = 0.3
_SHAPE_SMOOTHING = 0.15
_MOST_SURPRISE = 1.5  # as a factor. The first step of a size also records it, and any step may be interrupted.
_LEAST_GROWTH = 0.25  # of the estimate's, so that no noise makes a token look free


class StepCosts:
    """An estimate from the model's shape, which measurements correct.

    More tokens wake more experts, so the first few further tokens cost the most. Round trips and disks change that
    shape, and are learned for each size of step. The contexts' lengths and the machine's speed scale all sizes alike.
    """

    def __init__(self, spec: ModelSpec, device: str) -> None:
        self._dense = spec.vocab_size * spec.width + spec.matrix_elements
        self._experts = 3 * spec.moe_layer_count * spec.experts * spec.expert_width * spec.expert_row_width
        self._active_share = spec.top_k / max(spec.experts, 1)
        self._tokens_per_read = _TOKENS_PER_READ[device]
        self._log_scale: float | None = None
        self._log_shape: dict[int, float] = {}  # by `_size_of`

    def record(self, tokens: int, seconds: float) -> None:
        measured = math.log(max(seconds, 1e-9) / float(self._estimate(np.array(tokens))))
        size = round(float(_size_of(np.array(tokens))))
        if self._log_scale is None:
            self._log_scale = measured
        shape = self._log_shape.get(size, float(self._shape_at(np.array(tokens))))
        limit = math.log(_MOST_SURPRISE)
        surprise = min(max(measured - self._log_scale - shape, -limit), limit)
        self._log_shape[size] = shape + _SHAPE_SMOOTHING * surprise
        self._log_scale += _SCALE_SMOOTHING * surprise

    def seconds(self, tokens: int, most_more: int) -> NDArray[np.float64]:
        """The expected time of a step with `tokens` tokens, with one more, and so on up to `most_more` more."""
        sizes = np.arange(tokens, tokens + most_more + 1)
        estimates = self._estimate(sizes)
        measured = estimates * np.exp((self._log_scale or 0.0) + self._shape_at(sizes))
        least = measured[0] * (1 + _LEAST_GROWTH * (estimates / estimates[0] - 1))
        return np.maximum.accumulate(np.maximum(measured, least))

    def _estimate(self, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
        """A step's time by the model's shape alone, in units of the time to read one weight."""
        woken_share = 1 - (1 - self._active_share) ** tokens
        multiplied = tokens * (self._dense + self._active_share * self._experts)
        return np.asarray(self._dense + woken_share * self._experts + multiplied / self._tokens_per_read)

    def _shape_at(self, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
        sizes, shapes = zip(*sorted(self._log_shape.items() or [(0, 0.0)]), strict=True)
        return np.asarray(np.interp(_size_of(tokens), sizes, shapes))


def _size_of(tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.asarray(np.log2(tokens) * _SIZES_PER_OCTAVE)
