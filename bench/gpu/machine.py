"""Prints the GPUs and the versions as JSON. It is a process of its own, so that the runner holds nothing on a GPU."""

import json
import platform
from importlib import metadata
from typing import Any

import torch
import torch.cuda.nccl


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_machine() -> dict[str, Any]:
    gpus = [
        {"name": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "memory_bytes": gpu.total_memory}
        for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    ]
    versions = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    versions |= {package: _version(package) for package in ("triton", "transformers")}
    nccl: Any = torch.cuda.nccl
    versions["nccl"] = ".".join(map(str, nccl.version())) if gpus else None
    return {"gpus": gpus, "versions": versions}


if __name__ == "__main__":
    print(json.dumps(describe_machine()))
