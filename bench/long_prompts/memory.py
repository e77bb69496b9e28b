"""Prompts of up to 128,000 tokens on a tiny model, split and unsplit, and the memory that its workers take for them."""

import random
import re
import tempfile
from pathlib import Path

from bench.chaos.tiny import write_tiny_granite
from bench.long_prompts.clusters import check_same, cluster, timed_tokens
from moesaic.router.client import Client

LENGTHS = (32_000, 64_000, 128_000)
MOST_GROWTH = 1.25  # of the memory for a token, from the shortest prompt to the longest
_TINY = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 1 << 17}


def measure(_: Path, __: int) -> list[str]:
    """Without the prefix cache, each prompt reuses the blocks of the one before."""
    misses = []
    answers = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_tiny_granite(Path(temporary, "model"), **_TINY)
        for split in (1, 2):
            settings = {"attention.workers": split, "attention.split": split, "attention.prefix_cache": False}
            with cluster(folder, settings | {"attention.threads": 2 // split}) as client:
                before_bytes = _peak_bytes(client)
                token_bytes = []
                for length in LENGTHS:
                    times, scores = timed_tokens(client, random.Random(length).choices(range(1000), k=length), 8)
                    token_bytes.append((_peak_bytes(client) - before_bytes) / length)
                    answers.append(scores)
                    shown = f"{token_bytes[-1] * length / 2**20:.0f} MiB, or {token_bytes[-1]:.0f} bytes a token"
                    print(f"  split={split}: {length:,} tokens take {times[0]:.1f} s and {shown}", flush=True)
            if token_bytes[-1] > MOST_GROWTH * token_bytes[0]:
                misses.append(f"with split={split}, memory grows faster than the prompt")
    check_same(answers[: len(LENGTHS)], answers[len(LENGTHS) :])
    print("memory: split and unsplit answers have the same bits", flush=True)
    return misses


def _peak_bytes(client: Client) -> int:
    """Of all workers together."""
    texts = [Path(f"/proc/{worker.pid}/status").read_text() for worker in client.status().workers]
    return sum(int(kibibytes) << 10 for text in texts for kibibytes in re.findall(r"VmHWM:\s+(\d+)", text))
