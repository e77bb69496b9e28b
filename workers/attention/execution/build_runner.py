"""Putting a runner together for its device, with a KV cache that fits."""

from collections.abc import Callable
from dataclasses import replace

import torch

from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES, AttentionSettings
from moesaic.protos.errors import ConfigError
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.process.silence import note_progress
from moesaic.protos.wording import counted
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.execution.cuda_graphs import StepGraphs
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.micro_batches import MicroBatchPolicy
from moesaic.workers.attention.execution.recorded_decode import (
    COLOCATED_RECORDED_ROWS,
    SPLIT_RECORDED_ROWS,
    RecordedDecode,
)
from moesaic.workers.attention.execution.run_ahead import RunAheadRunner
from moesaic.workers.attention.execution.runner import LOGIT_ROWS, ModelRunner
from moesaic.workers.attention.sampling.cpu import sample_on_host
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import StepPlan
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.footprint import gpu_kv_budget, sibling_bytes, table_rows
from moesaic.workers.kernels.interface import Capture, DeviceKernels
from moesaic.workers.kernels.streams import CudaCapture
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.layers.cache_spec import CacheLimits, total_bytes
from moesaic.workers.models.services.experts_interface import Experts


def build_runner(
    decoder: Decoder,
    experts: Experts,
    settings: AttentionSettings,
    timeline: Timeline | None = None,
    on_launch: Callable[[], None] = lambda: None,
    companion_block_bytes: int = 0,
) -> ModelRunner:
    """Build the runner. Open the links first, since on a GPU the KV cache takes the memory that they leave.

    Its budget leaves room for what `build_companion` will add to each block.
    """
    on_gpu = decoder.kernels.device.type == "cuda"
    max_running = table_rows(settings.max_running, settings.max_jobs, settings.max_batch_tokens)
    micro_batches: int | MicroBatchPolicy = 1
    most_parts = 1
    if not isinstance(experts, LocalExperts):
        micro_batches = settings.micro_batches or MicroBatchPolicy(MAX_MICRO_BATCHES, settings.shares_cores)
        most_parts = settings.micro_batches or MAX_MICRO_BATCHES
    # Local experts do not keep micro-batches in the same layer, which layers that stream would need.
    elif decoder.spec.memory_tables and settings.micro_batches and not decoder.weight_pauses:
        micro_batches = most_parts = settings.micro_batches
    budget_bytes = settings.kv_cache_bytes
    if on_gpu:
        budget_bytes = _gpu_kv_budget(decoder, experts, settings, max_running, most_parts)
    limits = CacheLimits(max_running, settings.max_model_len, settings.max_batch_tokens)
    block_bytes = KvCache.block_bytes(decoder, settings.routed_experts)
    block_bytes[0] += companion_block_bytes
    blocks = decoder.spec.cache.divide(budget_bytes, block_bytes, limits)
    if not blocks:
        raise ConfigError(
            f"attention.kv_cache of {counted(budget_bytes, 'byte')} holds less than one block of tokens and any states"
        )
    cache = KvCache(decoder, blocks, max_running, settings.routed_experts)
    recorded = _recordings(decoder, cache, experts, settings, most_parts)
    unrecorded = experts.counting() if isinstance(experts, LocalExperts) else experts
    forward = ForwardRunner(decoder, cache, unrecorded, recorded, micro_batches, timeline, on_launch)
    on_device = isinstance(decoder.kernels, DeviceKernels)
    return RunAheadRunner(forward) if on_device else ModelRunner(forward, sample_on_host)


def build_companion(decoder: Decoder, experts: Experts, cache: KvCache, settings: AttentionSettings) -> ForwardRunner:
    """Build the runner of a drafting model, which shares the blocks of `cache`. Only its decoding gets graphs."""
    shared = cache.shared_with(decoder)
    decoding = replace(settings, max_batch_tokens=min(settings.max_batch_tokens, cache.max_running))
    return ForwardRunner(decoder, shared, experts, _recordings(decoder, shared, experts, decoding, 1))


def _recordings(
    decoder: Decoder, cache: KvCache, experts: Experts, settings: AttentionSettings, most_parts: int
) -> RecordedDecode | StepGraphs | None:
    if isinstance(decoder.kernels, DeviceKernels) and settings.cuda_graphs:
        return StepGraphs(decoder, cache, experts, settings.max_batch_tokens, most_parts, CudaCapture)
    if isinstance(decoder.kernels, Capture):
        most_rows = COLOCATED_RECORDED_ROWS if isinstance(experts, LocalExperts) else SPLIT_RECORDED_ROWS
        return RecordedDecode(decoder, cache, experts, most_rows, decoder.kernels)
    return None


def _gpu_kv_budget(
    decoder: Decoder, experts: Experts, settings: AttentionSettings, max_running: int, most_parts: int
) -> int:
    """Runs the largest step and the smallest, which compiles the kernels, and records the largest graphs. The memory
    that is free while torch holds all that they took is really free.
    """
    cache = KvCache(decoder, 1, max_running, settings.routed_experts)
    runner = RunAheadRunner(ForwardRunner(decoder, cache, experts))
    plans = [
        largest_plan(own, max_running, decoder.spec.vocab_size)
        for own in (replace(settings, max_batch_tokens=1), settings)
    ]
    runner.run(plans[0])
    note_progress()
    graphs = None
    if settings.cuda_graphs:
        graphs = StepGraphs(decoder, cache, experts, settings.max_batch_tokens, most_parts, CudaCapture, True)
    runner.run(plans[1])
    dtype = str(decoder.kernels.dtype).removeprefix("torch.")
    for_siblings = sibling_bytes(decoder.spec, dtype, "cuda", settings.split, settings.max_batch_tokens)
    free_bytes = torch.cuda.mem_get_info()[0] - for_siblings
    del graphs, runner
    torch.cuda.empty_cache()
    note_progress()
    return gpu_kv_budget(settings, free_bytes, total_bytes(decoder.spec.cache.sequence_blocks(1), decoder.block_bytes))


def largest_plan(settings: AttentionSettings, max_running: int, vocab_size: int) -> StepPlan:
    """A full step with the costliest sampling. It fills no table, so all its tokens use the cache's first block."""
    sequences = min(LOGIT_ROWS, settings.max_batch_tokens, max_running)
    length = min(-(-settings.max_batch_tokens // sequences), settings.max_model_len)
    sampling = Sampling(max_tokens=1, temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=1)
    plan = StepPlan()
    for start in range(0, min(settings.max_batch_tokens, sequences * length), length):
        tokens = range(start, min(start + length, settings.max_batch_tokens))
        sequence = Sequence(Job(prompt=[token % vocab_size for token in tokens], sampling=sampling))
        sequence.id = len(plan.chunks)
        sequence.introduce(plan)
        sequence.add_chunk(plan, sequence.length)
    return plan
