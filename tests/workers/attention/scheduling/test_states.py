"""Scheduling for models with recurrent layers, and with windows that have a pool of their own."""

from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.workers.attention.cache import states
from moesaic.workers.models.layers.cache_spec import CacheLayout, CacheSpec, StateSpec
from tests.workers.attention.scheduling.simulation import Simulation, prompts

RECURRENT = CacheLayout.of([[CacheSpec((1,))], [StateSpec((1,))]])
EVERY_KIND = CacheLayout.of([[CacheSpec((1,))], [CacheSpec((2,), window=20)], [StateSpec((1,))]])
SYSTEM = list(range(100, 150))


def first_chunks(simulation, *prompts):
    """Where the computing of each prompt starts, when they come one after the other."""
    starts = []
    for prompt in prompts:
        simulation.add(prompt, max_tokens=2)
        starts.append(simulation.step()[0][0])
        simulation.finish()
    return starts


@settings(max_examples=250)
@given(
    st.lists(st.tuples(prompts, st.integers(1, 40), st.integers(0, 9), st.booleans()), min_size=1, max_size=8),
    st.tuples(st.integers(0, 6), st.integers(3, 12), st.integers(2, 10)),
    st.sampled_from([3, 20, 200]),
    st.sampled_from([False, True, "and runs"]),
)
def test_every_chunk_starts_from_its_own_state_however_small_the_pools(requests, sizes, budget, ahead):
    longest = max(blocks_for(len(prompt) + max_tokens) for prompt, max_tokens, *_ in requests)
    simulation = Simulation((longest + sizes[0], *sizes[1:]), budget, plans_ahead=ahead, layout=EVERY_KIND)
    with mock.patch.object(states, "SNAPSHOT_TOKENS", 32):
        for prompt, max_tokens, pause, cancels in requests:
            simulation.add(prompt, max_tokens)
            for _ in range(pause):
                if simulation.open:
                    simulation.step()
            if cancels and simulation.open:
                simulation.remove(simulation.open[0])
        simulation.finish()


def test_the_next_turn_goes_on_from_the_last_prompt_even_if_its_last_tokens_are_rewritten():
    turn = list(range(66))
    assert first_chunks(Simulation(layout=RECURRENT), turn, turn, [*turn[:-5], *SYSTEM]) == [0, 48, 48]


def test_a_shared_beginning_gets_a_snapshot_once_a_second_prompt_has_shown_it():
    assert first_chunks(Simulation(layout=RECURRENT), *(SYSTEM + [own] * 40 for own in range(3))) == [0, 0, 48]


def test_a_long_prompt_leaves_snapshots_on_its_way():
    long = list(range(2 * states.SNAPSHOT_TOKENS + 500))
    simulation = Simulation(2000, budget=3000, layout=RECURRENT)
    simulation.run = lambda plan, computes: simulation.tokens.update({0: list(simulation.open[0].tokens(0, 1 << 20))})
    assert first_chunks(simulation, long, [*long[:-400], 0]) == [0, 2 * states.SNAPSHOT_TOKENS]


def test_a_long_prompt_does_not_flush_the_windows_from_which_other_conversations_go_on():
    layout = CacheLayout.of([[CacheSpec((1,))], [CacheSpec((2,), window=20)]])
    simulation, turn = Simulation((200, 20), layout=layout), list(range(100))
    assert first_chunks(simulation, turn, [7] * 1000, [*turn[:-5], 1, 2], [*turn, *SYSTEM]) == [0, 0, 80, 96]


def test_answers_to_one_prompt_wait_for_its_snapshot():
    simulation = Simulation(budget=64, layout=RECURRENT)
    for _ in range(3):
        simulation.add(list(range(100)), max_tokens=3)
    assert [simulation.step() for _ in range(3)] == [[(0, 64)], [(64, 100)], [(100, 101), (80, 100), (80, 100)]]


def test_states_limit_admission_and_count_as_used_cache():
    simulation = Simulation((100, 5), prefix_cache=False, layout=RECURRENT)
    for first in range(3):
        simulation.add([first], max_tokens=3)
    assert len(simulation.step()) == 2
    assert simulation.scheduler.cache.used_blocks == 80
    simulation.finish()
