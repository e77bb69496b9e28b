from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.harness.bare_workers import new_job
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import StepPlan
from tests.support.step_plans import plan_of

VOCAB_SIZE = 6
tokens = st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=4)


@given(st.lists(st.tuples(tokens, tokens, st.lists(tokens, max_size=5)), min_size=1, max_size=3))
def test_updates_by_the_difference_equal_a_count_from_scratch_whoever_had_the_id_before(answers):
    penalties = Penalties(1, VOCAB_SIZE, torch.device("cpu"))
    for prompt, resumed, steps in answers:
        job = new_job(prompt, presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2, logit_bias={1: 8})
        job.resumption.output.extend(resumed)
        sequence = Sequence(job)
        penalties.update(plan_of([(sequence, 0, sequence.length)]))
        for new_tokens in steps:
            sequence.computed = sequence.length
            for token in new_tokens:
                sequence.append(token)
            sequence.add_chunk(plan := StepPlan(), sequence.length)
            penalties.update(plan)
            penalties.update(plan)  # as when a step is run again
        counts = Counter(sequence.output)
        expected = [8 * (t == 1) - 0.25 * counts[t] - 0.5 * (t in counts) for t in range(VOCAB_SIZE)]
        assert penalties.offsets[0].tolist() == expected
        assert set(np.flatnonzero(penalties.is_repeated[0])) == {*prompt, *counts}


def test_a_sequence_without_penalties_inherits_none():
    penalties = Penalties(1, VOCAB_SIZE, torch.device("cpu"))
    for options, expected in [({"presence_penalty": 1}, True), ({}, False)]:
        penalties.update(plan_of([(Sequence(new_job([1], **options)), 0, 1)]))
        assert (0 in penalties) == expected
