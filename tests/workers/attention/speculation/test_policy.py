"""The parts of speculation that need no model: suffix matches, the costs of steps, lengths, and the scheduler."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.harness.bare_workers import new_job
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.speculation.lengths import choose_lengths
from moesaic.workers.attention.speculation.step_costs import StepCosts
from moesaic.workers.attention.speculation.suffix import SuffixDrafter
from moesaic.workers.models.layers.cache_spec import CacheLayout, CacheSpec, StateSpec
from moesaic.workers.models.model import describe_model
from tests.workers.attention.scheduling.simulation import Simulation, prompts


def drafted(drafter, sequence, length):
    return drafter.draft({sequence: length})[sequence] if drafter.chances(sequence, length) else []


@given(st.lists(st.sampled_from([0, 1, 256, 65536, 257]), min_size=1, max_size=19))
def test_a_draft_follows_the_latest_of_the_longest_matches(tokens):
    """These ids' bytes also match across two tokens."""
    matches = [
        (length, end)
        for length, end in itertools.product(range(2, len(tokens)), range(2, len(tokens)))
        if length <= end and tokens[end - length : end] == tokens[-length:]
    ]
    expected = [tokens[max(matches)[1]]] if matches else []
    assert drafted(SuffixDrafter(limits_searches=False), Sequence(new_job(tokens)), 1) == expected


def test_a_draft_goes_round_a_loop():
    assert drafted(SuffixDrafter(), Sequence(new_job([9, 1, 2, 3, 1, 2])), 7) == [3, 1, 2, 3, 1, 2, 3]


def test_each_sequence_learns_how_far_to_trust_a_match():
    drafter, rng = SuffixDrafter(limits_searches=False), random.Random(0)
    quoting, babbling = Sequence(new_job(list(range(1000)))), Sequence(new_job([0]))
    for step in range(400):
        quoting.append(step % 10 + step // 10 * 20)
        babbling.append(rng.randrange(12))
        chances = [drafter.chances(own, 4) for own in (quoting, babbling)]
    for sequence in (quoting, babbling):
        for token in (500, 501, 502, 7, 500, 501):
            sequence.append(token + 2000)
    chances = [drafter.chances(own, 1)[0] for own in (quoting, babbling)]
    assert chances[0] > 0.8
    assert chances[1] < 0.25


def test_a_short_draft_that_would_lose_does_not_hide_a_long_one_that_wins():
    step_s = np.array([1, 1.95, 2.4, 2.6, 2.7])
    assert choose_lengths([[0.9]], 1, step_s, 0) == [0]
    assert choose_lengths([[0.9, 0.8, 0.7, 0.6]], 1, step_s, 0) == [4]
    assert choose_lengths([[0.9, 0.8, 0.7, 0.6]], 1, step_s, pass_s=0.5) == [0]


@given(st.lists(st.floats(0.05, 0.99), min_size=1, max_size=3), st.lists(st.floats(0, 1), min_size=9, max_size=9))
def test_no_other_lengths_are_much_faster(rates, growth):
    chances = [[rate, rate**2, rate**3] for rate in rates]
    step_s = 1 + np.cumsum([0, *growth])

    def speed(lengths):
        tokens = len(rates) + sum(sum(own[:length]) for own, length in zip(chances, lengths, strict=True))
        return tokens / step_s[sum(lengths)]

    best = max(map(speed, itertools.product(range(4), repeat=len(rates))))
    assert speed(choose_lengths(chances, len(rates), step_s, 0)) >= best / 1.0301


@pytest.mark.parametrize("round_trips_s", [0, 0.5])
def test_costs_follow_the_measurements_through_noise_and_drift(tiny, round_trips_s):
    costs, rng = StepCosts(describe_model(tiny), "cpu"), random.Random(0)
    for step in range(600):
        tokens = rng.choice([1, 1, 2, 4, 8])
        costs.record(tokens, (round_trips_s + 0.05 * tokens) * (1 + step / 600) * rng.uniform(0.9, 1.1))
    one, *_, eight = costs.seconds(1, 7)
    assert eight / one == pytest.approx((round_trips_s + 0.4) / (round_trips_s + 0.05), rel=0.15)


LAYOUTS = [[CacheSpec()], [CacheSpec(), CacheSpec(window=21)], [CacheSpec(), StateSpec((1,))]]


@settings(max_examples=150)
@given(
    st.lists(st.tuples(prompts, st.integers(1, 40)), min_size=1, max_size=5),
    st.sampled_from(LAYOUTS),
    st.integers(14, 40),
    st.sampled_from([False, True, "and runs"]),
    st.randoms(use_true_random=True),
)
def test_a_rejected_draft_leaves_nothing_false_in_the_cache(requests, caches, blocks, plans_ahead, rng):
    """The simulation checks every slot and state that a step reads, also for the prompts that continue an answer."""
    simulation = Simulation(blocks, plans_ahead=plans_ahead, layout=CacheLayout.of([caches]))

    def guess(sequence):
        tokens = list(sequence.tokens(0, sequence.length))
        for _ in range(rng.randrange(20)):
            tokens.append(sum(tokens) % 3 if rng.random() < 0.9 else 7)
        return tokens[sequence.length :]

    simulation.guess = guess
    sequences = [simulation.add(prompt, max_tokens) for prompt, max_tokens in requests]
    simulation.finish()
    for sequence in sequences:
        tokens = list(sequence.tokens(0, sequence.length))
        assert all(tokens[end] == sum(tokens[:end]) % 3 for end in range(sequence.prompt_length, len(tokens)))
        assert simulation.logits_at[sequence] == list(range(sequence.prompt_length - 1, sequence.max_length - 1))
        simulation.add(tokens, 3)
    simulation.finish()
