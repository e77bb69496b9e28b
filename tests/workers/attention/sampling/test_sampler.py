from functools import partial

import numpy as np
import pytest
import torch
import transformers

from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.worker_pb2 import Job
from moesaic.router.prompts.sampling_defaults import with_defaults
from moesaic.workers.attention.sampling.cpu import sample_on_host
from moesaic.workers.attention.sampling.gpu import sample_on_device
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.attention.sampling.rules import Query
from moesaic.workers.attention.scheduling.sequence import Sequence
from tests.support.step_plans import plan_of

LOGITS = np.random.default_rng(0).normal(0, 1.5, 24).astype(np.float32)
ORDER = np.argsort(-LOGITS).tolist()


def sample(sampler, logits, queries):
    """A query is a sequence and a position in it."""
    plan = plan_of([(sequence, position, position + 1) for sequence, position in queries])
    penalties = Penalties(len(queries), logits.shape[1], logits.device)
    penalties.update(plan)
    asked = [
        Query(chunk.sequence_id, sequence.prompt, 0, position, chunk.next_token, sequence.mask)
        for chunk, (sequence, position) in zip(plan.chunks, queries, strict=True)
    ]
    return sampler(logits, asked, penalties)


@pytest.fixture(params=[sample_on_host, sample_on_device])
def sampler(request):
    return partial(sample, request.param)


def query(prompt=(0,), output=(), position=None, **options):
    sequence = Sequence(Job(prompt=prompt, sampling=with_defaults(Sampling(**options), 100, (), {})))
    for token in output:
        sequence.append(token)
    return sequence, sequence.length - 1 if position is None else position


@pytest.fixture
def picks(sampler):
    """A function that gives a token for each of `count` seeds."""

    def picks(count, *tokens, logits=LOGITS, **options):
        queries = [query(*tokens, seed=seed, **options) for seed in range(count)]
        return [entry.token_id for entry in sampler(torch.tensor(logits).repeat(count, 1), queries)]

    return picks


@pytest.fixture
def pick(picks):
    return lambda *tokens, **options: picks(1, *tokens, **options)[0]


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [transformers.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_k": 2**40}, []),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        ({"repetition_penalty": 1.8}, [transformers.RepetitionPenaltyLogitsProcessor(1.8)]),
        (
            {"temperature": 2, "top_k": 12, "top_p": 0.8, "min_p": 0.4},
            [
                transformers.TemperatureLogitsWarper(2.0),
                transformers.TopKLogitsWarper(12),
                transformers.TopPLogitsWarper(0.8),
                transformers.MinPLogitsWarper(0.4),
            ],
        ),
    ],
)
def test_tokens_follow_the_distribution_that_transformers_defines(picks, options, warpers):
    prompt, draws = [ORDER[0], ORDER[0], ORDER[2], ORDER[16]], 3000
    scores = transformers.LogitsProcessorList(warpers)(torch.tensor([prompt]), torch.tensor(LOGITS)[None])
    expected = scores[0].softmax(0).numpy()
    counts = np.bincount(picks(draws, prompt, **options), minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    assert np.all(np.abs(counts - expected * draws) <= 4 * np.sqrt(expected * draws) + 1)


@pytest.mark.parametrize(
    "options",
    [{"temperature": t} for t in (0, 5e-324, 1e-40, 1e-5)] + [{"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}],
)
@pytest.mark.filterwarnings("error")
def test_extremes_tend_to_greedy(picks, options):
    assert set(picks(50, **options)) == {ORDER[0]}


@pytest.mark.filterwarnings("error")
def test_a_huge_temperature_is_uniform_over_the_top_k(picks):
    assert set(picks(50, temperature=1e300, top_k=3)) == set(ORDER[:3])


def test_frequency_and_presence_count_the_output_and_not_the_prompt(pick):
    greedy = {"logits": np.array([1, 0, -9], np.float32), "temperature": 0}
    assert pick([0] * 9, [], frequency_penalty=2, presence_penalty=2, **greedy) == 0
    assert [pick([2], [0] * count, frequency_penalty=0.4, **greedy) for count in (2, 3)] == [0, 1]
    assert [pick([2], [0] * 9, presence_penalty=penalty, **greedy) for penalty in (0.9, 1.1)] == [0, 1]


def test_a_top_p_of_zero_keeps_only_the_likeliest_token(picks):
    assert set(picks(30, top_p=0, temperature=9)) == {ORDER[0]}


def test_a_bias_forces_or_bans_a_token(pick):
    assert pick(logit_bias={ORDER[-1]: 100}) == ORDER[-1]
    assert pick(logit_bias={ORDER[0]: -100}, temperature=0) == ORDER[1]


def test_a_grammar_and_min_tokens_leave_only_what_both_allow(sampler):
    def picks(allowed, **options):
        queries = [query(seed=seed, temperature=9, top_k=5, stop_token_ids=[2], **options) for seed in range(60)]
        for sequence, _ in queries:
            sequence.mask = sum(1 << t for t in allowed).to_bytes(4, "little")
        return {entry.token_id for entry in sampler(torch.tensor(LOGITS).repeat(60, 1), queries)}

    assert [picks([2, 9, 23]), picks([2, 9, 23], min_tokens=1), picks([2], min_tokens=1)] == [{2, 9, 23}, {9, 23}, {2}]


def test_a_draw_depends_on_each_of_seed_choice_and_position():
    prompts = [query(seed=seed)[0].prompt for seed in (0, 1, -1)]
    draws = {Query(0, own, choice, position).draw() for own in prompts for choice in (0, 1) for position in (0, 1)}
    assert len(draws) == 12


def test_scores_are_the_log_softmax_and_stay_finite(sampler):
    logits = torch.tensor(LOGITS * 1000)
    [entry], expected = (
        sampler(logits[None], [query([0, ORDER[-1]], position=0, prompt_logprobs=3)]),
        logits.log_softmax(0),
    )
    assert entry.logprob == pytest.approx(expected[ORDER[-1]].item())
    assert [(top.token_id, top.logprob) for top in entry.top] == [
        (t, pytest.approx(expected[t].item())) for t in ORDER[:3]
    ]


def test_the_device_agrees_with_the_host_and_no_row_depends_on_another():
    styles = [
        {"temperature": 0, "logprobs": 20},
        {"top_p": 0.8, "logprobs": 0},
        {"temperature": 0.7},
        {"top_k": 7, "min_p": 0.1, "repetition_penalty": 1.5, "logit_bias": {3: 4}, "logprobs": 2},
        {"position": 0, "prompt_logprobs": 4, "logit_bias": {9: 50}},
    ]
    queries = [query([5, 9], [9, 2], seed=seed, **style) for seed in range(20) for style in styles]
    logits = torch.randn(len(queries), 1001, generator=torch.Generator().manual_seed(0)).mul(8).round() / 4  # with ties
    logits[11, 7], logits[12, 0], logits[13, 5] = torch.nan, torch.inf, -torch.inf
    together, on_host = sample(sample_on_device, logits, queries), sample(sample_on_host, logits, queries)
    assert together == [sample(sample_on_device, row[None], [own])[0] for row, own in zip(logits, queries, strict=True)]
    assert [row for row, entry in enumerate(together) if entry is None] == [11, 12, 13]

    def flat(entries):
        return [n for e in entries if e for part in (e, *e.top) for n in (part.token_id, part.logprob)]

    assert flat(together) == pytest.approx(flat(on_host), abs=1e-5)
