"""`attention.kv_dtype: int8` on tiny models: it is as exact as any cache, close to the plain one, and smaller."""

import pytest
import torch

from bench.harness.bare_workers import new_job
from moesaic.protos.errors import ConfigError, MoesaicError
from moesaic.router.messages.join_replies import join_replies
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.footprint import sequence_kv_bytes
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import write_granite
from tests.support.clusters import bits, local_layout, start_cluster
from tests.support.exactness import REQUESTS, one_by_one
from tests.support.families import write_family
from tests.support.hybrid_families import write_hybrid
from tests.support.runners import assemble, scored_tokens
from tests.workers.models.deepseek.checkpoints import write_sparse

INT8 = {"attention.kv_dtype": "int8"}
SOME = REQUESTS[:6]
WRITERS = {"gpt_oss": write_family, "deepseek_v3": write_family, "qwen3_5_moe": write_hybrid, "gemma4": write_hybrid}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("int8"), torch.bfloat16)


@pytest.fixture(scope="module")
def alone(folder):
    return one_by_one(folder, SOME, INT8)


def test_chunks_company_and_the_prefix_cache_change_no_bit(folder, alone):
    with start_cluster(folder, INT8 | {"attention.max_batch_tokens": 23, "experts.workers": 2}) as cluster:
        cold, warm = cluster.generate_all(SOME), cluster.generate_all(SOME)
    assert list(map(bits, cold)) == list(map(bits, warm)) == alone
    assert any(reply.usage.cached_tokens for reply in warm)


def test_a_preempted_sequence_keeps_its_bits(folder, alone):
    prompt, options = SOME[0]
    options = options | {"n": 3}  # which start together
    room_bytes = sequence_kv_bytes(open_model(folder).with_kv_dtype("int8").spec, "bfloat16", len(prompt) + 64)
    with start_cluster(folder, INT8 | {"attention.kv_cache": room_bytes}) as cluster:
        replies = list(cluster.client.stream(prompt, **options))
        assert cluster.metric("num_preemptions_total") > 0
    assert [bits(join_replies(own for own in replies if own.index == index)) for index in range(3)] == [alone[0]] * 3


def test_a_stream_keeps_its_bits_when_its_worker_dies(folder, alone, monkeypatch):
    steps, run = [], ModelRunner.run

    def crash_once(runner, plan):
        steps.append(plan)
        return run(runner, plan) if len(steps) != 12 else 1 // 0

    with start_cluster(folder, INT8 | {"attention.workers": 2, "speculation.method": "off"}) as cluster:
        monkeypatch.setattr(ModelRunner, "run", crash_once)
        assert list(map(bits, cluster.generate_all(SOME[:1]))) == alone[:1]
        assert cluster.metric("interruptions_total")


def test_a_budget_holds_nearly_twice_the_tokens_under_another_fingerprint(folder):
    prompt = list(range(200)) * 2
    budget = {"attention.kv_cache": sequence_kv_bytes(open_model(folder).with_kv_dtype("int8").spec, "bfloat16", 416)}
    with start_cluster(folder, budget) as plain, start_cluster(folder, budget | INT8) as small:
        before = plain.client.generate(prompt[:200], max_tokens=1)
        with pytest.raises(MoesaicError, match="KV cache"):
            plain.client.generate(prompt[:230], max_tokens=1)
        assert small.client.generate(prompt, max_tokens=1).system_fingerprint != before.system_fingerprint


@pytest.mark.parametrize("family", WRITERS)
def test_each_kind_of_layer_stays_close_to_its_plain_cache(tmp_path, family):
    written = WRITERS[family](tmp_path, family)

    def scores(kv_dtype, batch_tokens):
        runner = assemble(open_model(written).with_kv_dtype(kv_dtype), load_kernels("auto", torch.float32, 1))
        job = new_job(list(range(5, 95)), max_tokens=1, logprobs=0, prompt_logprobs=0)
        return torch.tensor([entry.logprob for entry in scored_tokens(runner, [job], batch_tokens)[0][:-1]])

    rounded = scores("int8", 512)
    assert 0 < (rounded - scores("auto", 512)).abs().median() < 0.05  # Gemma does not scale its scores down
    assert torch.equal(rounded, scores("int8", 7))


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_sparse_attention_is_refused_before_any_worker_starts(tmp_path, family):
    with pytest.raises(ConfigError, match="kv_dtype is int8, which this model's sparse attention cannot use"):
        local_layout(write_sparse(tmp_path, family), INT8)
