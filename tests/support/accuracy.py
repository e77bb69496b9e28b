"""Comparing a served checkpoint with transformers."""

import random

from bench.harness.bare_workers import new_job
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import reference_logprobs
from tests.support.clusters import start_cluster
from tests.support.runners import assemble, scored_tokens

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


def largest_difference(folder, kernels, prompt, answer_tokens, batch_tokens=100, reference=None):
    """In a log-probability, on these kernels and without a router."""
    job = new_job(prompt, max_tokens=answer_tokens, temperature=1, seed=1, logprobs=5, prompt_logprobs=5)
    [entries] = scored_tokens(assemble(open_model(folder), kernels), [job], batch_tokens)
    [expected] = reference_logprobs(reference or folder, [[prompt[0], *(entry.token_id for entry in entries[:-1])]])
    pairs = zip(entries, expected, strict=True)
    worst = max(abs(own.logprob - row[own.token_id].item()) for entry, row in pairs for own in (entry, *entry.top))
    print(f"largest difference in a log-probability: {worst:.1e}")
    return worst
