"""Putting a runner together for its device, with a KV cache that fits."""

import torch

from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.protos.contracts.settings import MAX_MICRO_BATCHES, AttentionSettings
from moesaic.protos.errors import ConfigError
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.process.progress import note_progress
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.execution.cuda_graphs import CudaCapture, DecodeGraphs
from moesaic.workers.attention.execution.forward import Pipeline
from moesaic.workers.attention.execution.micro_batches import MicroBatchPolicy
from moesaic.workers.attention.execution.recorded_decode import CPU_RECORDED_ROWS, RecordedDecode
from moesaic.workers.attention.execution.runner import LOGIT_ROWS, ModelRunner
from moesaic.workers.attention.sampling.cpu import sample_on_host
from moesaic.workers.attention.sampling.gpu import sample_on_device
from moesaic.workers.attention.scheduling.sequence import Chunk, Sequence
from moesaic.workers.exchange.timeline import Timeline
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.kernels.interface import Capture
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.layers.experts_interface import Experts

_GPU_HEADROOM_BYTES = 2 << 30  # for the graphs, and for fragmentation
_GRAPHED_MICRO_BATCHES = 2


def assemble_runner(
    decoder: Decoder, experts: Experts, settings: AttentionSettings, timeline: Timeline | None = None
) -> tuple[ModelRunner, int]:
    """The runner, and its number of KV blocks. Links must be open by now, since they take GPU memory too."""
    on_gpu, budget_bytes = decoder.kernels.device.type == "cuda", settings.kv_cache_bytes
    if on_gpu:
        _rehearse(decoder, experts, settings)
        left_bytes = max(torch.cuda.mem_get_info()[0] - _GPU_HEADROOM_BYTES, 0)
        if settings.kv_cache_may_shrink and left_bytes >= decoder.block_bytes:
            budget_bytes = min(budget_bytes, left_bytes)
        elif budget_bytes > left_bytes:
            raise ConfigError(
                f"the GPU has {left_bytes >> 20:,} MiB left, too little for the KV cache: lower attention.kv_cache,"
                " attention.max_batch_tokens or experts.hbm"
            )
    if (blocks := budget_bytes // decoder.block_bytes) <= decoder.spec.cache.reserved_blocks:
        raise ConfigError(f"attention.kv_cache of {budget_bytes:,} bytes holds less than one block of tokens")
    cache = decoder.new_cache(blocks)
    recorded: list[RecordedDecode] = []
    most_rows = min(settings.max_running, settings.max_batch_tokens)
    micro_batches: int | MicroBatchPolicy = 1
    if not isinstance(experts, LocalExperts):
        micro_batches = settings.micro_batches or MicroBatchPolicy(MAX_MICRO_BATCHES, settings.shares_cores)
    if on_gpu and settings.cuda_graphs:
        for index in range(1 if micro_batches == 1 else _GRAPHED_MICRO_BATCHES):
            recorded.append(DecodeGraphs(decoder, cache, experts, -(-most_rows // (index + 1)), CudaCapture()))
    elif isinstance(decoder.kernels, Capture):
        recorded.append(RecordedDecode(decoder, cache, experts, CPU_RECORDED_ROWS, decoder.kernels))
    unrecorded = experts.counting() if isinstance(experts, LocalExperts) else experts
    pipeline = Pipeline(decoder, cache, unrecorded, recorded, micro_batches, timeline)
    return ModelRunner(pipeline, sample_on_device if on_gpu else sample_on_host), blocks


def _rehearse(decoder: Decoder, experts: Experts, settings: AttentionSettings) -> None:
    """Run the largest step, with the dearest sampling. That compiles the kernels, and leaves torch's allocator
    holding what a step can need, so that the memory then free is really free.
    """
    sequences = min(LOGIT_ROWS, settings.max_batch_tokens)
    length = min(-(-settings.max_batch_tokens // sequences), settings.max_model_len)
    sampling = Sampling(max_tokens=1, temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=1)
    chunks = []
    for start in range(0, min(settings.max_batch_tokens, sequences * length), length):
        tokens = range(start, min(start + length, settings.max_batch_tokens))
        sequence = Sequence(Job(prompt=[token % decoder.spec.vocab_size for token in tokens], sampling=sampling))
        sequence.blocks = [0] * blocks_for(length)
        sequence.window_blocks = sequence.blocks if decoder.spec.cache.reserved_blocks else []
        chunks.append(Chunk(sequence, 0, len(tokens)))
    ModelRunner(Pipeline(decoder, decoder.new_cache(1), experts), sample_on_device).run(chunks)
    note_progress()
