"""The scheduler and block pool, against a pretend cache that notices any stale or shared slot."""

from hypothesis import given, settings
from hypothesis import strategies as st

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, blocks_for, window_reserve
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.cache.block_pool import BlockPool
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence


class Simulation:
    def __init__(self, blocks=100, budget=64, max_running=8, prefix_cache=True, window=0):
        self.scheduler, self.window = Scheduler(BlockPool(blocks), budget, max_running, prefix_cache, window), window
        self.open, self.slots, self.logits_at, self.preemptions = [], {}, {}, 0

    def add(self, prompt, max_tokens=1, **sampling):
        sequence = Sequence(Job(prompt=prompt, sampling=Sampling(max_tokens=max_tokens, **sampling)))
        self.scheduler.add(sequence)
        self.open.append(sequence)
        self.logits_at[sequence] = []
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.open.remove(sequence)

    def step(self):
        def slot(sequence, position, table="blocks"):
            return getattr(sequence, table)[position // BLOCK_TOKENS], position % BLOCK_TOKENS

        plan = self.scheduler.plan()
        self.preemptions += plan.preemptions
        assert plan.chunks[0].sequence is self.open[0], "the oldest must advance"
        assert [chunk.sequence for chunk in plan.chunks] == self.scheduler.running
        assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= self.scheduler.max_batch_tokens
        for chunk in plan.chunks:
            for position in range(chunk.start, chunk.end):
                self.slots[slot(chunk.sequence, position)] = chunk.sequence.tokens[: position + 1]
                if self.window:
                    self.slots[slot(chunk.sequence, position, "window_blocks")] = tuple(
                        chunk.sequence.tokens[: position + 1]
                    )
        for chunk in plan.chunks:
            sequence = chunk.sequence
            assert chunk.start < chunk.end
            assert all(self.slots[slot(sequence, p)] == sequence.tokens[: p + 1] for p in range(chunk.end))
            for p in range(max(chunk.start + 1 - self.window, 0), chunk.end) if self.window else ():
                assert self.slots[slot(sequence, p, "window_blocks")] == tuple(sequence.tokens[: p + 1])
            self.logits_at[sequence] += chunk.logit_positions
            self.scheduler.commit(chunk, sum(sequence.tokens) % 3 if chunk.end == len(sequence.tokens) else None)
        for chunk in plan.chunks:
            if chunk.sequence.finish_reason:
                self.remove(chunk.sequence)
        return [(chunk.start, chunk.end) for chunk in plan.chunks]

    def finish(self):
        while self.open:
            self.step()
        assert self.scheduler.pool.free == self.scheduler.pool.total


pieces = st.lists(st.sampled_from([[1] * 16, [2] * 16, [3] * 5]), min_size=1, max_size=4)
prompts = pieces.map(lambda chosen: [token for piece in chosen for token in piece])
events = st.one_of(st.tuples(prompts, st.integers(1, 40), st.booleans()), st.integers(0, 20), st.just("cancel"))


@settings(max_examples=150)
@given(st.integers(7, 16), st.integers(1, 70), st.integers(1, 6), st.booleans(), st.lists(events, max_size=16))
def test_every_sequence_reads_its_own_prefix_and_gets_each_logit_once(blocks, budget, running, prefix_cache, script):
    simulation, expected = Simulation(blocks, budget, running, prefix_cache), {}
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
    assert [len(sequence.tokens) for sequence in sequences] == [70] * 3


def test_equal_blocks_after_different_ones_are_not_shared():
    simulation = Simulation()
    first, second = (simulation.add([token] * 16 + [9] * 17, max_tokens=5) for token in (1, 2))
    simulation.step()
    assert second.blocks
    assert not set(first.blocks) & set(second.blocks)


def test_a_full_hit_still_computes_the_last_token():
    simulation = Simulation()
    for expected in [(0, 32), (16, 32)]:
        simulation.add([1] * 32)
        assert simulation.step() == [expected]


def test_twins_in_one_step_compute_their_prompt_once():
    simulation = Simulation()
    for _ in range(2):
        simulation.add([1] * 40)
    assert simulation.step() == [(0, 40), (32, 40)]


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
)
def test_windows_share_the_pool_and_never_lose_a_slot_that_is_still_seen(requests, window, spare, budget):
    longest = max(blocks_for(len(prompt) + max_tokens) for prompt, max_tokens, _ in requests)
    simulation = Simulation(longest + window_reserve(window) + spare, budget, window=window)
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
