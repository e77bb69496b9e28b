from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moesaic.protos.contracts.roles import Role
from moesaic.protos.contracts.settings import AttentionSettings
from moesaic.protos.errors import ConfigError
from moesaic.workers.attention.execution.kv_cache import KvCache
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.exchange.device.outbox import Outbox
from moesaic.workers.exchange.protocol.payloads import Payloads
from moesaic.workers.footprint import (
    FootprintSettings,
    attention_room,
    dram_budget,
    footprint,
    gpu_kv_budget,
    hbm_budget,
)
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.model import open_model
from moesaic.workers.weight_sizes import WeightSizes

GIB = 1 << 30
SIZES = st.integers(0, 100 * GIB)
COUNTS = st.integers(1, 4096)
WEIGHTS = WeightSizes("float32", GIB, (1 << 20,), 8 << 20)
ATTENTION = AttentionSettings(GIB, False, True, True, max_batch_tokens=64, max_running=1, max_model_len=1000)
WORKERS = st.builds(
    FootprintSettings,
    role=st.sampled_from([Role.ATTENTION, Role.EXPERT]),
    device=st.sampled_from(["cpu", "cuda"]),
    weights=st.just(WEIGHTS),
    max_model_len=COUNTS,
    max_running=COUNTS,
    max_batch_tokens=COUNTS,
    peers=st.integers(0, 8),
    link_format=st.sampled_from(["exact", "compact"]),
    uses_nccl=st.booleans(),
    uses_ipc=st.booleans(),
    kv_cache_bytes=SIZES,
    share_bytes=SIZES,
    hbm_bytes=SIZES,
    dram_bytes=st.none() | SIZES,
)


@pytest.fixture(scope="module")
def model(tiny):
    return open_model(tiny)


def total_bytes(spec, worker):
    memory = footprint(spec, worker)
    return sum(memory.host.values()) + sum(memory.gpu.values())


@given(WORKERS, st.sampled_from(["max_model_len", "max_running", "max_batch_tokens", "kv_cache_bytes"]), COUNTS)
def test_a_higher_limit_never_takes_less_memory(model, worker, limit, more):
    raised = replace(worker, **{limit: getattr(worker, limit) + more})
    assert total_bytes(model.spec, raised) >= total_bytes(model.spec, worker)


@given(WORKERS)
def test_experts_keep_within_their_budgets_and_use_dram_unless_hbm_holds_them_all(model, worker):
    memory = footprint(model.spec, worker)
    in_hbm = memory.gpu.get("experts", 0)
    budget_bytes = worker.share_bytes if worker.dram_bytes is None else min(worker.dram_bytes, worker.share_bytes)
    assert in_hbm == (min(worker.hbm_bytes, worker.share_bytes) if worker.device == "cuda" else 0)
    assert memory.host.get("experts", 0) == (0 if in_hbm == worker.share_bytes else budget_bytes)
    assert min([*memory.host.values(), *memory.gpu.values()]) > 0


@given(WORKERS)
def test_a_node_reserves_what_a_worker_holds_for_good(model, worker):
    memory = footprint(model.spec, worker)
    assert memory.reserved_bytes >= sum(memory.host.get(part, 0) for part in ("process", "dense weights", "KV cache"))


def test_each_sequence_adds_its_rows_of_the_real_tables(model):
    spec = model.spec
    decoder = Decoder(model, load_kernels("reference", torch.float32, 1), ATTENTION.max_model_len)
    penalties = Penalties(1, spec.vocab_size, torch.device("cpu"))
    row_bytes = KvCache(decoder, 1, 1).tables.nbytes + penalties.offsets.nbytes + penalties.is_repeated.nbytes
    worker = FootprintSettings(Role.ATTENTION, "cuda", WEIGHTS, ATTENTION.max_model_len, 1, 64, running=1)
    assert total_bytes(spec, replace(worker, max_running=11)) - total_bytes(spec, worker) == 10 * row_bytes
    assert attention_room(spec, replace(ATTENTION, max_running=10)) == GIB + 10 * row_bytes
    assert spec.cache.block_bytes(4) == decoder.block_bytes


def test_an_expert_worker_has_an_outbox_for_each_ipc_link_and_one_set_of_buffers(model):
    spec = model.spec
    worker = FootprintSettings(Role.EXPERT, "cuda", WEIGHTS, 1000, 1, 4096, peers=1, uses_ipc=True)
    one, three = (footprint(spec, replace(worker, peers=peers)).gpu for peers in (1, 3))
    sizes = Payloads(spec.width, spec.top_k, "float32", "exact").buffer_sizes(4096)
    outbox = Outbox([own.replies_bytes for own in sizes], torch.device("cpu"))
    assert three["links"] == pytest.approx(3 * outbox.size_bytes, rel=0.001)
    assert three["buffers"] == one["buffers"] > sizes[0].request_bytes + sizes[0].replies_bytes


@given(SIZES, SIZES, SIZES, st.booleans())
def test_an_automatic_budget_fits_and_takes_from_experts_nothing_that_they_have(share, spare, taken, awaits_links):
    assert 0 <= dram_budget(share, spare) <= min(share, spare)
    assert min(share, taken) <= hbm_budget(share, spare + taken, taken, awaits_links) <= min(share, spare + taken)


def test_only_an_automatic_kv_cache_shrinks_to_what_the_gpu_has_left():
    automatic = replace(ATTENTION, kv_cache_may_shrink=True)
    assert gpu_kv_budget(ATTENTION, 3 * GIB, 1000) == gpu_kv_budget(automatic, 9 * GIB, 1000) == GIB
    assert gpu_kv_budget(automatic, 2 * GIB + 1000, 1000) == 1000
    for settings, left_bytes in [(ATTENTION, GIB - 1), (automatic, 999)]:
        with pytest.raises(ConfigError, match="too little for the KV cache"):
            gpu_kv_budget(settings, 2 * GIB + left_bytes, 1000)
