"""What every kind of worker does with its device: opening it, measuring it, and explaining a lack of memory."""

import contextlib
from collections.abc import Iterator

import torch

from moesaic.protos.admin_pb2 import GpuStatus, WorkerStatus
from moesaic.protos.contracts.checkpoint_files import check_digests
from moesaic.protos.contracts.settings import WorkerSettings
from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.exchange.transports.nccl_environment import prepare_nccl
from moesaic.workers.kernel_choice import load_gpu_kernels, load_kernels
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.model import Model, open_model


def open_served_model(settings: WorkerSettings) -> Model:
    """Raises `CheckpointError` if this node's checkpoint differs from the one that the controller saw."""
    model = open_model(settings.folder)
    check_digests(settings.folder, model.digests, settings.digests or model.digests)
    if model.fingerprint != settings.fingerprint:
        raise CheckpointError(
            f"{settings.folder} on {settings.host} is not the checkpoint that the cluster serves"
            f" (fingerprint {model.fingerprint}, not {settings.fingerprint})"
        )
    return model


def open_model_and_kernels(settings: WorkerSettings) -> tuple[Model, Kernels]:
    model = open_served_model(settings)
    dtype = getattr(torch, settings.dtype)
    activations = model.activations.choose(settings.activations, settings.device, settings.dtype)
    if settings.device == "cuda":
        prepare_nccl(settings.host, settings.roce)
        return model, load_gpu_kernels(dtype, activations)
    return model, load_kernels(settings.kernels, dtype, settings.threads, activations)


@contextlib.contextmanager
def explain_gpu_oom() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"its weights and buffers do not fit the GPU's {torch.cuda.mem_get_info()[1] >> 20:,} MiB: lower"
            " experts.hbm or attention.max_batch_tokens, or add expert workers"
        ) from None


def measure_device(device: torch.device) -> WorkerStatus:
    if device.type != "cuda":
        return WorkerStatus()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    gpu = GpuStatus(memory_used_bytes=total_bytes - free_bytes, memory_total_bytes=total_bytes)
    with contextlib.suppress(Exception):  # NVML may be absent, and has no figure for a partitioned GPU
        gpu.utilization = torch.cuda.utilization(device) / 100
    return WorkerStatus(gpu=gpu)
