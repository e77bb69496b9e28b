"""Times candidate tiles for a model's shapes on this GPU, and writes the table that the kernels read.

A candidate is dropped unless it gives the bits of the calculated tile. The table is written after each shape.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from unittest.mock import patch

import torch
from torch import Tensor, int32
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import KernelInterface

from bench.gpu.findings import record_figure
from bench.gpu.shapes import SHAPES, config_of
from bench.harness.compiling import META
from bench.harness.device import DEVICE, ON_GPU, device_kernels, seconds
from bench.harness.meta_model import run_steps
from bench.harness.random_weights import DEEPSEEK_V3_CONFIG, random_expert
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.workers.kernel_choice import tiles_path
from moesaic.workers.kernels.formats import ExpertFormat, Heads
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.gpu.tiles import Attention, Product, Tile, TileTable
from moesaic.workers.kernels.interface import ExpertTable, Paging, Quantized
from moesaic.workers.models.config.model_config import ModelConfig

TOKENS = (1, 32, 2048) if ON_GPU else (1, 5)  # of the steps that a tile is timed on, which count alike
_LEAST_GAIN = 1.03  # below this, a difference may be noise
_CACHE_BYTES = 128 << 20 if ON_GPU else 0  # a timing reads at least this much, so that the L2 cache cannot hold it
_CONTEXT = 4096 if ON_GPU else 32
_TOP_K = 8

Shape: TypeAlias = Product | Attention
Step: TypeAlias = Callable[[TritonKernels], Tensor]


def with_tiles(kernels: TritonKernels, tuned: dict[str, Tile], device: torch.device = DEVICE) -> TritonKernels:
    return TritonKernels("", kernels.dtype, device, TileTable(kernels.tiles.gpu, tuned), kernels.rounds_to_fp8)


def shapes_of(config: dict[str, Any], kernels: TritonKernels) -> list[Shape]:
    """Those that a model's steps launch."""
    own = with_tiles(kernels, {}, META)
    short = {"num_hidden_layers": 2, "first_k_dense_replace": min(config.get("first_k_dense_replace", 0), 1)}
    with tempfile.TemporaryDirectory() as folder, patch.object(KernelInterface, "__getitem__"):
        Path(folder, "config.json").write_text(json.dumps(config | short | {"layer_types": None}))
        run_steps(Path(folder), own)
    return list(own.tiles.used)


def candidates(shape: Shape, usual: Tile) -> list[Tile]:
    """The tiles that differ from this one in one respect."""
    tiles = [usual._replace(stages=usual.stages + step) for step in (-1, 1)]
    if isinstance(shape, Product):
        for side, factor in itertools.product(("rows", "columns"), (0.5, 2)):
            tile = usual._replace(**{side: int(getattr(usual, side) * factor)})
            tiles.append(tile._replace(warps=8 if tile.rows * tile.columns > 64 * 128 else 4))
        tiles.append(usual._replace(warps=12 - usual.warps))
        # With fewer than 64 of them, Hopper would take other instructions, which round differently.
        tiles = [own for own in tiles if (own.columns if shape.is_unpacked else own.rows) >= 64]
    return [own for own in tiles if 16 <= min(own[:2]) <= max(own[:2]) <= 256 and 2 <= own.stages <= 8]


