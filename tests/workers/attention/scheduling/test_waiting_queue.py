from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.waiting_queue import WaitingQueue


def add(queue, arrived_s=0, **fields):
    queue.add(sequence := Sequence(Job(**fields), arrived_s))
    return sequence


def serve(queue, tokens=10):
    queue.take(sequence := queue.first())
    queue.charge(sequence, tokens)
    queue.close(sequence)
    return sequence


@given(st.integers(1, 5), st.integers(1, 50), st.integers(1, 50))
def test_tenants_get_tokens_by_share_whatever_their_sizes_and_priorities(share, small, large):
    queue, tokens, sizes = WaitingQueue(), Counter(), {"a": small, "b": large}
    for _ in range(300):
        add(queue, tenant="a", share=share, handicap_s=1000)
        add(queue, tenant="b", handicap_s=-1000)
    for _ in range(299):
        tenant = queue.first().tenant
        serve(queue, sizes[tenant])
        tokens[tenant] += sizes[tenant]
        assert abs(tokens["a"] / share - tokens["b"]) <= 50


def test_a_newcomer_is_served_at_once_but_has_saved_nothing_up():
    queue = WaitingQueue()
    for _ in range(200):
        add(queue, tenant="old")
    for _ in range(100):
        serve(queue)
    for _ in range(10):
        add(queue, tenant="new")
    assert Counter(serve(queue).tenant for _ in range(10)) == {"old": 5, "new": 5}


def test_a_low_priority_waits_out_its_handicap_and_no_longer():
    queue = WaitingQueue()
    patient = add(queue, handicap_s=20.5)
    served = [(add(queue, arrived_s=now_s), serve(queue))[1] for now_s in range(40)]
    assert served.index(patient) == 21


def test_the_preempted_come_first():
    queue = WaitingQueue()
    queue.take(preempted := add(queue, handicap_s=100))
    add(queue, tenant="other")
    queue.put_back(preempted)
    assert (len(queue), queue.first()) == (2, preempted)
