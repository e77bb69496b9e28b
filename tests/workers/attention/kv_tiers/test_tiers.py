"""Workers get the same bits from DRAM, from disk and from a sibling as by computing, whatever happens to those."""

import random
import threading

import pytest

from bench.harness.checked_streams import Streams
from moesaic.workers.attention.kv_tiers import fetch, fetcher, ledger
from moesaic.workers.attention.kv_tiers.block_memory import BlockMemory
from moesaic.workers.attention.kv_tiers.file_store import FileStore
from moesaic.workers.attention.kv_tiers.siblings import Lender
from tests.support.cache_kinds import CACHE_KINDS
from tests.support.checkpoints import write_granite
from tests.support.clusters import bits, start_cluster, wait_for
from tests.support.dense import write_dense
from tests.support.exactness import REQUESTS, one_by_one
from tests.support.prediction_layers import write_predicting

PROMPT = random.Random(1).choices(range(271), k=203)
CACHED = 192
OPTIONS = {"max_tokens": 6, "ignore_eos": True, "seed": 3, "logprobs": 2}


@pytest.fixture
def disk(tmp_path):
    return {"attention.kv_disk": "64MiB", "attention.kv_disk_path": tmp_path / "kv"}


def tier(cluster, name="ssd", worker="attention-0"):
    return cluster.workers[worker].measure().kv_tiers[name]


def await_saved(cluster, name="ssd"):
    cluster.wait_until_idle()
    wait_for(lambda: all(tier(cluster, name, own).queued_blocks == 0 for own in cluster.addresses))


def save(folder, settings, **options):
    """Runs the prompt on a cluster that then ends. Returns the answer's bits."""
    with start_cluster(folder, settings) as cluster:
        reply = cluster.client.generate(PROMPT, **OPTIONS | options)
        assert not reply.usage.cached_tokens
        wait_for(lambda: tier(cluster).written_bytes)
        await_saved(cluster)
    return bits(reply)


def cached_tokens(cluster, expected, **options):
    reply = cluster.client.generate(PROMPT, **OPTIONS | options)
    assert bits(reply) == expected
    return reply.usage.cached_tokens


@pytest.mark.parametrize("kind", CACHE_KINDS)
def test_every_kind_of_cache_comes_back_after_a_restart(tmp_path, disk, kind):
    folder = CACHE_KINDS[kind](tmp_path / "model")
    expected = save(folder, disk)
    with start_cluster(folder, disk) as cluster:
        assert cached_tokens(cluster, expected) == tier(cluster).hit_tokens == CACHED
        assert tier(cluster).read_bytes


def test_so_do_an_int8_cache_routed_experts_and_the_prediction_layers_keys(tmp_path, disk):
    folder = write_predicting(tmp_path, "deepseek_v3")[0]
    settings = disk | {"attention.kv_dtype": "int8", "attention.routed_experts": True, "speculation.method": "mtp"}
    replies = []
    for _ in range(2):
        with start_cluster(folder, settings) as cluster:
            replies.append(cluster.client.generate(PROMPT, return_routed_experts=True, **OPTIONS))
            await_saved(cluster)
    assert [reply.usage.cached_tokens for reply in replies] == [0, CACHED]
    assert bits(replies[0]) == bits(replies[1])
    assert replies[0].routed_experts == replies[1].routed_experts


def test_other_weights_kernels_and_salts_never_hit(tiny, tmp_path, disk):
    save(tiny, disk)
    save(write_granite(tmp_path / "other", residual_multiplier=0.6), disk)
    save(tiny, disk | {"kernels": "reference"}, max_tokens=1)
    save(tiny, disk, cache_salt="mine")


def test_a_context_length_that_changes_the_rotations_never_hits(tmp_path, disk):
    rope = {"rope_type": "longrope", "rope_theta": 700.0, "original_max_position_embeddings": 256, "factor": 16.0}
    folder = write_dense(
        tmp_path / "model", rope_parameters=rope | {"short_factor": [1.0] * 6, "long_factor": [3.0] * 6}
    )
    assert save(folder, disk | {"max_model_len": 256}) != save(folder, disk)


def test_contexts_that_only_begin_alike_are_each_fetched(tmp_path, disk):
    folder = CACHE_KINDS["recurrent"](tmp_path / "model")
    requests = [([*PROMPT[:40], first, *PROMPT[41:]], OPTIONS) for first in range(6)]
    for cached in (0, CACHED):
        with start_cluster(folder, disk) as cluster:
            assert all(reply.usage.cached_tokens >= cached for reply in cluster.generate_all(requests))
            await_saved(cluster)


