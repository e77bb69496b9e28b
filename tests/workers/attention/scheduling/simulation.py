"""A scheduler with a runner that only checks what each step would read."""

import itertools
from dataclasses import replace

from hypothesis import strategies as st

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.cache.states import NO_STATE
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import TO_CHOOSE, Draft
from moesaic.workers.models.layers.cache_spec import CacheLayout, CacheSpec


class Simulation:
    def __init__(
        self, blocks=100, budget=64, max_running=8, prefix_cache=True, window=0, plans_ahead=False, layout=None
    ):
        self.plans_ahead, self.launched = plans_ahead, []
        caches = [CacheSpec(), CacheSpec(window=window)] if window else [CacheSpec()]
        self.layout = layout or CacheLayout.of([caches])
        self.groups = self.layout.groups
        self.scheduler = Scheduler(CacheManager(blocks, self.layout), budget, max_running, prefix_cache)
        self.max_running = max_running
        self.open, self.logits_at, self.preemptions = [], {}, 0
        self.tables, self.slots, self.tokens = {}, {}, {}  # the runner's, which only plans change
        self.states = {}
        self.guess = None  # from a sequence to the tokens of its draft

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
        plan = self.scheduler.plan()
        self.preemptions += plan.preemptions
        in_order = sorted if self.plans_ahead else list
        assert in_order(own.sequence_id for own in plan.chunks) == in_order(self.scheduler.running), "all must advance"
        assert 0 <= max(self.scheduler.running) < self.max_running
        assert len(plan.token_ids) <= self.scheduler.max_batch_tokens
        if self.plans_ahead:
            self.scheduler.plan_ahead(plan)
        if plan.was_promised:
            assert set(plan.chunks) <= set(self.launched)
        self.run(plan, computes=not plan.was_promised)
        promised = self.scheduler.promise_next() if self.plans_ahead == "and runs" else None
        self.launched = promised.chunks if promised else []
        if promised:
            assert self.scheduler.promise_next() is promised  # as a step that runs again asks
            self.run(replace(promised, token_ids=[self.choose(own, start) for own, start, *_ in promised.chunks]))
        sequences = [self.scheduler.commit(chunk, self.chosen(plan, chunk)) for chunk in plan.chunks]
        for chunk, sequence in zip(plan.chunks, sequences, strict=True):
            assert self.tokens[chunk.sequence_id][: sequence.computed] == list(sequence.tokens(0, sequence.computed))
            self.logits_at[sequence] += range(chunk.first_logits, sequence.computed)
            if sequence.finish_reason:
                self.remove(sequence)
            elif self.guess and chunk.next_token == TO_CHOOSE:
                tokens = self.guess(sequence)[: sequence.max_length - sequence.length - 1]
                sequence.draft = Draft(tuple(tokens[: self.scheduler.make_room_for_draft(sequence, len(tokens))]))
        return [(chunk.start, chunk.end) for chunk in plan.chunks]

    def chosen(self, plan, chunk):
        if chunk.next_token != TO_CHOOSE:
            return []
        draft = plan.drafts.get(chunk.sequence_id, Draft(())).tokens
        tokens = [self.choose(chunk.sequence_id, chunk.end - len(draft))]
        while tuple(tokens) == draft[: len(tokens)]:
            tokens.append(self.choose(chunk.sequence_id, chunk.end - len(draft) + len(tokens)))
        return tokens

    def choose(self, sequence_id, position):
        return sum(self.tokens[sequence_id][:position]) % 3

    def run(self, plan, computes=True):
        """Each slot gets its group and all tokens up to its own, and must still have them whenever it is read."""
        for sequence_id, new in plan.sequences.items():
            self.tokens[sequence_id] = new and [*new.prompt.tokens, *new.output]
        for *entry, block in zip(*[iter(plan.table_updates)] * 4, strict=True):
            self.tables[tuple(entry)] = block

        def slot(group, sequence_id, position):
            block = self.tables[group, sequence_id, position // BLOCK_TOKENS]
            return self.layout.pool_of(group), block, position % BLOCK_TOKENS

        token_ids = iter(plan.token_ids)
        for own, start, end, *_ in plan.chunks if computes else ():
            assert start < end
            self.tokens[own][start:end] = itertools.islice(token_ids, end - start)
            for group, position in itertools.product(range(len(self.groups)), range(start, end)):
                self.slots[slot(group, own, position)] = group, self.tokens[own][: position + 1]
        for (own, start, end, *_), (group, spec) in itertools.product(plan.chunks, enumerate(self.groups)):
            for position in range(max(start + 1 - spec.window, 0) if spec.window else 0, end):
                assert self.slots[slot(group, own, position)] == (group, self.tokens[own][: position + 1])
        for _ in range(2 if computes and self.layout.has_states else 0):  # any step may be run again
            for own, start, end, *_ in plan.chunks:
                self.advance_state(self.tokens[own], start, end, plan.states[own])

    def advance_state(self, tokens, start, end, route):
        """A state is the list of the tokens that have gone into it."""
        assert (self.states[route.source] if start else route.source) == (tokens[:start] or NO_STATE)
        for length in range(start + 1, end + 1):
            self.states[route.snapshots.get(length, route.target)] = tokens[:length]

    def finish(self):
        while self.open:
            self.step()
        assert self.scheduler.cache.used_blocks == 0


pieces = st.lists(st.sampled_from([[1] * 16, [2] * 16, [3] * 5]), min_size=1, max_size=4)
prompts = pieces.map(lambda chosen: [token for piece in chosen for token in piece])
