"""The options of `moesaic convert`, and the precision that they give each part of a model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from moesaic.protos.errors import ConfigError
from moesaic.workers.kernels.formats import GROUP_MULTIPLE
from moesaic.workers.quantization.parts import Forms, Part, Source

# Of an MoE model's layers, whose dense weights are never int4. The first token becomes an "attention sink" there. With
# int4 attention that fails for a few tokens, too few for a measurement to meet, and all that follows them is ruined.
_EARLY_SHARE = 0.25


@dataclass(frozen=True)
class Options:
    """The options of `moesaic convert`."""

    bits: int | None  # None for mixed
    group_size: int | None = None
    skip_layers: str = ""
    calibration: Path | None = None
    calibration_tokens: int = 8192
    revision: str | None = None
    dense_bits: int | None = None
    target_bytes: int | None = None

    def check(self) -> None:
        """Refuse what is wrong whatever the model."""
        if self.bits is None and self.target_bytes is None:
            raise ConfigError("--quantization mixed needs --target-size, as in --target-size 20GiB")
        if self.bits and self.target_bytes is not None:
            raise ConfigError("--target-size is for --quantization mixed")
        if self.calibration and self.bits == 8 and self.dense_bits != 4:
            raise ConfigError("--calibration is for int4 and mixed; int8 needs none")

    def precisions(self, source: Source) -> dict[Part, int | None]:
        """The bits of each part that is to be quantized, or None where they are to be chosen by measuring."""
        spec = source.model.spec
        self._check_group_size(source)
        if not spec.routed_layers and self.dense_bits not in (None, self.bits):
            raise ConfigError(
                "a dense model has no routed experts, so --quantization covers all of it: leave out --dense"
            )
        takes_dense = self.dense_bits or self.bits is None or not spec.routed_layers
        skipped = _parse_layers(self.skip_layers, spec.depth)
        parts = [own for own in source.parts if own.layer not in skipped and (takes_dense or own.kind == "experts")]
        if not parts and skipped:
            raise ConfigError("--skip-layers leaves no layer to quantize")
        if not parts:
            raise ConfigError(f"the model has no matrix whose rows are a multiple of {GROUP_MULTIPLE} long")
        early_layers = range(int(spec.depth * _EARLY_SHARE) if spec.routed_layers else 0)
        precisions = {part: self.bits if part.kind == "experts" else self.dense_bits or self.bits for part in parts}
        return precisions | {part: 8 for part in parts if part.kind == "dense" and part.layer in early_layers}

    def forms(self, part: Part, bits: int) -> Forms:
        """The group size is for the format of --quantization, or for the int4 of mixed."""
        return part.forms(bits, self.group_size if bits == (self.bits or 4) else None)

    def all_forms(self, precisions: Mapping[Part, int]) -> Forms:
        return {module: form for part, bits in precisions.items() for module, form in self.forms(part, bits).items()}

    def _check_group_size(self, source: Source) -> None:
        spec = source.model.spec
        sizes = (spec.expert_row_width, spec.expert_width) if spec.routed_layers else (spec.width,)
        group = self.group_size or (GROUP_MULTIPLE if spec.routed_layers else 0)
        if group and (group % GROUP_MULTIPLE or math.gcd(*sizes) % group):
            what = "the experts' dimensions" if spec.routed_layers else "the model's width"
            raise ConfigError(
                f"the group size must be a multiple of {GROUP_MULTIPLE} that divides {what},"
                f" {' and '.join(map(str, sizes))}" + (f", and {group} is not" if self.group_size else "")
            )


def _parse_layers(text: str, count: int) -> set[int]:
    layers: set[int] = set()
    for part in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        span = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < count:
            raise ConfigError(f"--skip-layers takes layers from 0 to {count - 1}, as in 0,2-3, and not '{part}'")
        layers.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return layers
