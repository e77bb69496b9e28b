"""A sibling or a prefill worker whose real process is killed or frozen in the middle of a request."""

import os
import signal

import pytest

from tests.support.clusters import bits, start_cluster
from tests.support.long_prompts import OPTIONS, PROMPT, STEP_TOKENS, USUAL, expected, model
from tests.workers.attention.splitting.doomed import DoomedProcess

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("during", "fate", "kind"),
    [
        ("tokens", signal.SIGKILL, "recurrent"),
        ("tokens", signal.SIGSTOP, "window"),
        ("heads", signal.SIGKILL, "window"),
        ("heads", signal.SIGSTOP, "latent"),
        ("prefill", signal.SIGKILL, "latent"),
        ("prefill", signal.SIGSTOP, "recurrent"),
    ],
)
def test_the_stream_goes_on_with_the_same_bits(during, fate, kind):
    name = "prefill-1" if during == "prefill" else "attention-1"
    feature = {"prefill.workers": 1} if during == "prefill" else {"attention.split": 2}
    with start_cluster(model(kind), USUAL | feature | {"peer_timeout_s": 4}) as cluster:
        cluster.addresses.pop("prefill-0", None)
        layout = cluster.layout
        settings = {"id": name, "dtype": "float32", "threads": 1, "secret": layout.router.secret, "peer_timeout_s": 4}
        attention = {"max_batch_tokens": STEP_TOKENS, "max_model_len": layout.attention.max_model_len}
        attention |= {"split": layout.attention.split, "doom": (during, fate)}
        with DoomedProcess(model(kind), "cpu", None, settings, attention) as doomed:
            cluster.serve_from(name, doomed.address)
            assert bits(cluster.client.generate(PROMPT, **OPTIONS)) == expected(kind)
            ending = os.waitid(os.P_PID, doomed.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT | os.WNOHANG)
            assert ending.si_status == fate
            status = cluster.workers["attention-0"].measure()
            assert status.prefill.failures if during == "prefill" else status.split.lost_parts
            assert not cluster.metric("interruptions_total")
