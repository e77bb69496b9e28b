"""Decodes a DeepSeek-V3 at its real widths, cut to a few layers and experts, with random FP8 weights."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import torch
from torch import Tensor

from bench.harness.machine_limits import Limits
from bench.harness.random_weights import DEEPSEEK_V3_CONFIG
from bench.serving import TOPOLOGIES, Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.router.client import Client
from moesaic.workers.models.layers.dense_mlp import DenseMlp
from moesaic.workers.models.layers.mixers.latent_attention import LatentAttention
from moesaic.workers.models.model import describe_model, open_model
from moesaic.workers.quantization.writer import ShardWriter

CUT = {"num_hidden_layers": 4, "first_k_dense_replace": 1, "n_routed_experts": 32}
TARGET, PROMPT_TOKENS, STEPS = 0.6, 128, 24
_BLOCK = 128


def write_checkpoint(folder: Path) -> Path:
    """With Granite's tokenizer, since only token ids are sent."""
    shutil.copytree(
        fetch_model(DEFAULT_MODEL).folder, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True
    )
    (folder / "config.json").write_text(json.dumps(json.loads(DEEPSEEK_V3_CONFIG.read_text()) | CUT))
    spec, writer = describe_model(folder), ShardWriter(folder)
    own, width, noise = spec.layers[0].mixer, spec.width, torch.randn(1_000_003)
    assert isinstance(own, LatentAttention)

    def random(dtype: torch.dtype, scale: float, *shape: int) -> Tensor:
        count = shape[0] * shape[1]
        piece = (noise.roll(int(torch.randint(len(noise), ()))) * scale).to(dtype).view(torch.uint8)
        return piece.repeat(count // len(noise) + 1).view(dtype)[:count].view(shape)

    def add_fp8(name: str, outputs: int, inputs: int) -> None:
        scales = torch.full((-(-outputs // _BLOCK), inputs // _BLOCK), inputs**-0.5 / 80)
        writer.add(
            {f"{name}.weight": random(torch.float8_e4m3fn, 80, outputs, inputs), f"{name}.weight_scale_inv": scales}
        )

    def add_expert(name: str, inner: int) -> None:
        for part, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
            add_fp8(f"{name}.{part}_proj", *shape)

    for name, scale in (("model.embed_tokens", 1), ("lm_head", width**-0.5)):
        writer.add({f"{name}.weight": random(torch.bfloat16, scale, spec.vocab_size, width)})
    norms = {"model.norm": width}
    for layer in range(spec.depth):
        prefix, heads = f"model.layers.{layer}", own.query_heads
        norms |= {f"{prefix}.input_layernorm": width, f"{prefix}.post_attention_layernorm": width}
        norms |= {f"{prefix}.self_attn.q_a_layernorm": own.query_rank, f"{prefix}.self_attn.kv_a_layernorm": own.rank}
        add_fp8(f"{prefix}.self_attn.q_a_proj", own.query_rank, width)
        add_fp8(f"{prefix}.self_attn.q_b_proj", heads * own.head_dim, own.query_rank)
        add_fp8(f"{prefix}.self_attn.kv_a_proj_with_mqa", own.cache.elements, width)
        add_fp8(f"{prefix}.self_attn.kv_b_proj", heads * (own.plain_dim + own.value_dim), own.rank)
        add_fp8(f"{prefix}.self_attn.o_proj", width, heads * own.value_dim)
        if isinstance(dense := spec.layers[layer].feed_forward, DenseMlp):
            add_expert(f"{prefix}.mlp", dense.inner)
            continue
        writer.add({f"{prefix}.mlp.gate.weight": random(torch.bfloat16, width**-0.5, spec.experts, width)})
        writer.add({f"{prefix}.mlp.gate.e_score_correction_bias": torch.randn(spec.experts) / 20})
        for name in ("shared_experts", *(f"experts.{expert}" for expert in range(spec.experts))):
            add_expert(f"{prefix}.mlp.{name}", spec.expert_width)
    writer.add({f"{name}.weight": torch.ones(length, dtype=torch.bfloat16) for name, length in norms.items()})
    writer.finish()
    return folder


def least_bytes(folder: Path) -> int:
    """That a step's layers must read: one for each weight that the token meets, as the checkpoint stores it."""
    spec = open_model(folder).spec
    chosen = 3 * spec.top_k * spec.expert_width - spec.experts  # the gate is left out
    return sum(layer.matrix_elements(spec.width) for layer in spec.layers) + spec.moe_layer_count * spec.width * chosen


def layers_s(client: Client) -> float:
    stream = client.stream(torch.randint(40_000, (PROMPT_TOKENS,)).tolist(), temperature=0, ignore_eos=True)
    next(stream)
    events = json.loads(client.trace(STEPS, wait_s=120))["traceEvents"]
    stream.close()
    return float(statistics.median(event["dur"] for event in events if event["name"] == "layers")) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to put the checkpoint of 9 GB for the run")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name:
        read_bytes = least_bytes(write_checkpoint(Path(name)))
        with (
            Serving(name, settings=TOPOLOGIES["colocated"]) as serving,
            Client(serving.wait_until_ready().address) as client,
        ):
            turns = [(layers_s(client), Limits.measure().bytes_per_s) for _ in range(3)]
            memory_bytes = psutil.Process(client.status().workers[0].pid).memory_info().rss
    step_s, bandwidth = map(statistics.median, zip(*turns, strict=True))
    share = read_bytes / step_s / bandwidth
    print(
        f"The layers of a step read {read_bytes / 1e9:.2f} GB in {step_s * 1e3:.1f} ms: {share:.0%} of the limit at"
        f" {bandwidth / 1e9:.1f} GB/s. The worker has {memory_bytes / 2**30:.1f} GiB."
    )
    sys.exit(share < TARGET)


if __name__ == "__main__":
    main()
