"""Serves a generated checkpoint with over 10 GB of experts under a budget of 1 GiB."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from bench.tiers import OVERHEAD_BYTES, Result
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.checkpoint.read_tensors import read_tensor
from moesaic.workers.models.model import open_model
from moesaic.workers.quantization.writer import ShardWriter

COPIES, BUDGET_BYTES, TOKENS = 5, 1 << 30, 16


def write_checkpoint(folder: Path) -> int:
    """Granite, with five times the experts and random gates. Returns the experts' bytes."""
    source, writer, size_bytes = fetch_model(DEFAULT_MODEL).folder, ShardWriter(folder), 0
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    for extent in Checkpoint(source):
        tensor = read_tensor(extent, torch.bfloat16)
        if "block_sparse_moe" in extent.name:
            tensor = torch.cat([tensor] * COPIES)
            size_bytes += tensor.nbytes * (tensor.ndim == 3)
        writer.add({extent.name: tensor.normal_(std=0.02) if "router" in extent.name else tensor})
    writer.finish()
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"num_local_experts": COPIES * config["num_local_experts"]})
    )
    return size_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to put the checkpoint and its packed experts; it must be on a disk")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        size_bytes = write_checkpoint(Path(folder))
        settings: dict[str, object] = {"experts.workers": 1, "experts.dram": BUDGET_BYTES}
        result = Result.of(open_model(Path(folder)), settings, list(range(900, 932)), TOKENS, Path(folder))
    print(
        f"{size_bytes / 1e9:.1f} GB of experts: {1 / result.decode_s:.2f} tokens/s, and the expert worker's peak is"
        f" {result.peak_bytes >> 20:,} MiB"
    )
    sys.exit(result.peak_bytes > BUDGET_BYTES + OVERHEAD_BYTES)


if __name__ == "__main__":
    main()