@pytest.mark.parametrize(("name", "key"), [("dram", "kv_dram"), ("ssd", "kv_disk")])
def test_a_nodes_workers_share_a_tier_that_outlives_them(tiny, disk, name, key):
    settings = disk | {"attention.kv_disk": 0, f"attention.{key}": "64MiB", "attention.workers": 2}
    with start_cluster(tiny, settings) as cluster:
        cluster.router.set_workers(cluster.addresses, ["attention-0"])
        expected = bits(cluster.client.generate(PROMPT, **OPTIONS))
        wait_for(lambda: tier(cluster, name).written_bytes)
        await_saved(cluster, name)
        cluster.workers["attention-0"].close()
        cluster.router.set_workers({"attention-1": cluster.addresses["attention-1"]}, ["attention-1"])
        assert cached_tokens(cluster, expected) == tier(cluster, name, "attention-1").hit_tokens == CACHED


def test_a_small_cache_with_both_tiers_keeps_its_bits_through_preemption_and_cancels(tiny, disk):
    expected = one_by_one(tiny, REQUESTS)
    settings = disk | {"attention.kv_dram": "300KiB", "attention.kv_cache": "450KiB"}
    with start_cluster(tiny, settings) as cluster:
        for _ in range(3):
            cancelled = [cluster.client.stream(prompt, **options) for prompt, options in REQUESTS[:3]]
            for stream in cancelled:
                next(stream)
                stream.close()
            assert list(map(bits, cluster.generate_all(REQUESTS))) == expected
        cluster.wait_until_idle()
        assert cluster.metric("num_preemptions_total")
        assert tier(cluster).hit_tokens
        assert 0 < tier(cluster, "dram").resident_bytes <= 300 << 10


def test_the_answers_to_one_prompt_fetch_it_once(tiny, disk):
    save(tiny, disk)
    with start_cluster(tiny, disk) as cluster:
        assert len(list(cluster.client.stream(PROMPT, n=4, **OPTIONS))) > 4
        assert tier(cluster).hit_tokens == CACHED


def test_damage_is_a_miss_from_that_block_on_and_is_written_anew(tiny, tmp_path, disk):
    expected = save(tiny, disk)
    paths = sorted((tmp_path / "kv" / "blocks.v1").glob("?" * 40), key=lambda path: -path.stat().st_mtime_ns)
    paths[5].write_bytes(paths[4].read_bytes())
    for wanted in (5 * 16, CACHED):
        with start_cluster(tiny, disk) as cluster:
            assert cached_tokens(cluster, expected) == wanted
            assert tier(cluster).damaged_blocks == (0 if wanted == CACHED else 1)
            await_saved(cluster)


@pytest.mark.parametrize("fault", ["full", "not a folder"])
def test_a_disk_that_cannot_be_written_is_named_and_changes_nothing(tiny, tmp_path, disk, monkeypatch, fault):
    [expected] = one_by_one(tiny, [(PROMPT, OPTIONS)])
    if fault == "full":
        monkeypatch.setattr(ledger, "_MIN_FREE", 1.0)
    else:
        (tmp_path / "kv").write_text("")
    with start_cluster(tiny, disk) as cluster:
        assert cached_tokens(cluster, expected) == 0
        assert f"cannot write to {tmp_path}/kv" in wait_for(lambda: tier(cluster).fault)


@pytest.mark.parametrize("call", ["has", "read", "write"])
def test_a_disk_that_hangs_holds_up_no_request(tiny, disk, monkeypatch, call):
    expected = save(tiny, disk)
    is_over, usual = threading.Event(), getattr(FileStore, call)
    monkeypatch.setattr(FileStore, call, lambda *given: is_over.wait() and usual(*given))
    monkeypatch.setitem(fetcher._FIRST_TOKEN_S, "cpu", 1e-3)
    monkeypatch.setattr(fetch, "LEAST_PATIENCE_S", 0.1)
    try:
        with start_cluster(tiny, disk | {"attention.kv_cache": "450KiB"}) as cluster:
            cached_tokens(cluster, expected)
            others = list(map(bits, cluster.generate_all(REQUESTS[:4])))
            is_over.set()  # what now arrives must not land in blocks that others have taken
            assert list(map(bits, cluster.generate_all(REQUESTS[:4]))) == others
            cached_tokens(cluster, expected)
            cluster.wait_until_idle()
    finally:
        is_over.set()