def steps_of(shape: Shape, kernels: TritonKernels) -> list[Step]:
    """Calls of that shape, one for each of TOKENS."""
    torch.manual_seed(0)
    if isinstance(shape, Attention):
        return [_attention_step(shape, tokens, kernels.dtype) for tokens in TOKENS]
    quantization = shape.quantization if shape.quantization.bits else None
    if not shape.is_grouped:
        form = ExpertFormat(shape.inputs, shape.matrices * shape.outputs, quantization, None)
        weight = random_expert(form, kernels.dtype)[0].to(DEVICE)
        quantized = Quantized(shape.inputs, quantization) if quantization else None
        copies = range(min(_CACHE_BYTES // weight.nbytes, 64) + 1)
        matrices = [kernels.pack(weight.clone(), None, shape.matrices, quantized) for _ in copies]

        def multiply(rows: Tensor, own: TritonKernels) -> Tensor:
            return [own.linear(rows, matrix) for matrix in matrices][-1]

        return [partial(multiply, _rows(tokens, shape.matrices * shape.inputs, kernels.dtype)) for tokens in TOKENS]

    # The expert's other product is the same for all candidates.
    width, inner = (shape.inputs, shape.outputs // 2) if shape.is_gated else (shape.outputs, shape.inputs)
    gated, down = (
        quantization and quantization._replace(group=math.gcd(quantization.group, inputs)) for inputs in (width, inner)
    )
    form = ExpertFormat(width, inner, gated, down)
    blob = torch.empty(kernels.expert_bytes(form), dtype=torch.uint8, device=DEVICE)
    kernels.pack_expert(form, random_expert(form, kernels.dtype), blob)
    slots = torch.arange(shape.matrices, dtype=int32, device=DEVICE)
    table = ExpertTable(blob.repeat(shape.matrices, 1), slots, form)

    def run_experts(rows: Tensor, ids: Tensor, own: TritonKernels) -> Tensor:
        out = rows.new_empty(ids.numel(), width)
        own.experts(rows, ids, table, out)
        return out

    def routing(tokens: int) -> Tensor:
        return torch.rand(tokens, shape.matrices, device=DEVICE).topk(min(_TOP_K, shape.matrices)).indices.int()

    return [partial(run_experts, _rows(tokens, width, kernels.dtype), routing(tokens)) for tokens in TOKENS]


def _rows(tokens: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(tokens, width, device=DEVICE).to(dtype)


def _attention_step(shape: Attention, tokens: int, dtype: torch.dtype) -> Step:
    """A decode step of sequences that all read the same blocks."""
    tokens = min(tokens, 128)
    counting = torch.arange(max(tokens + 1, _CONTEXT // BLOCK_TOKENS), dtype=int32, device=DEVICE)
    positions = torch.full((tokens,), _CONTEXT - 1, dtype=int32, device=DEVICE)
    places = positions, positions, counting[: tokens + 1], counting[:tokens] * 0, counting[None]
    dim, rotary, heads = shape.padded_dim, shape.padded_rotary, Heads(32, 4, shape.padded_dim)
    if not rotary:
        queries, cache = _rows(tokens, 32 * dim, dtype), _rows(_CONTEXT, 8 * dim, dtype)
        return lambda own: own.attend(queries, heads, 0.1, Paging(*places), cache)
    absorbed, rotated = (_rows(tokens, 128 * width, dtype).view(tokens, 128, -1) for width in (dim, rotary))
    cache = _rows(_CONTEXT, dim + rotary, dtype)
    return lambda own: own.attend_latent(absorbed, rotated, 0.05, Paging(*places), cache)


def tune(shape: Shape, kernels: TritonKernels, until_s: float) -> tuple[Tile, float]:
    """The fastest tile that changes no bit, found by improving one respect at a time, and its gain."""
    steps, usual = steps_of(shape, kernels), with_tiles(kernels, {})
    expected = [step(usual) for step in steps]

    def cost(own: TritonKernels) -> float:
        return float(math.prod(seconds(partial(step, own), 3, as_graph=True) for step in steps) ** (1 / len(steps)))

    first = best = usual.tiles.tile(shape)
    costs = {first: cost(usual)}
    while untried := [tile for tile in candidates(shape, best) if tile not in costs]:
        for tile in itertools.takewhile(lambda _: time.monotonic() < until_s, untried):
            own, costs[tile] = with_tiles(kernels, {shape.name: tile}), math.inf
            with contextlib.suppress(OutOfResources):
                if all(torch.equal(step(own), bits) for step, bits in zip(steps, expected, strict=True)):
                    costs[tile] = cost(own)
                else:
                    print(f"  {tile} changes bits, and is dropped")
        fastest = min(costs, key=costs.__getitem__)
        if costs[fastest] * _LEAST_GAIN > costs[best]:
            break
        best = fastest
    return best, costs[first] / costs[best]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="folders with a config.json; by default two large models")
    parser.add_argument("--seconds", type=float, default=340, help="after which it tries no further tile")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    given = parser.parse_args(arguments)
    until_s = time.monotonic() + given.seconds
    kernels = device_kernels(getattr(torch, given.dtype))
    assert isinstance(kernels, TritonKernels)
    defaults = [json.loads(DEEPSEEK_V3_CONFIG.read_text()), config_of(SHAPES[-1]).to_dict()]
    configs = [dict(ModelConfig.read(folder).values) for folder in given.models] or defaults
    shapes = dict.fromkeys(shape for config in configs for shape in shapes_of(config, kernels))
    paths = [tiles_path(kernels.dtype)]
    paths += [Path(folder, paths[0].name) for folder in [os.environ.get("MOESAIC_CHECK_OUT")] if folder]
    for shape in sorted(shapes, key=_importance, reverse=True):
        if time.monotonic() > until_s:
            print(f"{shape.name}: no time is left")
            continue
        tile, gain = tune(shape, kernels, until_s)
        print(f"{shape.name}: {tile}, {gain:.2f} times as fast as the calculated tile", flush=True)
        record_figure(shape.name, gain, "times")
        kernels.tiles.tuned[shape.name] = tile
        for path in paths:
            kernels.tiles.write(path)
    print(f"The kernels read {paths[0]}")


def _importance(shape: Shape) -> float:
    return math.inf if isinstance(shape, Attention) else shape.matrices * shape.outputs * shape.inputs


if __name__ == "__main__":
    main()
