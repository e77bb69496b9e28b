"""Filling in the sampling fields that a request leaves unset."""

import secrets
from collections.abc import Iterable

from moesaic.protos.inference_pb2 import Sampling


def with_defaults(sampling: Sampling, room: int, eos_ids: Iterable[int]) -> Sampling:
    """`sampling` as a worker needs it. `room` is the most tokens that the answer could have."""
    filled = Sampling(max_tokens=room, temperature=1, top_p=1, repetition_penalty=1, n=1, seed=secrets.randbits(63))
    filled.MergeFrom(sampling)
    if not filled.ignore_eos:
        filled.stop_token_ids.extend(eos_ids)
    return filled