def test_a_tier_that_is_slower_than_computing_is_passed_over(tiny, disk):
    expected = save(tiny, disk)
    with start_cluster(tiny, disk) as cluster:
        cluster.workers["attention-0"]._kv_tiers._sources["ssd"].tier.record(1, seconds=1)
        assert cached_tokens(cluster, expected) == tier(cluster).read_bytes == 0


def test_a_block_that_is_reused_while_it_is_copied_is_not_saved(tiny, disk, monkeypatch):
    copy, reuses = BlockMemory._copy, []

    def overtaken(memory, parts):
        if not reuses:
            reuses.append(cluster.generate_all(REQUESTS[:6]))
        copy(memory, parts)

    monkeypatch.setattr(BlockMemory, "_copy", overtaken)
    with start_cluster(tiny, disk | {"attention.kv_cache": "450KiB"}) as cluster:
        expected = bits(cluster.client.generate(PROMPT, **OPTIONS))
        wait_for(lambda: reuses)
        await_saved(cluster)
    with start_cluster(tiny, disk) as cluster:
        assert cached_tokens(cluster, expected) == 0


def hand_over(cluster, options):
    """Moves a stream from the first worker to the second. Returns its tokens."""
    cluster.router.set_workers(cluster.addresses, ["attention-0"])
    engine, is_moved = cluster.workers["attention-0"]._engine, threading.Event()
    after_step = engine._after_step
    engine._after_step = lambda *given: (after_step(*given), engine._meanwhile.send_reports(), is_moved.wait())
    stream = cluster.client.stream(PROMPT, **options)
    first = next(stream)
    cluster.router.set_workers(cluster.addresses, ["attention-1"])
    cluster.router.hand_over(["attention-0"])
    is_moved.set()
    return [token for reply in (first, *stream) for token in reply.token_ids]


@pytest.mark.parametrize("kind", ["full", "window", "recurrent"])
def test_a_stream_that_is_handed_over_takes_its_blocks_along(tmp_path, kind):
    folder = CACHE_KINDS[kind](tmp_path / "model")
    [(_, expected, _)] = one_by_one(folder, [(PROMPT, OPTIONS)])
    with start_cluster(folder, {"attention.workers": 2}) as cluster:
        assert hand_over(cluster, OPTIONS) == expected
        assert tier(cluster, "sibling", "attention-1").hit_tokens == CACHED
        assert tier(cluster, "sibling", "attention-1").read_bytes == tier(cluster, "sibling").written_bytes
        assert not cluster.router.poll().uses("attention-0")


@pytest.mark.parametrize("fault", ["dies", "freezes"])
def test_what_a_failing_sibling_has_not_sent_is_computed(tiny, monkeypatch, fault):
    [(_, expected, _)] = one_by_one(tiny, [(PROMPT, OPTIONS)])
    is_over, send = threading.Event(), Lender.send

    def send_some(lender, request):
        for number, piece in enumerate(send(lender, request)):
            if number == 5:
                assert cluster.router.poll().uses("attention-0"), "the controller must not stop it yet"
                if fault == "dies":
                    threading.Thread(target=cluster.workers["attention-0"].close).start()
                is_over.wait()
            yield piece

    monkeypatch.setattr(Lender, "send", send_some)
    monkeypatch.setitem(fetcher._FIRST_TOKEN_S, "cpu", 1e-3)
    monkeypatch.setattr(fetch, "LEAST_PATIENCE_S", 2)
    with start_cluster(tiny, {"attention.workers": 2}) as cluster:
        try:
            assert hand_over(cluster, OPTIONS) == expected
        finally:
            is_over.set()
        assert 0 < tier(cluster, "sibling", "attention-1").hit_tokens <= 5 * 16


def test_a_request_that_goes_to_a_less_busy_worker_pulls_its_prefix(tiny):
    with start_cluster(tiny, {"attention.workers": 2}) as cluster:
        expected = bits(cluster.client.generate(PROMPT, **OPTIONS))
        list(cluster.client.stream(PROMPT, n=8, **OPTIONS))
        assert sum(tier(cluster, "sibling", own).hit_tokens for own in cluster.addresses) == CACHED
        assert cached_tokens(cluster, expected) == CACHED


def test_streams_go_on_from_the_tiers_when_their_worker_is_lost(tiny, disk):
    settings = disk | {"attention.workers": 2, "attention.kv_cache": "450KiB"}
    with start_cluster(tiny, settings) as cluster, Streams(cluster.client, REQUESTS[:6]) as streams:
        wait_for(lambda: cluster.router.poll().open_jobs["attention-0"])
        cluster.workers["attention-0"].close()
        streams.await_turn()
        wait_for(lambda: tier(cluster, worker="attention-1").hit_tokens)
    assert not streams.faults
