"""A prefill pool, split requests and the learned scheduler in a real cluster, whose workers are killed and resized."""

import subprocess
import sys

import pytest

from bench.harness.checked_streams import Streams, await_settled, await_true, kill
from bench.serving import Serving
from moesaic.router.client import Client
from tests.support.clusters import bits, http_get
from tests.support.exactness import one_by_one
from tests.support.long_prompts import OPTIONS, PROMPT

pytestmark = pytest.mark.slow

REQUESTS = [(PROMPT[start:], OPTIONS) for start in range(4)]


def test_streams_keep_their_bits_while_the_pool_comes_and_goes(tiny):
    expected = one_by_one(tiny, REQUESTS)
    settings = {"experts.workers": 1, "attention.workers": 2, "prefill.workers": 1, "attention.split": "auto"}
    settings |= {"attention.max_batch_tokens": 32, "router.scheduling": "learned", "peer_timeout_s": 5}
    with Serving(str(tiny), settings=settings) as serving, Client(serving.wait_until_ready().address) as client:

        def total(part, field):
            return sum(getattr(getattr(own, part), field) for own in client.status().workers)

        assert bits(client.generate(REQUESTS[0][0], **OPTIONS)) == expected[0]
        await_true(lambda: total("prefill", "delivered_tokens") == 384)
        with Streams(client, REQUESTS[1:3]) as streams:
            await_settled(client, without=kill(client, "prefill"))
        assert not streams.faults

        command = [sys.executable, "-m", "moesaic.cluster", "scale", "--prefill", "0", "--address", serving.address]
        assert "prefill" not in subprocess.check_output(command, text=True).splitlines()[-1]
        assert bits(client.generate(REQUESTS[3][0], **OPTIONS)) == expected[3]
        await_true(lambda: total("split", "shared_tokens"))
        metrics = http_get(f"{serving.http_url}/metrics")[1]
        for name in ("split_shared_tokens_total", "prefill_asked_tokens_total", "scheduler_accuracy"):
            assert f"moesaic_{name}{{" in metrics
