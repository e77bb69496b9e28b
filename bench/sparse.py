"""Decodes far into a context with sparse attention, and with full attention in its place, at real widths.

The models are cut to a few layers and experts, and have random FP8 weights. Their caches are filled with random values
and not by a prefill. The times are those of the layers, without the head and the sampler.
"""

import argparse
import json
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from bench.harness.misses import exit_if_missed
from bench.harness.sparse_configs import SPARSE_CONFIGS
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for
from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.recorded_decode import RecordedDecode
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.interface import Capture, Kernels
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.layers.mixers.compressed_attention import CompressedWeights
from moesaic.workers.models.layers.mixers.latent_attention import LatentAttention, LatentWeights
from moesaic.workers.models.model import Model, open_model
from moesaic.workers.models.services.pauses import finish
from moesaic.workers.quantization.writer import ShardWriter

CONTEXT, TARGET = 32_000, 1 / 3
VOCABULARY, PREFILL_TOKENS, TURNS = 1024, 64, 7
_BLOCK = 128
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [_BLOCK, _BLOCK]}
_NOISE = torch.randn(1_000_003)


def random(dtype: torch.dtype, scale: float, *shape: int) -> Tensor:
    count = int(np.prod(shape))
    piece = (_NOISE.roll(int(torch.randint(len(_NOISE), ()))) * scale).to(dtype).view(torch.uint8)
    return piece.repeat(count // len(_NOISE) + 1).view(dtype)[:count].view(shape)


def write_checkpoint(folder: Path, values: dict[str, Any]) -> None:
    """Matrices are FP8 where the makers publish them quantized."""
    (folder / "config.json").write_text(json.dumps(values | {"quantization_config": _FP8}))
    with torch.device("meta"):
        described = cast(Any, AutoModelForCausalLM).from_config(AutoConfig.for_model(**json.loads(json.dumps(values))))
    shapes = {name: own.shape for name, own in described.state_dict().items() if ".experts." not in name}
    width, inner, experts = values["hidden_size"], values["moe_intermediate_size"], values["n_routed_experts"]
    matrices = ("w1", "w3", "w2") if values["model_type"] == "deepseek_v4" else ("gate_proj", "up_proj", "down_proj")
    for layer, expert in np.ndindex(values["num_hidden_layers"], experts):
        for matrix, shape in zip(matrices, [(inner, width), (inner, width), (width, inner)], strict=True):
            shapes[f"model.layers.{layer}.mlp.experts.{expert}.{matrix}.weight"] = shape
    writer = ShardWriter(folder)
    for name, shape in shapes.items():
        is_plain = any(part in name for part in ("gate.weight", "weights_proj", "compressor.kv", "compressor.gate"))
        if name.endswith("tid2eid"):
            writer.add({name: torch.rand(shape[0], experts).argsort(1)[:, : shape[1]].contiguous()})
        elif len(shape) == 1:
            writer.add({name: torch.ones(shape) if "norm.weight" in name else torch.zeros(shape)})
        elif is_plain or "layers" not in name or not name.endswith(".weight"):
            writer.add({name: random(torch.bfloat16, 1 if "embed" in name else shape[1] ** -0.5, *shape)})
        else:
            scales = torch.full((-(-shape[0] // _BLOCK), shape[1] // _BLOCK), shape[1] ** -0.5 / 80)
            writer.add({name: random(torch.float8_e4m3fn, 80, *shape), f"{name}_scale_inv": scales})
    writer.finish()


def with_full_attention(model: Model) -> Model:
    """Without indexers and compressors, so that each layer attends to every token."""

    def full(weights: Any) -> Any:
        if isinstance(weights, CompressedWeights):
            spec = replace(weights.spec, window=CONTEXT + PREFILL_TOKENS, compressor=None, indexer=None)
            return weights._replace(spec=spec, compressors=(), indexer=None)
        latent = LatentAttention(**{own.name: getattr(weights.spec, own.name) for own in fields(LatentAttention)})
        parts = {own.name: getattr(weights, own.name) for own in fields(LatentWeights)}
        return replace(LatentWeights(**parts), spec=latent)

    mixers = [full(layer.mixer) for layer in model.weights.layers]
    specs = tuple(replace(layer, mixer=own.spec) for layer, own in zip(model.spec.layers, mixers, strict=True))
    layers = tuple(replace(layer, mixer=own) for layer, own in zip(model.weights.layers, mixers, strict=True))
    return replace(model, spec=replace(model.spec, layers=specs), weights=replace(model.weights, layers=layers))


class Stepper:
    """Times steps of sequences that already have `CONTEXT` tokens each."""

    def __init__(self, model: Model, kernels: Kernels, experts: LocalExperts, sequences: int) -> None:
        self._decoder = Decoder(model, kernels, CONTEXT + PREFILL_TOKENS)
        self._experts = experts
        layout, places = model.spec.cache, np.arange(self._decoder.most_blocks)
        # A window goes round in a few blocks.
        sizes = [min(blocks_for((own.window or CONTEXT) + PREFILL_TOKENS) + 1, len(places)) for own in layout.groups]
        self._cache = KvCache(self._decoder, [sequences * size for size in sizes], sequences)
        for tables, size in zip(self._cache.host_tables, sizes, strict=True):
            tables[:] = (
                np.random.default_rng(0).permutation(sequences * size).reshape(sequences, size)[:, places % size]
            )
        for memory in (own for layer in self._cache.layers for own in layer):
            memory.copy_(random(memory.dtype, 1, *memory.shape))
        self._recorded = RecordedDecode(self._decoder, self._cache, experts, sequences, cast(Capture, kernels))

    def seconds(self, sequences: int, tokens: int, context: int = CONTEXT) -> float:
        """Of a step with so many tokens for each sequence."""
        owners, positions = np.indices((sequences, tokens), np.int32).reshape(2, -1)
        positions += context
        slots = self._cache.host_tables[:, owners, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        rows = np.array([np.random.default_rng().integers(VOCABULARY, size=len(owners)), positions, *slots], np.int32)
        counting = np.arange(len(owners) + 1, dtype=np.int32)
        starts = counting[::tokens].copy()
        batch = HostBatch(rows, starts, counting[:sequences], starts[1:] - 1)  # only each sequence's last row is wanted
        start_s = time.perf_counter()
        if batch.is_decode:
            finish(self._recorded.forward(batch))
        else:
            finish(self._decoder.forward(batch.to_device(self._cache.stores), self._cache.layers, self._experts))
        return time.perf_counter() - start_s


@torch.inference_mode()
def measure(name: str, folder: Path, kernel_set: str, batches: list[int]) -> list[str]:
    """Prints the times, and returns the misses."""
    model = open_model(folder)
    kernels = load_kernels(kernel_set, torch.bfloat16, torch.get_num_threads())
    experts = LocalExperts(model, kernels, PREFILL_TOKENS)
    models = model, with_full_attention(model)
    steppers = [Stepper(own, kernels, experts, max(batches)) for own in models]
    sparse_flops, full_flops = (sum(mixer.costs(CONTEXT, 2).flops for mixer in own.spec.mixers) for own in models)
    print(f"{name}, {model.spec.depth} layers of {model.spec.experts} experts, on {kernels.name}.")
    print(f"  Attention's arithmetic for a token: {sparse_flops / 1e9:.2f} against {full_flops / 1e9:.2f} GFLOP.")
    misses = []
    for sequences in batches:
        steps = [(steppers[0], CONTEXT), (steppers[1], CONTEXT), (steppers[0], 0)]
        turns = [[own.seconds(sequences, 1, context) for own, context in steps] for _ in range(1 + TURNS)][1:]
        sparse_s, full_s, weights_s = map(statistics.median, zip(*turns, strict=True))
        share = sparse_s / full_s
        limit = weights_s / full_s  # even an attention that took no time would leave that of the weights
        print(
            f"  Decoding {sequences}: {sparse_s * 1e3:.1f} against {full_s * 1e3:.1f} ms a step, or {share:.2f}."
            f" A step with no context takes {weights_s * 1e3:.1f} ms, so the limit is {limit:.2f}."
        )
        if share > TARGET:
            misses.append(f"{name} with {sequences} in a step takes {share:.2f} of the time")
    sparse_rate = PREFILL_TOKENS / min(steppers[0].seconds(1, PREFILL_TOKENS) for _ in range(2))
    full_rate = PREFILL_TOKENS / steppers[1].seconds(1, PREFILL_TOKENS)
    print(f"  Prefilling {PREFILL_TOKENS} more tokens: {sparse_rate:.1f} against {full_rate:.1f} tokens/s.")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SPARSE_CONFIGS, default=list(SPARSE_CONFIGS))
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 8], help="in a step")
    parser.add_argument(
        "--kernels", default="auto", help="under amx, full latent attention does not use the matrix unit"
    )
    parser.add_argument("--experts", type=int, default=48, help="in each layer")
    parser.add_argument("--folder", help="where to keep the checkpoints of up to 4 GB for later runs")
    arguments = parser.parse_args()
    misses = []
    for name in arguments.models:
        cut = {"n_routed_experts": arguments.experts, "vocab_size": VOCABULARY}
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(arguments.folder or temporary, f"{name}-{arguments.experts}")
            if not folder.exists():
                folder.mkdir(parents=True)
                write_checkpoint(folder, SPARSE_CONFIGS[name] | cut)
            # In a process of its own, so that no model runs in the memory that another has left behind.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                misses += process.submit(measure, name, folder, arguments.kernels, arguments.sequences).result()
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
