"""`--quantization mixed`: the sizes that can be reached, the choice between int4 and int8, and its report."""

from collections.abc import Mapping

from moesaic.cluster.convert.options import Options
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.errors import ConfigError
from moesaic.workers.quantization.choice import Upgrade, choose_upgrades
from moesaic.workers.quantization.parts import Part, Source
from moesaic.workers.quantization.writer import copy_bytes, packed_bytes

_GIB = 1 << 30


class MixedChoice:
    """The choice for the parts whose bits the options leave open. Making one refuses a size that cannot be reached."""

    def __init__(self, source: Source, precisions: Mapping[Part, int | None], options: Options) -> None:
        assert options.target_bytes is not None
        self._target_bytes = options.target_bytes
        self.trials = {part: options.forms(part, 4) for part, bits in precisions.items() if not bits}
        self._extra_bytes = {
            part: packed_bytes(options.forms(part, 8), source.scale_dtype) - packed_bytes(forms, source.scale_dtype)
            for part, forms in self.trials.items()
        }
        self._least_bytes = copy_bytes(source, options.all_forms({own: bits or 4 for own, bits in precisions.items()}))
        most_bytes = self._least_bytes + sum(self._extra_bytes.values())
        if not self._least_bytes <= self._target_bytes <= most_bytes:
            raise ConfigError(
                f"--target-size {format_size(self._target_bytes)} cannot be reached: mixed gives from"
                f" {format_size(self._least_bytes)} to {format_size(most_bytes)}"
                f" ({self._least_bytes} to {most_bytes} bytes)"
            )

    def choose(self, losses: Mapping[Part, float]) -> dict[Part, int]:
        """Each part's bits, from its loss in int4. The loss in int8 is some hundred times smaller, and is ignored."""
        upgrades = [Upgrade(self._extra_bytes[part], losses[part]) for part in self.trials]
        chosen = choose_upgrades(upgrades, self._target_bytes - self._least_bytes)
        return {part: 8 if index in chosen else 4 for index, part in enumerate(self.trials)}

    def report(self, losses: Mapping[Part, float], precisions: Mapping[Part, int]) -> str:
        def worth(part: Part) -> float:
            return losses[part] / self._extra_bytes[part] * _GIB if self._extra_bytes[part] else 0

        lines = [f"{'part':<20}{'loss in int4':>14}{'int8 adds':>14}{'loss per GiB':>14}{'chosen':>8}"]
        for part in sorted(self.trials, key=worth, reverse=True):
            name = part.kind if part.layer is None else f"layer {part.layer} {part.kind}"
            extra = format_size(self._extra_bytes[part])
            lines.append(f"{name:<20}{losses[part]:>14.5f}{extra:>14}{worth(part):>14.4f}{f'int{precisions[part]}':>8}")
        upgraded = [part for part in self.trials if precisions[part] == 8]
        size_bytes = self._least_bytes + sum(self._extra_bytes[part] for part in upgraded)
        share = sum(losses[part] for part in upgraded) / (sum(losses.values()) or 1)
        lines += [
            "A loss is the KL divergence on the calibration text when that part alone is rounded, without calibration.",
            f"int8 goes to {len(upgraded)} of {len(self.trials)} parts, which have {share:.0%} of the loss. No other"
            f" choice avoids more within {format_size(self._target_bytes)}.",
            f"The weights will take at most {size_bytes:,} bytes.",
        ]
        return "\n".join(lines)
