"""Comparing a served checkpoint with transformers."""

import random

import pytest
import torch

from bench.harness.bare_workers import new_job
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.errors import CheckpointError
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


def assert_as_close_to_float32_as_transformers(folder, cluster, texts):
    """Both run in bfloat16."""
    replies = cluster.generate_all([(text, {"max_tokens": 1, "prompt_logprobs": 1}) for text in texts])
    entries = [entry for reply in replies for entry in reply.prompt_logprobs[1:]]
    ours = torch.tensor([entry.logprob for entry in entries]), torch.tensor([own.top[0].token_id for own in entries])

    def of_transformers(dtype):
        rows = torch.cat([rows[:-1] for rows in reference_logprobs(folder, texts, dtype)])
        return rows[range(len(rows)), [entry.token_id for entry in entries]], rows.argmax(1)

    truth, theirs = of_transformers(torch.float32), of_transformers(torch.bfloat16)
    errors = [(logprobs - truth[0]).abs().mean().item() for logprobs, _ in (ours, theirs)]
    agreements = [(best == truth[1]).float().mean().item() for _, best in (ours, theirs)]
    print(f"Moesaic, then transformers: mean error {errors}, same likeliest token {agreements}")
    assert errors[0] <= errors[1]
    assert agreements[0] >= agreements[1]


def folder_or_skip(model, revision=None):
    try:
        return fetch_model(model, revision).folder
    except CheckpointError as error:
        if "downloading it" not in str(error):
            raise
        pytest.skip(str(error))
