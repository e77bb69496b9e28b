"""The matrices that a checkpoint would have, worked out from its configs. No file of weights is needed."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from moesaic.workers.kernels.formats import Quantization
from moesaic.workers.models.checkpoint.find_matrix import Found, Matrices
from moesaic.workers.models.checkpoint.index import FLOATS, Checkpoint, Extent
from moesaic.workers.models.checkpoint.schemes.scheme import Scheme, is_head
from moesaic.workers.models.checkpoint.stored_formats import BlockScaled, Packed


class _Invented(Checkpoint):
    """A checkpoint without files, which makes up any tensor that is asked for.

    `in` answers no, so a family takes its first choice of names. The exception is gpt-oss's MXFP4.
    """

    def __init__(self, has_mxfp4_stacks: bool) -> None:
        self._has_mxfp4_stacks = has_mxfp4_stacks

    def __contains__(self, name: str) -> bool:
        return self._has_mxfp4_stacks and name.endswith("_blocks")

    def tensor(self, name: str, *shape: int, dtypes: tuple[str, ...] = FLOATS) -> Extent:
        return Extent(Path(name), 0, dtypes[0], shape, name)


class DescribedMatrices(Matrices):
    """Matrices with the right shapes and forms, which cannot be read. A layer's first expert stands for all."""

    def __init__(self, scheme: Scheme, tied_embeddings: bool) -> None:
        super().__init__(_Invented("mxfp4" in scheme.methods), scheme)
        self._tied_embeddings = tied_embeddings
        self._dense_elements: Counter[Quantization | None] = Counter()

    @property
    def dense_quantization(self) -> Quantization | None:
        """The form of most of the weights that were found in the layers, outside the routed experts."""
        return max(self._dense_elements, key=self._dense_elements.__getitem__, default=None)

    def __contains__(self, module: str) -> bool:
        return is_head(module) and not self._tied_embeddings

    def each_expert(self, count: int, find: Callable[[int], Found]) -> tuple[Found, ...]:
        return (find(0),) * count

    def _find(self, module: str, outputs: int, inputs: int) -> Extent | Packed | BlockScaled:
        weight = self._invent(module, outputs, inputs)
        if ".experts." not in module and ("layers." in module or ".blocks." in module):
            form = weight.quantization  # without what differs from one shape to the next
            self._dense_elements[form and form._replace(group=min(form.group, 128), shared=False)] += weight.elements
        return weight

    def _invent(self, module: str, outputs: int, inputs: int) -> Extent | Packed | BlockScaled:
        shape = outputs, inputs
        rule = self._scheme.rule_for(module)
        if not rule:
            return self.checkpoint.tensor(f"{module}.weight", *shape)
        form = rule.form._replace(group=rule.form.group or inputs)
        levels = self.checkpoint.tensor(f"{module}.weight", outputs, inputs * form.bits // 8, dtypes=("U8",))
        scales = self.checkpoint.tensor(f"{module}.scales", 0)
        if form.is_fp8:
            return BlockScaled(shape, levels, scales, (rule.block_rows or outputs, form.group))
        return Packed(shape, form, levels, scales, is_shuffled=rule.is_shuffled)
