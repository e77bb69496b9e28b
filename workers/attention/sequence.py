"""One answer in the making."""

from dataclasses import dataclass
from typing import Protocol

from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FinishReason
from moesaic.protos.worker_pb2 import Job


class Constraint(Protocol):
    """A grammar, and how far the output has come in it. llguidance's matcher is one."""

    def compute_bitmask(self) -> bytes:
        """A bit for each token, lowest first: whether it may come next."""

    def consume_token(self, token: int, /) -> bool:
        """False if the grammar has failed, now or earlier."""

    def get_error(self) -> str: ...


class Sequence:
    def __init__(self, job: Job, arrived_s: float = 0.0, constraint: Constraint | None = None) -> None:
        self.tenant = job.tenant
        self.share = job.share or 1.0
        self.due_s = arrived_s + job.handicap_s  # its place in its tenant's queue
        self.constraint = constraint
        self.sampling = job.sampling
        self.choice = job.choice
        self.is_resumed = job.HasField("resumption")
        self.is_suspect = job.resumption.is_suspect
        self.tokens = [*job.prompt, *job.resumption.output]
        self.prompt_length = len(job.prompt)
        self._stop_ids = frozenset(job.sampling.stop_token_ids)

        # The first position whose logits are still needed. No cached prefix may cover it.
        scores_prompt = job.sampling.HasField("prompt_logprobs") and not job.resumption.output
        self.next_logits = job.resumption.scored if scores_prompt else len(self.tokens) - 1
        self.computed = 0  # how many of `tokens` are in the KV cache
        self.blocks: list[int] = []
        self.window_blocks: list[int] = []  # of the layers with a window, as far as this step goes
        self.window_freed = 0  # how many of those, from the first on, are no longer its own
        self.block_keys: list[bytes] = []

    @property
    def max_length(self) -> int:
        return self.prompt_length + self.sampling.max_tokens

    @property
    def finish_reason(self) -> FinishReason | None:
        if len(self.tokens) > self.prompt_length and self.tokens[-1] in self._stop_ids:
            return FINISH_REASON_STOP
        return FINISH_REASON_LENGTH if len(self.tokens) >= self.max_length else None


@dataclass(frozen=True)
class Chunk:
    """The positions [start, end) of a sequence, to be computed in one step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def logit_positions(self) -> range:
        """The logits at a position score the token after it, or choose it if there is none yet."""
        return range(max(self.start, self.sequence.next_logits), self.end)
