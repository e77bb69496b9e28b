"""KV tiers and speculation in a real cluster, whose workers are killed and drained."""

import random
import subprocess
import sys

import pytest

from bench.harness.checked_streams import Streams, await_settled, await_true, kill
from bench.serving import Serving
from moesaic.router.client import Client
from tests.support.clusters import bits, http_get
from tests.support.dense import write_dense
from tests.support.exactness import one_by_one

pytestmark = pytest.mark.slow

OPTIONS = {"ignore_eos": True, "logprobs": 1, "seed": 1, "logit_bias": dict.fromkeys([97, 98], 14)}
SHORT = [(random.Random(seed).choices(range(271), k=300), OPTIONS | {"max_tokens": 40}) for seed in range(4)]
LONG = [(prompt, OPTIONS | {"max_tokens": 3000}) for prompt, _ in SHORT[:2]]


def test_streams_keep_their_bits_through_a_kill_and_a_drain(tiny, tmp_path):
    expected = one_by_one(tiny, SHORT + LONG, {"speculation.method": "off"})
    settings = {"experts.workers": 0, "attention.workers": 2, "attention.threads": 1, "drain_timeout_s": 0.1}
    settings |= {"attention.kv_disk": "64MiB", "attention.kv_disk_path": tmp_path / "kv", "speculation.tokens": 1}
    settings |= {"speculation.method": "auto", "speculation.draft_model": write_dense(tmp_path / "draft")}
    with Serving(str(tiny), settings=settings) as serving, Client(serving.wait_until_ready().address) as client:
        assert [bits(client.generate(prompt, **options)) for prompt, options in SHORT] == expected[:4]
        with Streams(client, SHORT) as streams:
            await_settled(client, without=kill(client, "attention"))
            streams.await_turn()
        assert not streams.faults

        opened = [client.stream(prompt, **options) for prompt, options in LONG for _ in range(2)]
        firsts = list(map(next, opened))
        client.scale(attention=1)
        for index, (first, stream) in enumerate(zip(firsts, opened, strict=True)):
            assert [token for reply in (first, *stream) for token in reply.token_ids] == expected[4 + index // 2][1]
        assert "answer handed over" in serving.output

        await_true(lambda: [own.kv_tiers["ssd"].written_bytes > 0 for own in client.status().workers] == [True])
        metrics = http_get(f"{serving.http_url}/metrics")[1]
        assert "moesaic_kv_tier_written_bytes_total{" in metrics
        assert "moesaic_speculation_accepted_tokens_total{" in metrics
        command = [sys.executable, "-m", "moesaic.cluster", "status", "--address", serving.address]
        shown = subprocess.check_output(command, text=True)
        assert "KV tier in SSD" in shown
        assert "drafts (draft)" in shown
