"""Whole tiny models over `ipc` links between real processes, against a colocated worker with the same kernels."""

import contextlib
import signal
from dataclasses import replace

import pytest

from bench.harness.bare_workers import LOOPBACK, ExpertProcess, attention_settings, sole_holder, worker_settings
from bench.harness.device import DEVICE, ON_GPU, lacks_fp8
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.workers.attention.worker import AttentionWorker
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.models.model import open_model
from tests.support.capture import SimulatedCapture
from tests.support.checkpoints import write_granite
from tests.support.families import write_family, write_fp8
from tests.workers.exchange.ipc.interpreted import use_triton
from tests.workers.streams import answers, open_streams

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # three interpreters poll on the same cores

PROMPTS = [[5, 99, 7, 200, 31], [17], [3, 1]]
TOKENS = 80 if ON_GPU else 4  # more than a worker can make before a test has acted on the first
FIRST, SECOND = "expert-0", "expert-1"
IPC = {"link": "ipc", "peer_timeout_s": 4}


@pytest.fixture(scope="module", autouse=True)
def triton():
    with pytest.MonkeyPatch.context() as patch:
        use_triton(patch.setattr)
        yield


@pytest.fixture(scope="module")
def granite(tmp_path_factory, triton):
    """Its folder, and the answers of a colocated worker that has no graphs."""
    folder = write_granite(tmp_path_factory.mktemp("ipc"), num_hidden_layers=2)
    return folder, colocated_answers(folder, TOKENS)


def colocated_answers(folder, tokens):
    with attention_worker(folder, {}, sole_holder(folder), cuda_graphs=False) as worker:
        return answers(worker.info.address, PROMPTS, tokens)


def attention_worker(folder, peers, placement, **changes):
    own = attention_settings(**{"max_batch_tokens": 4, "max_running": 4, "micro_batches": 2} | changes)
    addresses = {name: peer.address for name, peer in peers.items()}
    return contextlib.closing(AttentionWorker(worker_settings(folder, DEVICE.type, **IPC), own, addresses, placement))


@contextlib.contextmanager
def linked(folder, names, copies=1, links=(), **changes):
    """`links` names the kind of each that is not `ipc`."""
    kinds = dict.fromkeys(names, "ipc") | dict(links)
    spec = open_model(folder).spec
    placement = place_experts(dict.fromkeys(names, LOOPBACK), even_loads(spec.moe_layer_count, spec.experts), copies)
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(
                ExpertProcess(
                    folder,
                    DEVICE.type,
                    worker_id=name,
                    held=placement.held_by(name),
                    changes=IPC | {"link": kinds[name]},
                )
            )
            for name in names
        }
        worker = stack.enter_context(attention_worker(folder, peers, placement, **changes))
        assert {name: own.split()[0] for name, own in worker.info.status.links.items()} == kinds
        yield worker, peers


def test_a_step_with_its_micro_batches_is_one_graph_and_has_the_bits_of_a_colocated_one(granite):
    folder, expected = granite
    with linked(folder, [FIRST]) as (worker, peers):
        peers[FIRST].take_load()
        replays = SimulatedCapture.replays
        assert answers(worker.info.address, PROMPTS, TOKENS) == expected
        tokens = sum(len(prompt) + TOKENS - 1 for prompt in PROMPTS)
        assert {sum(layer) for layer in peers[FIRST].take_load()} == {tokens * open_model(folder).spec.top_k}
        assert peers[FIRST].pass_rows() == []
        assert ON_GPU or TOKENS < SimulatedCapture.replays - replays <= TOKENS + 3


def test_a_frozen_peer_is_left_out_and_comes_back_and_then_replaces_a_killed_one_with_no_new_capture(granite):
    folder, expected = granite
    with linked(folder, [FIRST, SECOND], copies=2, micro_batches=None) as (worker, peers):
        captures = SimulatedCapture.captures
        with open_streams(worker.info.address, PROMPTS, TOKENS) as streams:
            streams.begin()
            peers[FIRST].process.send_signal(signal.SIGSTOP)
            streams.read_until(lambda: FIRST not in worker.measure().links)
            peers[FIRST].process.send_signal(signal.SIGCONT)  # it may now answer a call that was given up
            assert streams.finish() == expected
        with open_streams(worker.info.address, PROMPTS, TOKENS) as streams:
            streams.begin()
            assert FIRST in worker.measure().links
            peers[SECOND].process.kill()
            assert streams.finish() == expected
        assert set(worker.measure().links) == {FIRST}
        assert SimulatedCapture.captures == captures


def test_a_survivor_without_copies_has_its_host_load_the_lost_experts_and_the_last_death_strands_the_worker(granite):
    folder, expected = granite
    with linked(folder, [FIRST, SECOND], cuda_graphs=False) as (worker, peers):
        with open_streams(worker.info.address, PROMPTS, TOKENS) as streams:
            streams.begin()
            peers[FIRST].process.kill()
            assert streams.finish() == expected
        assert peers[SECOND].pass_rows()
        with open_streams(worker.info.address, PROMPTS, TOKENS) as streams:
            streams.begin()
            peers[SECOND].process.kill()
            streams.read_until(lambda: streams.stranded)
        assert all(own == whole[: len(own)] for own, whole in zip(streams.entries, expected, strict=True))


def test_beside_a_link_that_the_host_drives_graphs_hold_the_split_and_outlast_that_link(granite, monkeypatch):
    (folder, expected), other = granite, "nccl" if ON_GPU else "gloo"
    end_of = LinkEnd.of
    monkeypatch.setattr(LinkEnd, "of", lambda *given: replace(end_of(*given), transports=("ipc", other)))
    with linked(folder, [FIRST, SECOND], links={SECOND: other}) as (worker, peers):
        with open_streams(worker.info.address, PROMPTS, TOKENS) as streams:
            streams.begin()
            assert peers[SECOND].pass_rows()
            assert not worker._experts.is_recordable
            captures = SimulatedCapture.captures
            peers[SECOND].process.kill()
            assert streams.finish() == expected
        assert SimulatedCapture.captures == captures


@pytest.mark.skipif(lacks_fp8(), reason="this GPU has no FP8")
def test_an_fp8_model_with_latent_attention_sends_fp8_rows_and_changes_no_bit(tmp_path):
    folder = write_fp8(write_family(tmp_path / "plain", "deepseek_v3", num_hidden_layers=2), tmp_path / "fp8")
    with linked(folder, [FIRST], max_batch_tokens=8, micro_batches=1, cuda_graphs=False) as (worker, peers):
        assert worker._experts._end.terms.fp8_group
        linked_answers = answers(worker.info.address, PROMPTS, 2)
        assert peers[FIRST].pass_rows() == []
    assert linked_answers == colocated_answers(folder, 2)
