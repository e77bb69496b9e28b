"""Measuring how much the model's predictions suffer when one part alone is rounded to int4.

One pass measures all parts. Its batch has the same passages once for each part and once for the model as it is, and a
part's rounded weights are used only for that part's copy of them.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.checkpoint.stored_formats import Weight
from moesaic.workers.models.checkpoint.weight_map import ExpertWeights
from moesaic.workers.quantization.parts import Forms, Module, Part, Source
from moesaic.workers.quantization.products import Products, routed
from moesaic.workers.quantization.rounding import round_to_nearest
from moesaic.workers.quantization.trial import ModuleFinder, final_rows

# One part's error would hardly stand out from bfloat16's own. So it is multiplied by this, and the divergence, which
# grows with the square of a small error, is divided by the square.
_MAGNIFICATION = 3
_PASSAGE_TOKENS = 128
_LOGIT_ROWS = 64


def measure_losses(
    source: Source,
    trials: Mapping[Part, Forms],
    kernels: Kernels,
    passages: list[list[int]],
    after_layer: Callable[[], object],
) -> dict[Part, float]:
    """The KL divergence that each part causes in these forms.

    The batch has about twice as many tokens as the passages, which takes as much memory as calibrating on them.
    """
    length = min(len(passages[0]), _PASSAGE_TOKENS)
    count = max(2 * len(passages) * len(passages[0]) // (length * (len(trials) + 1)), 1)
    sample = [passages[(2 * index + 1) * len(passages) // (2 * count)][:length] for index in range(count)]
    probe = _Probe(source, trials, Products(kernels), count * length)
    rows = final_rows(source.model, kernels, sample * (len(trials) + 1), probe, after_layer)
    *copies, plain_rows = rows.view(len(trials) + 1, count * length, -1)

    def load_head(read: Callable[[range], Tensor]) -> Callable[[Tensor], Tensor]:
        spec = source.model.spec
        slices = [kernels.pack(read(run).to(kernels.dtype)) for run in source.head.slices()]

        def log_probabilities(own: Tensor) -> Tensor:
            logits = torch.cat([kernels.linear(own, matrix) for matrix in slices], dim=1).div_(spec.logit_divisor)
            kernels.rest()
            return (logits.div_(spec.logit_cap).tanh_().mul_(spec.logit_cap) if spec.logit_cap else logits).log_softmax(
                1
            )

        return log_probabilities

    head = load_head(source.head.read)
    heads = [load_head(lambda run: probe.noisy(source.head, run)) if part.kind == "head" else head for part in trials]
    totals = dict.fromkeys(trials, 0.0)
    for start in range(0, count * length, _LOGIT_ROWS):
        run = slice(start, start + _LOGIT_ROWS)
        expected = head(plain_rows[run])
        probabilities = expected.exp()
        for part, own_rows, own_head in zip(trials, copies, heads, strict=True):
            totals[part] -= float(own_head(own_rows[run]).sub_(expected).mul_(probabilities).sum())
    return {part: max(total, 0) / (count * length * _MAGNIFICATION**2) for part, total in totals.items()}


class _Probe:
    """The `StandIn` that gives each part's copy of the passages that part's rounded weights."""

    def __init__(self, source: Source, trials: Mapping[Part, Forms], products: Products, copy_tokens: int) -> None:
        self._forms = {module: form for own in trials.values() for module, form in own.items() if form.bits == 4}
        self._tokens = {
            module: slice(index * copy_tokens, (index + 1) * copy_tokens)
            for index, own in enumerate(trials.values())
            for module in own
        }
        self._scale_dtype = source.scale_dtype
        self._products = products
        self.modules = ModuleFinder(self._forms)

    def noisy(self, module: Module, rows: range | None = None) -> Tensor:
        """Its weights, with the error of plain rounding magnified."""
        weights = module.read(rows)
        return weights.lerp_(round_to_nearest(weights, self._forms[module], self._scale_dtype).values(), _MAGNIFICATION)

    def linear(self, rows: Tensor, weights: Sequence[Weight], heads: int) -> Tensor:
        results = self._products.linear(rows, self.modules.values(weights, Module.read), heads)
        if own := self._own_tokens(weights):
            results[own] = self._products.linear(rows[own], self.modules.values(weights, self.noisy), heads)
        return results

    def mlps(self, rows: Tensor, experts: Sequence[ExpertWeights], ids: Tensor, shares: Tensor) -> Tensor:
        total = self._mlps(rows, experts, ids, shares, Module.read)
        if own := self._own_tokens(experts[0].matrices):
            total[own] = self._mlps(rows[own], experts, ids[own], shares[own], self.noisy)
        return total

    def _own_tokens(self, weights: Sequence[Weight]) -> slice | None:
        """The copy of the part that these weights belong to, if that is being measured."""
        return next((self._tokens[module] for module in map(self.modules.find, weights) if module), None)

    def _mlps(
        self,
        rows: Tensor,
        experts: Sequence[ExpertWeights],
        ids: Tensor,
        shares: Tensor,
        values_of: Callable[[Module], Tensor],
    ) -> Tensor:
        total = torch.zeros(rows.shape)
        for index in sorted(set(ids.flatten().tolist())):
            expert = experts[index]
            tokens, own = routed(ids, shares, index)
            first, down = (self.modules.values(part, values_of) for part in (expert.matrices[:-1], [expert.down]))
            hidden = self._products.hidden(rows[tokens], first, expert).mul_(own)
            total.index_add_(0, tokens, self._products.outputs(hidden, own, down, expert))
        return total
