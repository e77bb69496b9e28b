"""The families with sparse attention give the same bits in any company, on any topology, and whatever goes wrong."""

import functools
import random
import signal
import subprocess
import sys

import pytest
import torch

from bench.harness.bare_workers import new_job
from bench.harness.device import ON_GPU, device_kernels
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.process.network import Address
from moesaic.workers.attention.execution.cuda_graphs import StepGraphs
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.execution.run_ahead import RunAheadRunner
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.kernels.streams import CudaCapture
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.model import describe_model, open_model
from tests.support.capture import CapturedKernels, SimulatedCapture, simulate_graphs
from tests.support.clusters import LOOPBACK, bits, place, start_cluster
from tests.support.exactness import one_by_one
from tests.support.runners import BLOCKS, MAX_RUNNING, assemble, scored_tokens
from tests.support.triton import triton_kernels
from tests.workers.models.deepseek.checkpoints import SPARSE, write_sparse

HALF = {"dtype": "bfloat16"}
_random = random.Random(0)
_SHARED = _random.choices(range(271), k=150)
# They share prefixes that end inside groups and windows. Some answers end a group of 128.
PROMPTS = [
    _SHARED[:shared] + _random.choices(range(271), k=own)
    for shared, own in [(150, 95), (0, 1), (70, 45), (135, 3), (20, 9), (150, 20)]
]
REQUESTS = [(prompt, {"max_tokens": 20, "ignore_eos": True, "logprobs": 3, "seed": 3}) for prompt in PROMPTS]
# GLM has every part that DeepSeek-V3.2 has.
FAMILIES = [pytest.param(own, marks=[pytest.mark.slow] if own == "deepseek_v32" else []) for own in SPARSE]
pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def alone(published):
    return functools.cache(lambda family: one_by_one(published(family), REQUESTS, HALF))


def jobs_of(prompts, answer_tokens=20):
    return [new_job(prompt, max_tokens=answer_tokens, temperature=1, seed=3, logprobs=3) for prompt in prompts]


@pytest.mark.parametrize(
    "settings",
    [
        {"experts.workers": 3, "experts.dram": "100KiB", "attention.max_batch_tokens": 37, "exchange.micro_batches": 3},
        pytest.param({"experts.workers": 2, "exchange.micro_batches": 2}, marks=pytest.mark.slow),
        pytest.param({"attention.threads": 3}, marks=pytest.mark.slow),
    ],
    ids=["three workers with tiers, in chunks and micro-batches", "recorded micro-batches", "colocated"],
)
def test_a_batch_with_a_cold_and_a_warm_cache(published, alone, family, settings, cache_home):
    with start_cluster(published(family), HALF | settings) as cluster:
        cold, warm = cluster.generate_all(REQUESTS), cluster.generate_all(REQUESTS)
        branch = cluster.client.generate(PROMPTS[3], **REQUESTS[3][1])
    assert max(reply.usage.cached_tokens for reply in warm) == 240
    assert branch.usage.cached_tokens == 128
    assert list(map(bits, cold)) == list(map(bits, warm)) == alone(family)
    assert bits(branch) == alone(family)[3]


def test_a_position_has_the_same_bits_decoded_and_prefilled(published, family):
    runner = assemble(open_model(published(family)), device_kernels(torch.bfloat16))
    [decoded] = scored_tokens(runner, jobs_of(PROMPTS[:1]))
    replay = new_job(PROMPTS[0] + [entry.token_id for entry in decoded], max_tokens=1, logprobs=0, prompt_logprobs=3)
    assert scored_tokens(runner, [replay])[0][-len(decoded) - 1 : -1] == decoded


def test_across_preemptions(published, family, monkeypatch):
    model, jobs, plans = open_model(published(family)), jobs_of([own[-30:] for own in PROMPTS], 110), []
    runner = assemble(model, device_kernels(torch.bfloat16))
    expected = scored_tokens(runner, jobs)
    runner.forward.cache.blocks[0] = 24
    run = runner.run
    monkeypatch.setattr(runner, "run", lambda plan: plans.append(plan) or run(plan))
    assert scored_tokens(runner, jobs) == expected
    assert any(plan.preemptions for plan in plans)


@pytest.mark.slow
def test_an_expert_worker_dies_in_the_middle_of_a_step(published, family):
    folder = published(family)
    command = [sys.executable, "-m", "tests.workers.doomed", folder, "shm"]
    settings = {"experts.workers": 1, "exchange.micro_batches": 2, "attention.max_batch_tokens": 37}
    with (
        start_cluster(folder, settings | {"exchange.link": "shm"}) as cluster,
        subprocess.Popen(
            [*command, cluster.layout.router.secret], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as doomed,
    ):
        peers = cluster.expert_addresses | {"doomed": Address(LOOPBACK, int(doomed.stdout.readline()))}
        loads = even_loads(describe_model(folder).moe_layer_count, 8)
        place(cluster, peers, place_experts(dict.fromkeys(peers, ""), loads, current=cluster.layout.placement))
        answers = list(map(bits, cluster.generate_all(REQUESTS)))
        assert doomed.wait(10) == -signal.SIGKILL
        assert not cluster.metric("interruptions_total")
    assert answers == one_by_one(folder, REQUESTS)


def graphed_runner(model, kernels, batch_tokens):
    decoder, experts = Decoder(model, kernels, model.spec.max_positions), LocalExperts(model, kernels, batch_tokens)
    cache = KvCache(decoder, BLOCKS, MAX_RUNNING)
    graphs = StepGraphs(decoder, cache, experts, batch_tokens, 1, CudaCapture if ON_GPU else SimulatedCapture)
    return RunAheadRunner(ForwardRunner(decoder, cache, experts, graphs))


def test_padded_graphs_change_no_bit(published, family):
    model, kernels, jobs = open_model(published(family)), device_kernels(torch.bfloat16), jobs_of(PROMPTS[1:])
    runner, replays = (
        graphed_runner(model, kernels if ON_GPU else CapturedKernels(kernels), 45),
        SimulatedCapture.replays,
    )
    assert scored_tokens(runner, jobs, 45) == scored_tokens(assemble(model, kernels), jobs)
    assert ON_GPU or SimulatedCapture.replays > replays + 20


@pytest.mark.slow
def test_triton_has_the_same_bits_alone_and_in_company_through_graphs(tmp_path, family, monkeypatch):
    rates = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5}
    changes = {"compress_rates": rates, "sliding_window": 3, "num_hidden_layers": 2, "compress_ratios": [4, 128]}
    changes = changes if family == "deepseek_v4" else {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}
    model, kernels = open_model(write_sparse(tmp_path, family, index_topk=2, **changes)), triton_kernels(torch.bfloat16)
    jobs = jobs_of([PROMPTS[0][:8], PROMPTS[4][-3:], PROMPTS[1]], answer_tokens=3)
    [expected] = scored_tokens(assemble(model, kernels), jobs[:1])
    if not ON_GPU:
        simulate_graphs(monkeypatch.setattr)
    assert scored_tokens(graphed_runner(model, kernels, 6), jobs, 6)[0] == expected
