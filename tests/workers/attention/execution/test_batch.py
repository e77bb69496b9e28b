import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.execution.batch import HostBatch
from moesaic.workers.attention.scheduling.sequence import Sequence
from tests.support.step_plans import plan_of

TABLES = np.random.default_rng(0).permutation(2 * 8 * 5).astype(np.int32).reshape(2, 8, 5)
spans = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 30), st.integers(0, 1)), min_size=1, max_size=8)


def batch_of(spans):
    """Each span is a start, a length, and the number of the prompt's tokens that are left after it."""
    chunks = [(Sequence(Job(prompt=range(7, 7 + start + n + left))), start, start + n) for start, n, left in spans]
    return HostBatch.of(plan_of(chunks), TABLES)


def entries(batch):
    """For each token: its sequence, id, position and two slots, and whether its logits are wanted."""
    owners = batch.sequence_ids.repeat(np.diff(batch.starts))
    return [(owners[index], *batch.tokens[:, index], index in batch.wanted) for index in range(batch.size)]


@given(spans)
def test_each_token_has_its_position_and_a_slot_in_each_group(spans):
    assert entries(batch_of(spans)) == [
        (
            owner,
            7 + position,
            position,
            *TABLES[:, owner, position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS,
            position == start + length + left - 1,
        )
        for owner, (start, length, left) in enumerate(spans)
        for position in range(start, start + length)
    ]


@given(spans, st.integers(1, 4))
def test_micro_batches_are_even_and_keep_every_position_in_order(spans, count):
    batch = batch_of(spans)
    parts = batch.cut(count)
    assert [entry for part in parts for entry in entries(part)] == entries(batch)
    assert len(parts) == min(count, batch.size)
    assert max(part.size for part in parts) - min(part.size for part in parts) <= 1
    assert all(np.diff(part.starts).all() for part in parts)
