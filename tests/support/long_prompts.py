"""Prompts that are long for a tiny model, and clusters that split them or have a prefill pool."""

import functools
import random

from tests.support.cache_kinds import CACHE_KINDS
from tests.support.clusters import bits, start_cluster
from tests.support.families import write_family
from tests.support.lasting_folders import lasting_folder

KINDS = CACHE_KINDS | {"latent": lambda folder: write_family(folder, "deepseek_v3")}
STEP_TOKENS = 12  # so a prompt is split by tokens from 12 on, and by heads from 192. No range ends with a block.
PROMPT = random.Random(0).choices(range(271), k=403)
OPTIONS = {"max_tokens": 24, "ignore_eos": True, "logprobs": 2, "seed": 1}
USUAL = {"attention.max_batch_tokens": STEP_TOKENS, "attention.threads": 1, "prefill.threads": 1}
USUAL |= {"speculation.method": "off", "attention.kv_cache": "32MiB"}


@functools.cache
def model(kind):
    return KINDS[kind](lasting_folder(kind))


@functools.cache
def expected(kind, **settings):
    with start_cluster(model(kind), {"speculation.method": "off"} | settings) as cluster:
        return bits(cluster.client.generate(PROMPT, **OPTIONS))


def total(cluster, part, field):
    return sum(getattr(getattr(worker.measure(), part), field) for worker in cluster.workers.values())
