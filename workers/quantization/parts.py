"""The matrices of a checkpoint that can be quantized, in the parts that each get one precision."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import GROUP_MULTIPLE, Quantization
from moesaic.workers.models.checkpoint.described import DescribedMatrices
from moesaic.workers.models.checkpoint.find_matrix import Matrices
from moesaic.workers.models.checkpoint.index import Checkpoint, Extent
from moesaic.workers.models.checkpoint.read_tensors import DTYPES, read_tensor
from moesaic.workers.models.checkpoint.schemes.scheme import USUALLY_PLAIN, Scheme, is_head
from moesaic.workers.models.checkpoint.stored_formats import Weight, row_range
from moesaic.workers.models.model import Model

DEFAULT_GROUPS = {4: 64, 8: 128}  # by the number of bits
_SLICE_ELEMENTS = 1 << 24
# Latent attention uses half of this matrix transposed, so no one set of inputs could calibrate it.
_NEVER_INT4 = ".kv_b_proj"
# Like routers, these stay plain: they choose the tokens that are attended to, and how the residual streams are mixed.
_STEERING = re.compile(r"\.indexer\.|hyper_connection")


@dataclass(frozen=True, eq=False)
class Module:
    """A matrix that the copy stores under a name of its own."""

    name: str
    published_name: str  # which `plan` assumes, since it reads no tensor's name
    weight: Weight
    bias: Weight | None = None  # of a routed expert. Any other is copied under the name that it has.

    def read(self, rows: range | None = None) -> Tensor:
        """As float32."""
        values = read_tensor(row_range(self.weight, rows.start, rows.stop) if rows else self.weight, torch.float32)
        if not values.sum().isfinite():
            raise CheckpointError(f"{self.weight.extents[0].name} has weights that are not finite")
        return values

    def slices(self) -> list[range]:
        """Its rows, in runs that take little memory even if the matrix is a head."""
        outputs, inputs = self.weight.shape
        size = max(_SLICE_ELEMENTS // inputs, 1)
        return [range(start, min(start + size, outputs)) for start in range(0, outputs, size)]


Forms: TypeAlias = dict[Module, Quantization]  # a module that is left out stays as it is


@dataclass(frozen=True, eq=False)
class Part:
    """A layer's routed experts, its other large matrices, or the head."""

    kind: Literal["experts", "dense", "head"]
    layer: int | None
    units: tuple[tuple[Module, ...], ...]  # the modules of each expert, or else one module each

    @property
    def modules(self) -> list[Module]:
        return [module for unit in self.units for module in unit]

    def forms(self, bits: int, group: int | None = None) -> Forms:
        """A matrix whose rows the group does not divide gets the largest one that divides both."""
        if self.kind == "experts":
            group = math.gcd(group or DEFAULT_GROUPS[bits], *self.units[0][0].weight.shape)
        forms = {}
        for module in self.modules:
            own_bits = 8 if module.name.endswith(_NEVER_INT4) else bits
            own_group = group if group and own_bits == bits else DEFAULT_GROUPS[own_bits]
            forms[module] = Quantization(own_bits, math.gcd(own_group, module.weight.shape[1]), zeros=own_bits == 4)
        return forms


class Source:
    """A checkpoint that is not quantized, as its parts."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._checkpoint = Checkpoint(model.folder)
        if self._checkpoint.digests() != model.weight_digests:
            raise CheckpointError(f"the shards in {model.folder} were changed while in use")
        self.scale_dtype = DTYPES[model.weights.embedding.dtype]
        self.head = Module(model.weights.names.head, model.spec.names[0].head, model.weights.head)
        layers = sorted([*self._dense_parts(), *self._expert_parts()], key=lambda part: part.layer or 0)
        self.parts = [*layers, Part("head", None, ((self.head,),))] if _can_be_packed(self.head) else layers

    def kept(self, forms: Forms) -> dict[str, Extent]:
        """The tensors that are copied as they are, by their names in the copy."""
        weights = (weight for module in forms for weight in (module.weight, module.bias) if weight)
        replaced = {extent.name for weight in weights for extent in weight.extents}
        replaced.discard(self.model.weights.embedding.name)  # a tied head becomes a matrix of its own
        return {self._renamed(extent.name): extent for extent in self._checkpoint if extent.name not in replaced}

    def _renamed(self, name: str) -> str:
        """Some families have two names for the MoE module, and the copy uses the published one."""
        spec = self.model.spec
        if not spec.routed_layers or len(spec.moe.modules) == 1:
            return name
        published, other = spec.moe.modules
        return re.sub(rf"\.{other}\.(?!shared_experts)", f".{published}.", name)

    def _dense_parts(self) -> list[Part]:
        spec = self.model.spec
        stored, described = Matrices(self._checkpoint), DescribedMatrices(Scheme(), spec.tied_embeddings)
        for matrices in (stored, described):
            replace(spec, memories=()).locate(matrices)  # memory parts are copied as they are
        names, published_names = (
            [name for name in own.found if ".experts." not in name and not is_head(name)] for own in (stored, described)
        )
        layers: defaultdict[int, list[tuple[Module]]] = defaultdict(list)
        for name, published_name in zip(names, published_names, strict=True):
            module = Module(name, published_name, stored.found[name])
            if _can_be_packed(module) and not USUALLY_PLAIN.search(name) and not _STEERING.search(name):
                layers[int(next(filter(str.isdigit, name.split("."))))].append((module,))
        return [Part("dense", layer, tuple(units)) for layer, units in layers.items()]

    def _expert_parts(self) -> list[Part]:
        spec, weights = self.model.spec, self.model.weights
        parts = []
        for layer, moe in zip(spec.routed_layers, weights.moe_layers, strict=True):
            prefix, published_prefix = (f"{own.root}{own.layers}.{layer}." for own in (weights.names, spec.names[0]))
            units = []
            for index, expert in enumerate(moe.experts):
                names = spec.moe.storage.modules(spec.moe.modules[0], index)[-len(expert.matrices) :]
                fields = zip(names, expert.matrices, expert.biases or [None] * len(names), strict=True)
                units.append(tuple(Module(prefix + own, published_prefix + own, w, b) for own, w, b in fields))
            parts.append(Part("experts", layer, tuple(units)))
        return parts


def _can_be_packed(module: Module) -> bool:
    return module.weight.shape[1] % GROUP_MULTIPLE == 0
