"""Varied requests whose bits tests compare between clusters."""

import random

from tests.support.clusters import bits, start_cluster


def make_requests():
    rng = random.Random(0)
    shared = rng.choices(range(271), k=40)
    styles = [
        {"temperature": 0},
        {"seed": 0},
        {"seed": 7, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "prompt_logprobs": 2},
    ]
    prompts = [shared[: rng.randrange(41)] + rng.choices(range(271), k=rng.randrange(1, 110)) for _ in range(12)]
    common = {"max_tokens": 40, "ignore_eos": True, "logprobs": 3}
    return [(prompt, common | styles[index % 3]) for index, prompt in enumerate(prompts)]


REQUESTS = make_requests()


def one_by_one(folder, requests, settings=None):
    with start_cluster(folder, {"attention.prefix_cache": False, "attention.threads": 1} | (settings or {})) as cluster:
        return [bits(cluster.client.generate(prompt, **options)) for prompt, options in requests]
