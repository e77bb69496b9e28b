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
from typing import Any

import grpc
import psutil
import torch
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from huggingface_hub.constants import HF_HUB_CACHE
from torch import int32

from moesaic.cluster.machine.binding import Binding
from moesaic.cluster.machine.limits import usable_bytes, usable_cores
from moesaic.cluster.machine.numa import find_numa_nodes, worth_binding
from moesaic.cluster.runtime.actor_classes import WORKERS
from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.protos.contracts.placement import Placement
from moesaic.workers.exchange.idle_peer import start_idle_peer
from moesaic.workers.exchange.protocol.native import IS_BUILT
from moesaic.workers.exchange.protocol.terms import MAILBOXES, LinkEnd, LinkTerms
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.formats import ExpertFormat, Heads
from moesaic.workers.kernels.interface import Capture, ExpertTable, Kernels, Paging, StateSlots
from moesaic.workers.kernels.memory import allocate
from moesaic.workers.kernels.recurrent.reference import Recurrent
from moesaic.workers.kernels.recurrent.shapes import Recurrence
from moesaic.workers.models.services.experts_interface import run_call

_FORM = ExpertFormat(2048, 768)
_TOP_K = 4
_STREAMED_BYTES = 1 << 30  # more than any cache holds
_MANY_ROWS = 192
_CALLS_IN_A_LAYER = 9
_FILE_BYTES = 128 << 20
_READ_BYTES = 4 << 20
_TIME_S = 1.0  # for each measurement


def measure_host(dtype: str, kernel_set: str) -> tuple[int, dict[str, float]]:
    """This machine's memory in bytes, and the constants that can be measured on its cores, by their names.

    With several NUMA nodes it binds this process to the first, as a worker would be, and counts that one for all.
    """
    memory_bytes = usable_bytes()
    for module in ("ray", *(path.partition(":")[0] for path in WORKERS.values())):  # all that a worker imports
        importlib.import_module(module)
    own = psutil.Process().memory_info()
    process_bytes = own.rss - own.shared  # a node's workers have the libraries' pages in common
    if numa := worth_binding(find_numa_nodes(), usable_cores()):
        Binding(numa[:1])
    parts = len(numa) or 1
    kernels = load_kernels(kernel_set, getattr(torch, dtype), numa[0].cores if numa else usable_cores())
    bytes_per_s, flops_per_s = _matmul_rates(kernels, memory_bytes)
    return memory_bytes, {
        "cpu_process": process_bytes,
        "memory_rate": parts * bytes_per_s,
        "cpu_rate": parts * flops_per_s,
        "cpu_attention_rate": parts * _attention_rate(kernels),
        "cpu_recurrence_rate": parts * _recurrence_rate(kernels),
        "cpu_layer_s": _layer_s(kernels),
        "cpu_report_s": _report_s(),
        **{f"{link}_call_s": call_s for link, call_s in _message_costs(kernels, dtype).items()},
    }


def describe_machine() -> dict[str, Any]:
    """This machine's cores, disk and GPUs, by the keys of a hardware file."""
    folder = next(folder for folder in (Path(HF_HUB_CACHE), *Path(HF_HUB_CACHE).parents) if folder.is_dir())
    found = {"cores": usable_cores(), "disk": shutil.disk_usage(folder).total, "disk_rate": _disk_rate(folder)}
    if numa := worth_binding(find_numa_nodes(), usable_cores()):
        found |= {"cores": sum(node.cores for node in numa), "numa_nodes": len(numa)}
    if not torch.cuda.device_count():
        return found
    gpu = torch.cuda.get_device_properties(0)
    return {**found, "gpu": gpu.name, "gpus": torch.cuda.device_count(), "gpu_memory": gpu.total_memory}


def _mean_s(work: Callable[[int], object], prepare: Callable[[], object] = lambda: None) -> float:
    """The mean time of `work`, which gets the number of its turn. Slow turns count, except for the first."""
    times_s: list[float] = []
    ends_s = time.perf_counter() + _TIME_S
    while len(times_s) < 3 or time.perf_counter() < ends_s:
        prepare()
        started_s = time.perf_counter()
        work(len(times_s))
        times_s.append(time.perf_counter() - started_s)
    return statistics.mean(times_s[1:])


