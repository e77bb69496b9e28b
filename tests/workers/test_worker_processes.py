"""Workers in real processes, over each link between GPUs if there is a GPU, and over the CPU's best link if not."""

import contextlib
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from bench.harness.bare_workers import (
    EXPERT_ID,
    LOOPBACK,
    AttentionProcess,
    ExpertProcess,
    attention_settings,
    sole_holder,
    worker_settings,
)
from bench.harness.device import DEVICE, ON_GPU, synchronize
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.contracts.settings import MAX_UNREAD_STEPS
from moesaic.workers.attention.worker import AttentionWorker
from moesaic.workers.models.model import open_model
from tests.workers.streams import answers, open_streams

PROMPTS = [random.Random(length).choices(range(271), k=length) for length in (3, 40, 600)]
TOKENS = MAX_UNREAD_STEPS + 16  # so a worker cannot finish before a test has acted on the first tokens
ATTENTION = {"max_running": 130, "micro_batches": 2}
FIRST, SECOND = EXPERT_ID, "expert-1"
FREEZE_TIMEOUT_S = 4 if ON_GPU else 2  # processes that share a GPU wait for their turns on it


@pytest.fixture(params=["nccl", "ipc"] if ON_GPU else ["auto"], ids="over_{}".format)
def changes(request):
    """To every worker's settings."""
    return {"link": request.param, "threads": 1}


@pytest.fixture(scope="module")
def colocated(tiny):
    """The answers of a worker that has no link."""
    with attention_worker(tiny, {}, sole_holder(tiny), {"threads": 1}) as worker:
        assert bool(worker.measure().gpu.memory_used_bytes) == ON_GPU
        return answers(worker.info.address, PROMPTS, TOKENS)


@contextlib.contextmanager
def attention_worker(folder, peers, placement, changes):
    settings = worker_settings(folder, DEVICE.type, **changes), attention_settings(**ATTENTION)
    with contextlib.closing(AttentionWorker(*settings, addresses(peers), placement)) as worker:
        yield worker
    synchronize()  # a transfer that was left running would hang here


@contextlib.contextmanager
def linked_workers(folder, placement, changes):
    """An attention worker in this process, and by their ids the expert workers' processes."""
    with contextlib.ExitStack() as stack:
        peers = {}
        for name in sorted(placement.worker_ids):
            peer = ExpertProcess(folder, DEVICE.type, worker_id=name, held=placement.held_by(name), changes=changes)
            peers[name] = stack.enter_context(peer)
        worker = stack.enter_context(attention_worker(folder, peers, placement, changes))
        links = worker.info.status.links
        assert set(links) == set(peers)
        assert changes["link"] == "auto" or all(link.startswith(changes["link"]) for link in links.values())
        yield worker, peers


def addresses(peers):
    return {name: peer.address for name, peer in peers.items()}


def two_holders(folder, copies):
    spec = open_model(folder).spec
    return place_experts({FIRST: LOOPBACK, SECOND: LOOPBACK}, even_loads(spec.moe_layer_count, spec.experts), copies)


def used_experts(peer):
    """The experts that it was asked for since the last call."""
    return {(layer, expert) for layer, load in enumerate(peer.take_load()) for expert, rows in enumerate(load) if rows}


def await_link(worker, name):
    deadline_s = time.monotonic() + 30
    while name not in worker.measure().links:
        assert time.monotonic() < deadline_s, "the link never came back"
        time.sleep(0.01)


def test_the_link_changes_no_bit_and_a_killed_peer_strands_the_worker_but_spares_the_device(tiny, changes, colocated):
    with linked_workers(tiny, sole_holder(tiny), changes) as (worker, peers):
        assert answers(worker.info.address, PROMPTS, TOKENS) == colocated
        with open_streams(worker.info.address, PROMPTS, TOKENS) as streams:
            streams.begin()
            peers[FIRST].process.kill()
            streams.read_until(lambda: streams.stranded)
        assert "reaches no expert worker" in streams.stranded
    assert torch.ones(8, device=DEVICE).sum() == 8


