"""Microbenchmarks of this machine: Moesaic's own kernels and links, on shapes that belong to no model."""

import contextlib
import importlib
import mmap
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil
import torch
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from huggingface_hub.constants import HF_HUB_CACHE
from torch import int32

from moesaic.cluster.machine.cores import usable_cores
from moesaic.cluster.machine.memory import usable_bytes
from moesaic.cluster.planning.hardware import Device
from moesaic.cluster.runtime.actor_classes import WORKERS
from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.protos.contracts.placement import Placement
from moesaic.workers.exchange.callee import LinkServer
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.exchange.terms import LinkEnd, LinkTerms
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.formats import ExpertFormat, Heads
from moesaic.workers.kernels.interface import ExpertTable, Kernels, Paging
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.models.layers.experts_interface import run_call

_FORM, _TOP_K, _HEADS = ExpertFormat(2048, 768), 4, Heads(8, 2, 128)
_STREAMED_BYTES = 1 << 30  # more than any cache holds
_MANY_ROWS, _CALLS_IN_A_LAYER = 192, 9
_DISK_BYTES, _READ_BYTES = 128 << 20, 4 << 20
_CACHE_BYTES, _HOPS = 128 << 20, 2  # from a worker to the router, and on to the client
_TIME_S = 1.0  # for each measurement


class Machine(NamedTuple):
    cores: int
    host: Device
    process_bytes: int
    disk_bytes: int
    disk_bytes_per_s: float | None
    gpus: int
    gpu: str
    gpu_memory_bytes: int


def measure_machine(dtype: str, kernel_set: str) -> Machine:
    cores, memory_bytes = usable_cores(), usable_bytes()
    for module in ("ray", *(path.partition(":")[0] for path in WORKERS.values())):  # all that a worker has
        importlib.import_module(module)
    process_bytes = psutil.Process().memory_info().rss
    kernels = load_kernels(kernel_set, getattr(torch, dtype), cores)
    rates = *_product_rates(kernels, memory_bytes), _attention_rate(kernels)
    host = Device(memory_bytes, *rates, _layer_s(kernels), _message_s(kernels, dtype), _report_s())
    folder = next(folder for folder in (Path(HF_HUB_CACHE), *Path(HF_HUB_CACHE).parents) if folder.is_dir())
    gpu = torch.cuda.get_device_properties(0) if (gpus := torch.cuda.device_count()) else None
    disk = shutil.disk_usage(folder).total, _disk_rate(folder)
    return Machine(cores, host, process_bytes, *disk, gpus, gpu.name if gpu else "", gpu.total_memory if gpu else 0)


def _mean_s(work: Callable[[int], object], prepare: Callable[[], object] = lambda: None) -> float:
    """`work` is given the number of its turn, and the first does not count. Slow turns do, as in a server."""
    times_s: list[float] = []
    ends_s = time.perf_counter() + _TIME_S
    while len(times_s) < 3 or time.perf_counter() < ends_s:
        prepare()
        started_s = time.perf_counter()
        work(len(times_s))
        times_s.append(time.perf_counter() - started_s)
    return statistics.mean(times_s[1:])


def _product_rates(kernels: Kernels, memory_bytes: int) -> tuple[float, float]:
    size, width, inner = kernels.expert_bytes(_FORM), _FORM.width, _FORM.inner
    blobs = allocate((max(min(_STREAMED_BYTES, memory_bytes // 2) // (_TOP_K * size), 1), _TOP_K, size), torch.uint8)
    gate, up, down = torch.randn(3, inner, width).to(kernels.dtype) / 50
    kernels.pack_expert(_FORM, [gate, up, down.T.contiguous()], blobs[0, 0])
    blobs[:] = blobs[0, 0].clone()
    tables = [ExpertTable(own, torch.arange(_TOP_K, dtype=int32), _FORM) for own in blobs]

    def pass_s(count: int) -> float:
        rows, ids = torch.randn(count, width).to(kernels.dtype), tables[0].slots.repeat(count, 1)
        out = rows.new_empty(count * _TOP_K, width)
        return _mean_s(lambda turn: kernels.experts(rows, ids, tables[turn % len(tables)], out))

    return _TOP_K * size / pass_s(1), 6 * _MANY_ROWS * _TOP_K * width * inner / pass_s(_MANY_ROWS)


def _attention_rate(kernels: Kernels) -> float:
    blocks, positions = torch.arange(blocks_for(512), dtype=int32), torch.arange(512, dtype=int32)
    cache = allocate((len(blocks), *kernels.block_shape(_HEADS)), kernels.dtype).uniform_(-1, 1)
    paging = Paging(positions, positions, torch.tensor([0, len(positions)], dtype=int32), blocks[:1], blocks[None])
    queries = torch.randn(len(positions), _HEADS.query_heads * _HEADS.dim).to(kernels.dtype)
    flops = 4 * int((positions + 1).sum()) * queries.shape[1]
    return flops / _mean_s(lambda turn: kernels.attend(queries, _HEADS, 0.1, paging, cache))


def _layer_s(kernels: Kernels) -> float:
    matrix, rows = kernels.pack(torch.ones(256, 64, dtype=kernels.dtype)), torch.ones(1, 64, dtype=kernels.dtype)
    return _CALLS_IN_A_LAYER * _mean_s(lambda turn: kernels.linear(rows, matrix))


def _message_s(kernels: Kernels, dtype: str) -> float:
    end = LinkEnd(LinkTerms("", dtype, 1, _FORM.width, 1), ("shm",), timeout_s=30)
    rows, ids = torch.ones(1, _FORM.width, dtype=kernels.dtype), torch.zeros(1, 1, dtype=int32)
    with (
        contextlib.closing(LinkServer("127.0.0.1", end, lambda *call: (0, 0))) as server,
        contextlib.closing(
            RemoteExperts({"e": server.address}, Placement(1, ((("e",),),)), end, kernels, 1)
        ) as experts,
    ):
        return _mean_s(lambda turn: run_call(experts.dispatch(0, rows, ids, torch.ones(1, 1))))


def _report_s() -> float:
    """gRPC calls with cold caches, as a step leaves them. They then take several times as long."""
    with ThreadPoolExecutor(1) as threads:
        server, memory = grpc.server(threads), torch.ones(_CACHE_BYTES // 4)
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
                return _HOPS * _mean_s(lambda turn: check(health_pb2.HealthCheckRequest()), memory.sum)
        finally:
            server.stop(None).wait()


def _disk_rate(folder: Path) -> float | None:
    """None where nothing can be written, or read directly."""
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(os.urandom(_READ_BYTES) * (_DISK_BYTES // _READ_BYTES))
        file.flush()
        os.fsync(file.fileno())
        with (
            os.fdopen(os.open(file.name, os.O_RDONLY | os.O_DIRECT), "rb", 0) as direct,
            ThreadPoolExecutor(4) as threads,
        ):

            def read(offset: int) -> int:
                return os.preadv(direct.fileno(), [mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE)], offset)

            started_s = time.perf_counter()
            return sum(threads.map(read, range(0, _DISK_BYTES, _READ_BYTES))) / (time.perf_counter() - started_s)
    return None