def _matmul_rates(kernels: Kernels, memory_bytes: int) -> tuple[float, float]:
    """Bytes a second for one row, and floating-point operations a second for many."""
    size = kernels.expert_bytes(_FORM)
    blobs = allocate((max(min(_STREAMED_BYTES, memory_bytes // 2) // (_TOP_K * size), 1), _TOP_K, size), torch.uint8)
    gate, up, down = torch.randn(3, _FORM.inner, _FORM.width).to(kernels.dtype) / 50
    kernels.pack_expert(_FORM, [gate, up, down.T.contiguous()], blobs[0, 0])
    blobs[:] = blobs[0, 0].clone()
    tables = [ExpertTable(own, torch.arange(_TOP_K, dtype=int32), _FORM) for own in blobs]

    def pass_s(count: int) -> float:
        rows = torch.randn(count, _FORM.width).to(kernels.dtype)
        ids = tables[0].slots.repeat(count, 1)
        out = rows.new_empty(count * _TOP_K, _FORM.width)
        return _mean_s(lambda turn: kernels.experts(rows, ids, tables[turn % len(tables)], out))

    return _TOP_K * size / pass_s(1), 6 * _MANY_ROWS * _TOP_K * _FORM.width * _FORM.inner / pass_s(_MANY_ROWS)


def _attention_rate(kernels: Kernels) -> float:
    heads = Heads(8, 2, 128)
    blocks = torch.arange(blocks_for(512), dtype=int32)
    positions = torch.arange(512, dtype=int32)
    cache = allocate((len(blocks), *kernels.block_shape(heads)), kernels.dtype).uniform_(-1, 1)
    paging = Paging(positions, positions, torch.tensor([0, len(positions)], dtype=int32), blocks[:1], blocks[None])
    queries = torch.randn(len(positions), heads.query_heads * heads.dim).to(kernels.dtype)
    flops = 4 * int((positions + 1).sum()) * queries.shape[1]
    return flops / _mean_s(lambda turn: kernels.attend(queries, heads, 0.1, paging, cache))


def _recurrence_rate(kernels: Kernels) -> float:
    """Of the delta rule, which takes 7 operations for each element of a state."""
    shape = Recurrence(heads=8, groups=4, key_dim=128, value_dim=128, is_delta_rule=True)
    operations = kernels.extension(Recurrent)
    states = allocate((1, *operations.state_shape(shape)), torch.float32)
    positions = torch.arange(128, dtype=int32)
    zeros = torch.zeros_like(positions)
    starts = torch.tensor([0, len(positions)], dtype=int32)
    paging = Paging(positions, positions, starts, zeros[:1], zeros[None], StateSlots(zeros - 1, zeros, zeros))
    channels = torch.empty(len(positions), shape.channels)
    rates = torch.randn(len(positions), shape.rates)
    constants = torch.rand(3, shape.heads)
    pass_s = _mean_s(lambda turn: operations.recur(channels, rates, shape, constants, paging, states), channels.normal_)
    return 7 * len(positions) * shape.values * shape.key_dim / pass_s


def _layer_s(kernels: Kernels) -> float:
    matrix = kernels.pack(torch.ones(256, 64, dtype=kernels.dtype))
    rows = torch.ones(1, 64, dtype=kernels.dtype)
    return _CALLS_IN_A_LAYER * _mean_s(lambda turn: kernels.linear(rows, matrix))


def _message_costs(kernels: Kernels, dtype: str) -> dict[str, float]:
    """By the kind of link."""
    host_driven_s = _message_s(kernels, dtype, "gloo")
    mailboxes = {link: _message_s(kernels, dtype, link) if IS_BUILT else host_driven_s for link in MAILBOXES}
    return mailboxes | {"gloo": host_driven_s}


def _message_s(kernels: Kernels, dtype: str, link: str) -> float:
    """One row's call to a peer that computes nothing. It is recorded if a decode step would record it."""
    end = LinkEnd(LinkTerms("", dtype, 1, 1, _FORM.width, 1), (link,), timeout_s=30)
    inputs = torch.ones(1, _FORM.width, dtype=kernels.dtype), torch.zeros(1, 1, dtype=int32), torch.ones(1, 1)
    placement = Placement(1, ((("e",),),))
    with (
        contextlib.closing(start_idle_peer("127.0.0.1", end)) as server,
        contextlib.closing(RemoteExperts({"e": server.address}, placement, end, kernels, 1)) as experts,
    ):
        if not (experts.is_recordable and isinstance(kernels, Capture)):
            return _mean_s(lambda turn: run_call(experts.dispatch(0, *inputs)))
        kernels.begin()
        run_call(experts.dispatch(0, *inputs))
        replay = kernels.end()
        return _mean_s(lambda turn: replay())


def _report_s() -> float:
    """Two gRPC calls, to the router and on to the client. A step leaves the caches cold, which slows them a lot."""
    memory = torch.ones(32 << 20)  # summing it empties the caches
    with ThreadPoolExecutor(1) as threads:
        server = grpc.server(threads)
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                check = health_pb2_grpc.HealthStub(channel).Check  # type: ignore[attr-defined]
                return 2 * _mean_s(lambda turn: check(health_pb2.HealthCheckRequest()), memory.sum)
        finally:
            server.stop(None).wait()


def _disk_rate(folder: Path) -> float | None:
    """None where nothing can be written, or read directly."""
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(os.urandom(_READ_BYTES) * (_FILE_BYTES // _READ_BYTES))
        file.flush()
        os.fsync(file.fileno())
        descriptor = os.open(file.name, os.O_RDONLY | os.O_DIRECT)
        with os.fdopen(descriptor, "rb", 0), ThreadPoolExecutor(4) as threads:

            def read(offset: int) -> int:
                return os.preadv(descriptor, [mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE)], offset)

            started_s = time.perf_counter()
            return sum(threads.map(read, range(0, _FILE_BYTES, _READ_BYTES))) / (time.perf_counter() - started_s)
    return None
