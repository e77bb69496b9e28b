"""What sampling means, on the host and on a GPU alike. A row's result depends on no other row."""

import struct
from collections.abc import Callable
from hashlib import blake2b
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.inference_pb2 import Sampling, TokenLogprob
from moesaic.workers.attention.sampling.penalties import Penalties
from moesaic.workers.attention.scheduling.shared_prompt import SharedPrompt
from moesaic.workers.attention.scheduling.step import TO_CHOOSE

GREEDY_BELOW = 1e-6  # a lower temperature always takes the likeliest token
HOTTEST = 1e30  # beyond this temperature, every token is as likely as any other anyway


class Query(NamedTuple):
    """What one position's logits are for: to score the token after it, or to choose that token."""

    sequence_id: int
    prompt: SharedPrompt
    choice: int
    position: int
    next_token: int = TO_CHOOSE
    mask: bytes | None = None  # the grammar's, for a token that is to be chosen
    drafted: tuple[int, ...] = ()  # the tokens up to this position that are only guesses, which the penalties lack
    is_guess: bool = False  # whether it chooses a token for a draft

    @property
    def sampling(self) -> Sampling:
        return self.prompt.sampling

    @property
    def chooses(self) -> bool:
        return self.next_token == TO_CHOOSE

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report, or None if not even the token's own score is wanted."""
        if not self.chooses:
            return self.sampling.prompt_logprobs
        return self.sampling.logprobs if self.sampling.HasField("logprobs") and not self.is_guess else None

    def allowed_tokens(self, vocab_size: int) -> NDArray[np.bool_] | None:
        """What the grammar and `min_tokens` leave, or None for all. A complete grammar ends the answer anyway."""
        too_short = self.position + 1 - len(self.prompt.tokens) < self.sampling.min_tokens
        if self.mask:
            bits = np.frombuffer(self.mask, np.uint8)
            allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
        elif too_short:
            allowed = np.ones(vocab_size, np.bool_)
        else:
            return None
        if too_short:
            going_on = allowed.copy()
            going_on[np.asarray(self.prompt.stop_ids)] = False
            allowed = going_on if going_on.any() else allowed
        return allowed if allowed.any() else None  # the grammar has failed, which the engine reports at any token

    def draw(self) -> float:
        """A number in [0, 1) from the seed, the answer's index and the position, so it is the same on any worker."""
        digest = blake2b(struct.pack("<3q", self.sampling.seed, self.choice, self.position + 1), digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 11) / 2**53


# From [rows, vocabulary] logits to each query's token and scores, or to None where the logits are not finite.
Sampler: TypeAlias = Callable[[Tensor, list[Query], Penalties], list[TokenLogprob | None]]
