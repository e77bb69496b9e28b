"""The dense families: against transformers, and the same bits however they are run."""

import random

import pytest
import torch

from bench.harness.bare_workers import new_job
from bench.harness.device import ON_GPU, device_kernels
from moesaic.workers.attention.execution.cuda_graphs import StepGraphs
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.run_ahead import RunAheadRunner
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.kernel_choice import available_kernels, load_kernels
from moesaic.workers.kernels.streams import CudaCapture
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.model import open_model
from tests.support.accuracy import assert_matches_transformers
from tests.support.capture import CapturedKernels, SimulatedCapture
from tests.support.checkpoints import reference_logprobs
from tests.support.clusters import bits, start_cluster
from tests.support.dense import write_dense
from tests.support.exactness import REQUESTS, one_by_one
from tests.support.runners import BLOCKS, MAX_RUNNING, assemble, scored_tokens
from tests.support.triton import triton_kernels

BIASED = {"attention_bias": True, "mlp_bias": True}
WINDOWED = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {}),
        ("llama", BIASED | {"tie_word_embeddings": True, "head_dim": 16}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3", WINDOWED | {"attention_bias": True}),
    ],
    ids=["llama", "tied llama with biases", "tied qwen3", "qwen3 with windows and biases"],
)
def test_prefill_and_decode_match(tmp_path, model_type, changes):
    assert_matches_transformers(write_dense(tmp_path, model_type, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", available_kernels())
def test_every_kernel_set_matches_with_an_mlp_as_wide_as_the_largest_llamas(tmp_path, kernels):
    folder = write_dense(tmp_path, intermediate_size=53_248, num_hidden_layers=1, **BIASED)
    assert_matches_transformers(folder, {"kernels": kernels})


@pytest.mark.slow
def test_triton_matches(tmp_path):
    model = open_model(write_dense(tmp_path, num_hidden_layers=2, **BIASED))
    prompt = random.Random(0).choices(range(271), k=19)
    job = new_job(prompt, max_tokens=3, logprobs=0, prompt_logprobs=0)
    [entries] = scored_tokens(assemble(model, triton_kernels(torch.float32)), [job])
    [expected] = reference_logprobs(model.folder, [[prompt[0], *(entry.token_id for entry in entries[:-1])]])
    assert max(abs(entry.logprob - row[entry.token_id]) for entry, row in zip(entries, expected, strict=True)) < 1e-4


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_the_bits_are_the_same_batched_chunked_cached_and_preempted(tmp_path, model_type):
    folder = write_dense(tmp_path, model_type, torch.bfloat16)
    requests = REQUESTS[:6]
    alone = one_by_one(folder, requests)
    with start_cluster(folder, {"attention.workers": 2, "attention.max_batch_tokens": 23}) as cluster:
        cold, warm = cluster.generate_all(requests), cluster.generate_all(requests)
        assert list(map(bits, cold)) == list(map(bits, warm)) == alone
        assert any(reply.usage.cached_tokens for reply in warm)
        roomy = choices(cluster)
    [block_bytes] = Decoder(open_model(folder), load_kernels("auto", torch.bfloat16, 1), 16).block_bytes
    with start_cluster(folder, {"attention.kv_cache": 10 * block_bytes, "attention.prefix_cache": False}) as cluster:
        assert choices(cluster) == roomy
        assert cluster.metric("num_preemptions_total") > 0


def choices(cluster):
    """Five answers that start in one block each and grow to three."""
    options = {"n": 5, "seed": 1, "max_tokens": 28, "ignore_eos": True, "logprobs": 2}
    replies = list(cluster.client.stream(list(range(2, 18)), **options))
    return [[entry for reply in replies if reply.index == index for entry in reply.logprobs] for index in range(5)]


def test_graphs_change_no_bit(tmp_path):
    model = open_model(write_dense(tmp_path))
    plain = device_kernels(torch.bfloat16)
    kernels = plain if ON_GPU else CapturedKernels(plain)
    decoder, experts = Decoder(model, kernels, model.spec.max_positions), LocalExperts(model, kernels, 45)
    cache = KvCache(decoder, BLOCKS, MAX_RUNNING)
    graphs = StepGraphs(decoder, cache, experts, 45, 1, CudaCapture if ON_GPU else SimulatedCapture)
    for [layer] in cache.layers:  # a simulated capture runs a CPU's kernels, on whatever their inputs hold
        layer.zero_()
    launches = []
    launch = graphs.launch
    graphs.launch = lambda batch, *rest: launches.append(batch.size) or launch(batch, *rest)
    jobs = [new_job(list(range(count, 2 * count)), max_tokens=3 + count % 7, logprobs=2) for count in (1, 15, 40, 110)]
    graphed = scored_tokens(RunAheadRunner(ForwardRunner(decoder, cache, experts, graphs)), jobs, 45)
    assert graphed == scored_tokens(assemble(model, plain), jobs)
    assert sum(launches) == sum(len(job.prompt) + job.sampling.max_tokens - 1 for job in jobs)
