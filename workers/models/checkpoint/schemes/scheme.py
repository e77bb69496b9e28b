"""A checkpoint's quantization, in the same terms whoever made it."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import Quantization

FP8 = Quantization(8, 0, floats=True)
# A checkpoint and its config need not agree on what comes before "layers".
_ROOTS = ("model.language_model.", "language_model.model.", "language_model.", "backbone.", "model.")
# Makers leave these in 16 bits without saying so: routers, and other small matrices that gate or select.
USUALLY_PLAIN = re.compile(r"(^|\.)(gate|shared_expert_gate|weights_proj|in_proj_(a|b|ba))$|\b(router|compressor)\b")
HEADS = ("lm_head", "head", "transformer.ff_out")


def is_head(module: str) -> bool:
    return module in HEADS or module.rpartition(".")[2] in HEADS


class Modules:
    """A set of modules, as a config lists them.

    An entry is a regular expression after `re:`, or the class `Linear`, or else a run of a name's parts that may hold
    wildcards. So an entry that names a module also names all within it.
    """

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._has_linear = False
        self._names: set[str] = set()
        self._expressions: list[re.Pattern[str]] = []
        wildcards = []
        for entry in entries:
            if entry == "Linear":
                self._has_linear = True
            elif entry.startswith("re:"):
                self._expressions.append(_compile(entry.removeprefix("re:")))
            elif "*" in entry:
                wildcards.append(fnmatch.translate(_without_root(entry) + ".*"))
            else:
                self._names.add(_without_root(entry))
        self._wildcards = re.compile("|".join(wildcards)) if wildcards else None

    def __contains__(self, module: str) -> bool:
        name = _without_root(module)
        if self._has_linear and not USUALLY_PLAIN.search(name):
            return True
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))
        if not self._names.isdisjoint(runs) or (self._wildcards and self._wildcards.match(name + ".")):
            return True
        return any(expression.match(root + name) for expression in self._expressions for root in (*_ROOTS, ""))


class Rule(NamedTuple):
    """How some modules are stored."""

    form: Quantization  # a group of 0 is a whole row
    targets: Modules
    ignored: Modules
    block_rows: int = 1  # that share a scale in FP8, or 0 for all
    is_shuffled: bool = False  # whether a group's inputs are scattered over the row ("activation order")


@dataclass(frozen=True)
class Scheme:
    """A checkpoint's quantization, as its configs describe it.

    A module's own tensors say how it is stored. The rules predict that, for when there are no tensors yet.
    """

    methods: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()  # the first that covers a module counts
    is_fp8: bool = False  # whether rows may be rounded to FP8 for those matrices that are FP8
    zeros_less_one: bool = False  # as in GPTQ's first format
    prefers_int8_rows: bool = False  # whether `activations: auto` rounds rows to int8 on a CPU

    def rule_for(self, module: str) -> Rule | None:
        return next((rule for rule in self.rules if module in rule.targets and module not in rule.ignored), None)


def listed(config: Mapping[str, Any], key: str) -> list[str]:
    """A list of modules, which may be absent."""
    entries = config.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise CheckpointError(f"{key} in quantization_config must be a list of modules' names")
    return entries


def expect(values: Mapping[str, Any], key: str, choices: tuple[object, ...]) -> None:
    if (value := values.get(key)) not in choices:
        supported = ", ".join(str(choice) for choice in choices if choice) or "none"
        found = "set" if isinstance(value, dict) else repr(value)
        raise CheckpointError(
            f"{key} in quantization_config is {found}, which is not supported; supported: {supported}"
        )


def read_block(config: Mapping[str, Any], key: str) -> tuple[int, int]:
    block = config.get(key)
    if not (isinstance(block, list) and len(block) == 2 and all(type(side) is int and side > 0 for side in block)):
        raise CheckpointError(f"{key} in quantization_config is {block!r}, but must be two positive whole numbers")
    return block[0], block[1]


def read_group(config: Mapping[str, Any]) -> int:
    """The number of inputs that share a scale, or 0 for a whole row."""
    group = config.get("group_size") or 0
    if type(group) is not int:
        raise CheckpointError(f"group_size in quantization_config is {group!r}, but must be a whole number")
    return max(group, 0)


def _without_root(name: str) -> str:
    return next((name.removeprefix(root) for root in _ROOTS if name.startswith(root)), name)


def _compile(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise CheckpointError(f"quantization_config has the invalid pattern '{expression}': {error}") from None
