"""`--quantization mixed` next to a copy of the same size whose int8 layers are evenly spaced, without any measuring.

Both have int8 dense weights, so they differ only in which layers' experts are int8 and which are int4.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from bench.harness.misses import exit_if_missed
from bench.perplexity import compare
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.convert.atomic_folder import draft_of
from moesaic.cluster.convert.options import Options
from moesaic.cluster.convert.quantize_checkpoint import convert, open_source, write_copy
from moesaic.workers.quantization.writer import copy_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to score, and not to calibrate on")
    parser.add_argument("folder", type=Path, help="for the copies `mixed` and `even`; one that is there is used again")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--int8-layers", type=int, default=8)
    parser.add_argument("--passages", type=int, default=10)
    arguments = parser.parse_args()
    mixed, even, count = arguments.folder / "mixed", arguments.folder / "even", arguments.int8_layers
    source = open_source(arguments.model)
    layers = [part for part in source.parts if part.kind == "experts"]
    spaced = [layers[(2 * index + 1) * len(layers) // (2 * count)] for index in range(count)]
    precisions = {part: 4 if part in layers and part not in spaced else 8 for part in source.parts}
    options = Options(bits=None, dense_bits=8)
    if not mixed.exists():
        target_bytes = copy_bytes(source, options.all_forms(precisions))
        target_bytes += target_bytes // 10_000  # layers differ by a few bytes, for the lengths of their names
        convert(arguments.model, mixed, replace(options, target_bytes=target_bytes))
    if not even.exists():
        with draft_of(even) as draft:
            write_copy(source, precisions, options, draft)
    names = [arguments.model, str(mixed), str(even)]
    _, mixed_loss, even_loss = compare(arguments.text, names, arguments.passages, activations=["model"])
    exit_if_missed([] if mixed_loss < even_loss else ["mixed has no lower KL divergence"])


if __name__ == "__main__":
    main()
