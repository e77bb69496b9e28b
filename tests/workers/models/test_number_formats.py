"""FP8 activations and float16 in whole clusters, on the reference kernels that a CPU has for them."""

import pytest

from bench.harness.checked_streams import Streams, await_true, varied_requests
from tests.support.accuracy import PROMPT
from tests.support.checkpoints import reference_logprobs
from tests.support.clusters import bits, start_cluster
from tests.support.exactness import one_by_one
from tests.support.families import write_family, write_fp8

pytestmark = pytest.mark.slow

REQUESTS = varied_requests([PROMPT[:3], PROMPT[:40], PROMPT[5:25]], max_tokens=20)
SPLIT = {"experts.workers": 2, "attention.max_batch_tokens": 17, "exchange.micro_batches": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """An FP8 checkpoint, and one that transformers reads the same values from."""
    folder = tmp_path_factory.mktemp("formats")
    plain = write_family(folder / "plain", "deepseek_v3")
    return write_fp8(plain, folder / "fp8"), plain


@pytest.mark.parametrize(
    ("numbers", "layout", "most_error"),
    [
        ({"dtype": "bfloat16", "activations": "fp8"}, {"experts.dram": "90KiB"}, 0.25),
        ({"dtype": "bfloat16", "activations": "fp8"}, {"exchange.link": "gloo"}, 0.25),
        ({"dtype": "float16"}, {"exchange.link": "tcp"}, 0.01),
    ],
    ids=["fp8 rows into tiers", "fp8 rows over gloo", "float16"],
)
def test_it_is_near_transformers_and_has_the_same_bits_split_and_with_a_worker_lost(
    folders, cache_home, numbers, layout, most_error
):
    (folder, plain), tokens = folders, PROMPT[:40]
    with start_cluster(folder, numbers | SPLIT | layout) as cluster:
        split = list(map(bits, cluster.generate_all(REQUESTS)))
        scored = cluster.client.generate(tokens, max_tokens=1, prompt_logprobs=0).prompt_logprobs
        assert all(worker.kernels.startswith("reference") for worker in cluster.client.status().workers)
        with Streams(cluster.client, REQUESTS) as streams:
            await_true(lambda: min(streams.tokens) >= 2)
            cluster.workers["expert-0"]._server.close()
            streams.await_turn()
    assert (streams.faults, split) == ([], one_by_one(folder, REQUESTS, numbers))
    [expected] = reference_logprobs(plain, [tokens[:-1]])
    errors = sorted(abs(own.logprob - row[own.token_id]) for own, row in zip(scored[-39:], expected, strict=True))
    assert 0 < errors[len(errors) // 2] < most_error
