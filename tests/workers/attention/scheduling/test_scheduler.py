"""The scheduler and the cache manager, against a pretend runner that notices any stale or shared slot."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.workers.models.layers.cache_spec import CacheSpec
from tests.workers.attention.scheduling.simulation import Simulation, prompts

events = st.one_of(st.tuples(prompts, st.integers(1, 40), st.booleans()), st.integers(0, 20), st.just("cancel"))


@pytest.mark.parametrize(
    "ahead", [False, True, "and runs"], ids=["planned between steps", "planned ahead", "run ahead"]
)
@settings(max_examples=150)
@given(st.integers(7, 16), st.integers(1, 70), st.integers(1, 6), st.booleans(), st.lists(events, max_size=16))
def test_every_sequence_reads_its_own_prefix_and_gets_each_logit_once(
    ahead, blocks, budget, running, prefix_cache, script
):
    simulation, expected = Simulation(blocks, budget, running, prefix_cache, plans_ahead=ahead), {}
    for event in script:
        if isinstance(event, tuple):
            prompt, max_tokens, scored = event
            sequence = simulation.add(prompt, max_tokens, prompt_logprobs=0 if scored else None)
            expected[sequence] = list(range(0 if scored else len(prompt) - 1, len(prompt) + max_tokens - 1))
        elif event == "cancel" and simulation.open:
            victim = simulation.open[len(simulation.open) // 2]
            simulation.remove(victim)
            del expected[victim]
        elif event != "cancel":
            for _ in range(event):
                if simulation.open:
                    simulation.step()
    simulation.finish()
    assert {sequence: simulation.logits_at[sequence] for sequence in expected} == expected


def test_a_pool_too_small_for_three_finishes_them_all():
    simulation = Simulation(blocks=6)
    sequences = [simulation.add([token] * 10, max_tokens=60) for token in (1, 2, 3)]
    simulation.finish()
    assert simulation.preemptions
    assert [sequence.length for sequence in sequences] == [70] * 3


def test_equal_blocks_after_different_ones_are_not_shared():
    simulation = Simulation()
    first, second = (simulation.add([token] * 16 + [9] * 17, max_tokens=5) for token in (1, 2))
    simulation.step()
    assert second.computed
    assert not {simulation.tables[0, first.id, i] for i in range(3)} & {
        simulation.tables[0, second.id, i] for i in range(3)
    }


def test_a_full_hit_still_computes_the_last_token():
    simulation = Simulation()
    for expected in [(0, 32), (16, 32)]:
        simulation.add([1] * 32)
        assert simulation.step() == [expected]


def test_twins_compute_their_prompt_once_and_hold_up_nobody_behind_them():
    simulation = Simulation(budget=100)
    for token in (1, 1, 1, 2):
        simulation.add([token] * 40)
    assert [simulation.step(), simulation.step()] == [[(0, 40), (0, 40)], [(32, 40), (32, 40)]]


def test_a_step_that_is_never_committed_leaves_nothing_to_find():
    simulation = Simulation()
    lost = simulation.add([1] * 40)
    assert simulation.scheduler.plan().chunks
    simulation.remove(lost)
    simulation.add([1] * 40)
    assert simulation.step() == [(0, 40)]


def test_a_decode_step_carries_only_what_has_changed():
    simulation = Simulation(blocks=200, budget=2000)
    simulation.add([1] * 1600, max_tokens=3)
    simulation.step()
    plan = simulation.scheduler.plan()
    assert (len(plan.token_ids), plan.sequences, list(plan.table_updates)) == (1, {}, [0, 0, 100, 100])


def test_a_plan_made_ahead_loses_those_that_ended_and_takes_a_new_request_at_once():
    simulation = Simulation(plans_ahead=True)
    stays, cancelled = (simulation.add([token] * 4, max_tokens=9) for token in (1, 2))
    simulation.add([3] * 4, max_tokens=9, stop_token_ids=[0, 1, 2])
    simulation.step()
    assert list(simulation.scheduler._ahead) == [stays, cancelled]
    simulation.remove(cancelled)
    simulation.add([4] * 6)
    assert simulation.step() == [(4, 5), (0, 6)]


def test_a_promised_step_takes_no_new_request_and_none_is_promised_while_one_could_join():
    simulation = Simulation(max_running=2, plans_ahead="and runs")
    simulation.add([1] * 4, max_tokens=9)
    simulation.step()
    for token in (2, 3):
        simulation.add([token] * 6, max_tokens=3)
    assert (simulation.step(), simulation.launched) == ([(4, 5)], [])
    assert simulation.step() == [(5, 6), (0, 6)]
    assert len(simulation.launched) == 2  # the third request has no room yet


def test_a_long_prompt_gets_what_decoding_leaves():
    simulation = Simulation(budget=20)
    simulation.add([1] * 4, max_tokens=10)
    simulation.step()
    simulation.add([2] * 500)
    assert [simulation.step(), simulation.step()] == [[(4, 5), (0, 19)], [(5, 6), (19, 38)]]


def test_a_cached_prefix_loses_its_tail_first_and_only_when_needed():
    simulation = Simulation(blocks=5)
    for prompt, expected in [([1] * 49, (0, 49)), ([2] * 33, (0, 33)), ([1] * 49, (32, 49))]:
        simulation.add(prompt)
        assert simulation.step() == [expected]


@settings(max_examples=300)
@given(
    st.lists(st.tuples(prompts, st.integers(1, 60), st.integers(0, 9)), min_size=1, max_size=8),
    st.sampled_from([1, 5, 16, 17, 40]),
    st.integers(0, 8),
    st.sampled_from([3, 20, 200]),
    st.booleans(),
)
def test_windows_share_the_pool_and_never_lose_a_slot_that_is_still_seen(requests, window, spare, budget, ahead):
    longest = max(blocks_for(len(prompt) + max_tokens) for prompt, max_tokens, _ in requests)
    simulation = Simulation(
        longest + CacheSpec(window=window).window_blocks + spare, budget, window=window, plans_ahead=ahead
    )
    for prompt, max_tokens, pause in requests:
        assert simulation.scheduler.can_ever_fit(simulation.add(prompt, max_tokens))
        for _ in range(pause):
            if simulation.open:
                simulation.step()
    simulation.finish()


def test_a_scored_prompt_takes_less_of_a_step_while_a_stream_waits_for_it():
    simulation = Simulation(budget=61)
    scored = simulation.add(list(range(300)), prompt_logprobs=1)
    simulation.step()
    assert scored.computed == 61
    simulation = Simulation(budget=61)
    simulation.add([1], max_tokens=9)
    simulation.step()
    scored = simulation.add(list(range(300)), prompt_logprobs=1)
    simulation.step()
    assert scored.computed == 20