@pytest.mark.slow
def test_a_second_link_takes_over_from_a_peer_that_is_killed_in_mid_stream(tiny, changes, colocated):
    with (
        linked_workers(tiny, two_holders(tiny, copies=2), changes) as (worker, peers),
        open_streams(worker.info.address, PROMPTS, TOKENS) as streams,
    ):
        streams.begin()
        assert used_experts(peers[FIRST])
        peers[FIRST].process.kill()
        assert streams.finish() == colocated
        assert set(worker.measure().links) == {SECOND}


@pytest.mark.slow
def test_a_frozen_peer_is_left_out_and_changes_no_bit_when_it_wakes(tiny, changes, colocated):
    changes |= {"peer_timeout_s": FREEZE_TIMEOUT_S}
    with linked_workers(tiny, two_holders(tiny, copies=2), changes) as (worker, peers):
        with open_streams(worker.info.address, PROMPTS, TOKENS) as streams:
            streams.begin()
            peers[FIRST].process.send_signal(signal.SIGSTOP)
            streams.read_until(lambda: FIRST not in worker.measure().links)
            peers[FIRST].process.send_signal(signal.SIGCONT)  # it may now answer a call that was given up
            assert streams.finish() == colocated
        await_link(worker, FIRST)
        peers[FIRST].take_load()
        assert answers(worker.info.address, PROMPTS, 16) == [own[:16] for own in colocated]
        assert used_experts(peers[FIRST])


@pytest.mark.slow
def test_calls_of_two_attention_workers_are_merged_and_change_no_bit(tiny, changes, colocated):
    with contextlib.ExitStack() as stack:
        peer = stack.enter_context(ExpertProcess(tiny, DEVICE.type, changes=changes))
        second = changes | {"id": "attention-1", "number": 1}
        other = stack.enter_context(AttentionProcess(tiny, DEVICE.type, peer.address, second, ATTENTION))
        worker = stack.enter_context(attention_worker(tiny, {FIRST: peer}, sole_holder(tiny), changes))
        callers = [worker.info.address, other.address]
        peer.slow_down(0.03)
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(lambda address, prompt: answers(address, [prompt], 16), callers, PROMPTS[1:]))
        assert results == [[own[:16]] for own in colocated[1:]]
        assert 2 in peer.pass_rows()  # each caller decodes one row at a time


@pytest.mark.slow
def test_experts_move_under_open_streams_and_change_no_bit(tiny, changes, colocated):
    old = two_holders(tiny, copies=1)
    new = replace(old.renamed({FIRST: SECOND, SECOND: FIRST}), version=old.version + 1)
    with (
        linked_workers(tiny, old, changes) as (worker, peers),
        open_streams(worker.info.address, PROMPTS, TOKENS) as streams,
    ):
        streams.begin()
        for name, peer in peers.items():
            peer.hold(new.held_by(name), keep_old=True)
        worker.place(addresses(peers), new)
        streams.read_until(lambda: worker.measure().placement_version == new.version)
        for name, peer in peers.items():
            peer.hold(new.held_by(name))
        assert streams.finish() == colocated
        for name, peer in peers.items():
            assert peer.count_experts() == len(new.held_by(name))
            assert used_experts(peer) & set(new.held_by(name))


@pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")
def test_gpu_attention_can_use_cpu_experts(tiny, colocated):
    with ExpertProcess(tiny, "cpu") as peer, attention_worker(tiny, {FIRST: peer}, sole_holder(tiny), {}) as worker:
        assert "staged" in worker.info.status.links[FIRST]
        for [staged], own in zip(answers(worker.info.address, PROMPTS, 1), colocated, strict=True):
            assert staged.logprob == pytest.approx(own[0].logprob, abs=0.1)  # the kernel sets round differently
