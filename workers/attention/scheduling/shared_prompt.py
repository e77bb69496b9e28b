"""What the answers to one prompt have in common. A worker holds it once, however many answers there are."""

import bisect
from array import array
from functools import cached_property

from moesaic.protos.contracts.kv_blocks import cache_owner, extend_block_keys, image_roots
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.scheduling.prompt_images import read_images
from moesaic.workers.attention.scheduling.token_rules import TokenRules


class SharedPrompt:
    """A prompt with its sampling options and grammar, and the tables that follow from them."""

    def __init__(self, job: Job, grammar: str = "") -> None:
        self.tokens = array("i", job.prompt)
        self.images = read_images(job.images)
        self.image_roots = image_roots(job.images)
        self.image_rows: dict[bytes, bytearray] = {}  # by digest, while they are needed. It is replaced, never changed.
        self.grammar = grammar
        self.tenant = job.tenant
        self.cache_salt = job.cache_salt
        self.cache_owner = cache_owner(job.tenant, job.cache_salt)
        self.rules = TokenRules(job) if job.HasField("rules") else None
        self.sampling = Sampling()
        self.sampling.CopyFrom(job.sampling)  # a part of the job would keep all of it in memory
        self.stop_ids = array("i", sorted(job.sampling.stop_token_ids))

    def is_stop(self, token: int) -> bool:
        place = bisect.bisect_left(self.stop_ids, token)
        return place < len(self.stop_ids) and self.stop_ids[place] == token

    @cached_property
    def block_keys(self) -> list[bytes]:
        return extend_block_keys([], self.tokens, self.cache_owner, (image.message for image in self.images))

    @cached_property
    def logit_bias(self) -> tuple["array[int]", "array[float]"]:
        """The tokens and their biases."""
        biases = dict(self.sampling.logit_bias)
        return array("i", biases), array("d", biases.values())
