import numpy as np
import pytest
import torch
import transformers

from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.worker_pb2 import Job
from moesaic.router.validation import with_defaults
from moesaic.workers.attention.sampler import draw, sample, score
from moesaic.workers.attention.sequence import Sequence

LOGITS = np.random.default_rng(0).normal(0, 1.5, 24).astype(np.float32)
ORDER = np.argsort(-LOGITS).tolist()


def pick(prompt=(0,), output=(), logits=LOGITS, **options):
    sequence = Sequence(Job(prompt=prompt, sampling=with_defaults(Sampling(**options), 100, ())))
    sequence.tokens += output
    return sample(logits, sequence)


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
def test_tokens_follow_the_distribution_that_transformers_defines(options, warpers):
    prompt, draws = [ORDER[0], ORDER[0], ORDER[2], ORDER[16]], 3000
    scores = transformers.LogitsProcessorList(warpers)(torch.tensor([prompt]), torch.tensor(LOGITS)[None])
    expected = scores[0].softmax(0).numpy()
    counts = np.bincount([pick(prompt, seed=seed, **options) for seed in range(draws)], minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    assert np.all(np.abs(counts - expected * draws) <= 4 * np.sqrt(expected * draws) + 1)


@pytest.mark.parametrize(
    "options",
    [{"temperature": t} for t in (0, 5e-324, 1e-40, 1e-5)] + [{"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}],
)
@pytest.mark.filterwarnings("error")
def test_extremes_tend_to_greedy(options):
    assert {pick(seed=seed, **options) for seed in range(50)} == {ORDER[0]}


@pytest.mark.filterwarnings("error")
def test_a_huge_temperature_is_uniform_over_the_top_k():
    assert {pick(seed=seed, temperature=1e300, top_k=3) for seed in range(50)} == set(ORDER[:3])


def test_frequency_and_presence_count_the_output_and_not_the_prompt():
    greedy = {"logits": np.array([1, 0, -9], np.float32), "temperature": 0}
    assert pick([0] * 9, [], frequency_penalty=2, presence_penalty=2, **greedy) == 0
    assert [pick([2], [0] * count, frequency_penalty=0.4, **greedy) for count in (2, 3)] == [0, 1]
    assert [pick([2], [0] * 9, presence_penalty=penalty, **greedy) for penalty in (0.9, 1.1)] == [0, 1]


def test_a_bias_forces_or_bans_a_token_and_leaves_the_logits_alone():
    before = LOGITS.copy()
    assert pick(logit_bias={ORDER[-1]: 100}) == ORDER[-1]
    assert pick(logit_bias={ORDER[0]: -100}, temperature=0) == ORDER[1]
    assert np.array_equal(LOGITS, before)


def test_a_draw_depends_on_each_of_seed_choice_and_position():
    assert len({draw(seed, choice, position) for seed in (0, 1, -1) for choice in (0, 1) for position in (0, 1)}) == 12


def test_scores_are_the_log_softmax_and_stay_finite():
    logits = LOGITS * 1000
    entry, expected = score(logits, ORDER[-1], 3), torch.tensor(logits).log_softmax(0)
    assert entry.logprob == pytest.approx(expected[ORDER[-1]].item())
    assert [(top.token_id, top.logprob) for top in entry.top] == [
        (t, pytest.approx(expected[t].item())) for t in ORDER[:3]
    ]
