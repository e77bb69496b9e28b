"""Steps through graphs give the bits of steps without. With no GPU, the capture is simulated."""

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
from moesaic.workers.kernels.streams import CudaCapture
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.model import open_model
from tests.support.capture import CapturedKernels, SimulatedCapture
from tests.support.checkpoints import write_granite
from tests.support.runners import BLOCKS, MAX_RUNNING, assemble, scored_tokens

BATCH_TOKENS = 45


class HostDriven:
    """Experts that a graph must stop for, as those in tiers or behind compact links."""

    is_local = is_recordable = waits_on_device = False
    generation = changes = 0

    def __init__(self, experts):
        self._experts, self.rows = experts, []

    def dispatch(self, layer, rows, expert_ids, weights):
        self.rows += [len(rows)] * (layer == 0)
        return self._experts.dispatch(layer, rows, expert_ids, weights)


class CountedGraphs(StepGraphs):
    def launch(self, batch, count, timeline, on_launch, token_ids=None):
        self.steps.append((batch, count, token_ids is not None))
        return super().launch(batch, count, timeline, on_launch, token_ids)


def graphed_runner(model, parts=0):
    """With `parts`, the host drives its experts."""
    kernels = device_kernels(torch.bfloat16)
    kernels = kernels if ON_GPU else CapturedKernels(kernels)
    decoder, experts = Decoder(model, kernels, model.spec.max_positions), LocalExperts(model, kernels, BATCH_TOKENS)
    cache, experts = KvCache(decoder, BLOCKS, MAX_RUNNING), HostDriven(experts) if parts else experts
    capture = CudaCapture if ON_GPU else SimulatedCapture
    graphs = CountedGraphs(decoder, cache, experts, BATCH_TOKENS, parts or 1, capture)
    graphs.steps = []
    for [layer] in cache.layers:  # a simulated capture runs a CPU's kernels, on whatever their inputs hold
        layer.zero_()
    return RunAheadRunner(ForwardRunner(decoder, cache, experts, graphs, parts or 1)), graphs.steps


def varied_jobs(**options):
    rng = random.Random(0)
    lengths = [1, 15, 40, 510, 3, 40, 15]
    return [
        new_job(rng.choices(range(271), k=k), max_tokens=3 + 4 * i, logprobs=2, **options)
        for i, k in enumerate(lengths)
    ]


def expected_of(model, jobs):
    return scored_tokens(assemble(model, device_kernels(torch.bfloat16)), jobs)


@pytest.mark.parametrize(
    ("shared", "parts"), [(0, 0), (0, 1), (24, 4)], ids=["whole step", "stretches", "micro-batches and a shared expert"]
)
def test_graphs_change_no_bit_of_prefill_decode_or_a_mix(tmp_path, shared, parts):
    model, jobs = open_model(write_granite(tmp_path, shared_intermediate_size=shared)), varied_jobs()
    jobs[2].sampling.prompt_logprobs = 1
    runner, steps = graphed_runner(model, parts)
    if parts:
        runner.forward.experts.rows.clear()
    assert scored_tokens(runner, jobs, BATCH_TOKENS) == expected_of(model, jobs)

    tokens = sum(len(job.prompt) + job.sampling.max_tokens - 1 for job in jobs)
    assert sum(batch.size for batch, _, _ in steps) == tokens  # so every step came from a graph
    lengths = [set((batch.starts[1:] - batch.starts[:-1]).tolist()) for batch, _, _ in steps]
    assert any(1 in own and len(own) > 1 for own in lengths)
    assert max(count for _, count, _ in steps) == (parts or 1)
    if parts:
        assert sum(runner.forward.experts.rows) == tokens  # no padding is sent


@pytest.mark.parametrize("parts", [0, 3], ids=["whole step", "stretches"])
def test_running_ahead_changes_no_bit_whatever_is_sampled_and_whenever_an_answer_stops(tmp_path, parts):
    model = open_model(write_granite(tmp_path))
    jobs = varied_jobs(temperature=1.5, top_p=0.9, seed=3, repetition_penalty=1.3, frequency_penalty=0.5)
    unstopped = expected_of(model, jobs)
    for index in (4, 6):
        jobs[index].sampling.stop_token_ids.append(unstopped[index][-5].token_id)
    runner, steps = graphed_runner(model, parts)
    answers = scored_tokens(runner, jobs, BATCH_TOKENS)
    assert answers == expected_of(model, jobs) != unstopped

    decodes = [is_ahead for batch, _, is_ahead in steps if batch.is_decode]
    assert len(decodes) > 10
    assert all(decodes)
    tokens = sum(len(job.prompt) + len(answer) - 1 for job, answer in zip(jobs, answers, strict=True))
    assert 0 < sum(batch.size for batch, _, _ in steps) - tokens <= 2  # one row in vain for each that stopped


def test_a_step_that_is_launched_ahead_runs_its_first_layer_but_begins_no_exchange(tmp_path):
    model = open_model(write_granite(tmp_path))
    runner, _ = graphed_runner(model, parts=2)
    forward, seen = runner.forward, []
    launch = forward.launch

    def watched_launch(plan, token_ids=None):
        before = [layer.clone() for [layer] in forward.cache.layers], len(forward.experts.rows)
        rest = launch(plan, token_ids)
        if token_ids is not None:
            written = [not torch.equal(old, new) for old, [new] in zip(before[0], forward.cache.layers, strict=True)]
            seen.append((written[0], any(written[1:]), len(forward.experts.rows) - before[1]))
        return rest

    forward.launch = watched_launch
    scored_tokens(runner, varied_jobs()[:3], BATCH_TOKENS)
    assert set(seen) == {(True, False, 0)}
