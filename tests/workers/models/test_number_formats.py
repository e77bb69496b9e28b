"""Int8 and FP8 activations and float16 in whole clusters. A CPU has only the reference kernels for the last two."""

import pytest

from bench.harness.checked_streams import Streams, await_true, varied_requests
from moesaic.workers.kernel_choice import available_kernels
from tests.support.accuracy import PROMPT
from tests.support.checkpoints import reference_logprobs, write_granite
from tests.support.clusters import bits, start_cluster
from tests.support.compressed import QUANTIZABLE, compress
from tests.support.exactness import one_by_one
from tests.support.families import write_family, write_fp8

pytestmark = pytest.mark.slow

REQUESTS = varied_requests([PROMPT[:3], PROMPT[:40], PROMPT[5:25]], max_tokens=20)
SPLIT = {"experts.workers": 2, "attention.max_batch_tokens": 17, "exchange.micro_batches": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By the kind of weights: a quantized checkpoint, and a plain one for transformers."""
    folder = tmp_path_factory.mktemp("formats")
    plain = write_family(folder / "plain", "deepseek_v3")
    granite = write_granite(folder / "granite", **QUANTIZABLE)
    int8 = compress(granite, folder / "int8", num_bits=8, group_size=32)
    return {"fp8": (write_fp8(plain, folder / "fp8"), plain), "int8": (int8, granite)}


@pytest.mark.parametrize(
    ("numbers", "layout", "most_error"),
    [
        ({"dtype": "bfloat16", "activations": "fp8"}, {"experts.dram": "90KiB"}, 0.25),
        ({"dtype": "bfloat16", "activations": "fp8"}, {"exchange.link": "gloo"}, 0.25),
        ({"dtype": "float16"}, {"exchange.link": "tcp"}, 0.01),
        ({"dtype": "bfloat16", "activations": "int8"}, {"experts.dram": "300KiB"}, 0.1),
        ({"dtype": "float32", "activations": "int8"}, {"exchange.link": "shm"}, 0.1),
    ],
    ids=["fp8 rows into tiers", "fp8 rows over gloo", "float16", "int8 rows into tiers", "int8 rows of float32"],
)
def test_it_is_near_transformers_and_has_the_same_bits_split_and_with_a_worker_lost(
    folders, cache_home, numbers, layout, most_error
):
    has_int8_rows = numbers.get("activations") == "int8"
    folder, plain = folders["int8" if has_int8_rows else "fp8"]
    kernels = f"{available_kernels()[0]} (int8 activations)" if has_int8_rows else "reference"
    tokens = PROMPT[:40]
    with start_cluster(folder, numbers | SPLIT | layout) as cluster:
        split = list(map(bits, cluster.generate_all(REQUESTS)))
        scored = cluster.client.generate(tokens, max_tokens=1, prompt_logprobs=0).prompt_logprobs
        assert all(worker.kernels.startswith(kernels) for worker in cluster.client.status().workers)
        with Streams(cluster.client, REQUESTS) as streams:
            await_true(lambda: min(streams.tokens) >= 2)
            cluster.workers["expert-0"]._server.close()
            streams.await_turn()
    assert (streams.faults, split) == ([], one_by_one(folder, REQUESTS, numbers))
    [expected] = reference_logprobs(plain, [tokens[:-1]])
    errors = sorted(abs(own.logprob - row[own.token_id]) for own, row in zip(scored[-39:], expected, strict=True))
    assert 0 < errors[len(errors) // 2] < most_error
