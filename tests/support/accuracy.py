"""Comparing a served checkpoint with transformers."""

import random

from tests.support.checkpoints import reference_logprobs
from tests.support.clusters import start_cluster

PROMPT = random.Random(0).choices(range(271), k=150)


def assert_matches_transformers(folder, settings=None, reference=None):
    with start_cluster(folder, {"attention.max_batch_tokens": 64} | (settings or {})) as cluster:
        reply = cluster.client.generate(PROMPT, max_tokens=20, seed=1, ignore_eos=True, logprobs=20, prompt_logprobs=20)
    tokens, entries = [*PROMPT, *reply.token_ids], [*reply.prompt_logprobs, *reply.logprobs]
    [expected] = reference_logprobs(reference or folder, [tokens])
    assert [entry.token_id for entry in entries] == tokens
    worst = max(
        abs(scored.logprob - row[scored.token_id].item())
        for entry, row in zip(entries[1:], expected[:-1], strict=True)
        for scored in (entry, *entry.top)
    )
    print(f"largest difference in a log-probability: {worst:.1e}")
    assert worst < 1e-4
