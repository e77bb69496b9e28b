"""Speculation, pulled blocks and split requests with Triton's kernels: on the GPU if there is one, or interpreted."""

import contextlib
import threading
from functools import partial

import pytest
from triton.runtime import interpreter

from bench.harness.bare_workers import LOOPBACK, attention_settings, sole_holder, worker_settings
from bench.harness.device import DEVICE, ON_GPU
from moesaic.protos.contracts.settings import SpeculationSettings
from moesaic.protos.worker_pb2 import Split
from moesaic.workers.attention.kv_tiers import fetch, fetcher
from moesaic.workers.attention.splitting import payoff, splitter
from moesaic.workers.attention.worker import AttentionWorker
from tests.support.checkpoints import write_granite
from tests.support.families import write_family
from tests.support.prediction_layers import write_predicting
from tests.workers.exchange.ipc.interpreted import use_triton
from tests.workers.streams import answers

pytestmark = pytest.mark.slow

TOKENS = 60 if ON_GPU else 5


@pytest.fixture(autouse=True)
def triton(monkeypatch):
    use_triton(monkeypatch.setattr)


def worker_for(folder, **changes):
    own = attention_settings(**{"max_batch_tokens": 4, "max_running": 1, "max_model_len": 256} | changes)
    settings = worker_settings(folder, DEVICE.type, link="gloo", peer_timeout_s=200)  # NCCL refuses to share a GPU
    return contextlib.closing(AttentionWorker(settings, own, {}, sole_holder(folder)))


@pytest.mark.parametrize("method", ["suffix", "draft", "mtp"])
def test_drafts_in_padded_graphs_change_no_bit(tmp_path, method):
    folder = (
        write_predicting(tmp_path, "glm4_moe", depth=1)[0]
        if method == "mtp"
        else write_granite(tmp_path, num_hidden_layers=1)
    )
    with worker_for(folder, cuda_graphs=False) as worker:
        expected = answers(worker.info.address, [[5, 5, 5]], TOKENS)
    speculation = SpeculationSettings(method, 2, draft_folder=folder if method == "draft" else None)
    with worker_for(folder, speculation=speculation) as worker:
        assert answers(worker.info.address, [[5, 5, 5]], TOKENS) == expected
        counts = worker.measure().speculation
    assert counts.drafted_tokens
    assert method != "draft" or counts.accepted_tokens == counts.drafted_tokens


def test_blocks_from_a_sibling_change_no_bit(tmp_path, monkeypatch):
    monkeypatch.setitem(fetcher._FIRST_TOKEN_S, DEVICE.type, 1.0)
    monkeypatch.setattr(fetch, "LEAST_PATIENCE_S", 10)
    folder, prompt = write_granite(tmp_path, num_hidden_layers=1), list(range(200 if ON_GPU else 18))
    settings = {"cuda_graphs": False, "max_batch_tokens": 32}
    with worker_for(folder, **settings) as first, worker_for(folder, **settings) as second:
        expected = answers(first.info.address, [prompt], 2)
        assert answers(second.info.address, [prompt], 2, cached_at=[str(first.info.address)]) == expected
        assert second.measure().kv_tiers["sibling"].hit_tokens == len(prompt) // 16 * 16


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_a_request_that_two_workers_share_keeps_its_bits(tmp_path, monkeypatch, family):
    monkeypatch.setattr(payoff, "_ALONE_STEPS", 0)
    monkeypatch.setattr(payoff, "_SHARED_STEPS", TOKENS)
    monkeypatch.setattr(splitter, "_LEAST_RANGE_TOKENS", 2)
    if not ON_GPU:  # the interpreter keeps the running kernel's state in one place for all threads
        launch, one_at_a_time = interpreter.GridExecutor.__call__, threading.RLock()

        def launch_in_turn(*arguments, **options):
            with one_at_a_time:
                return launch(*arguments, **options)

        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_in_turn)
    write = write_granite if family == "granitemoe" else partial(write_family, model_type=family)
    folder, prompt, tokens = write(tmp_path, num_hidden_layers=2), list(range(150 if ON_GPU else 5)), TOKENS - 2
    settings = {"cuda_graphs": ON_GPU, "prefix_cache": False, "split": 2, "max_batch_tokens": 32}
    with worker_for(folder, **settings) as owner, worker_for(folder, **settings) as helper:
        split = Split(helpers=[f"{LOOPBACK}:{helper._long_prompts.sibling_port}"], by_tokens=2, by_heads=2)
        assert answers(owner.info.address, [prompt], tokens, split=split) == answers(
            helper.info.address, [prompt], tokens
        )
        counts = owner.measure().split
    assert (counts.shared_tokens > 0, counts.shared_steps > 0, counts.lost_parts) == (True, True, 0)
