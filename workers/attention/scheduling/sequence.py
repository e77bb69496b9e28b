"""One answer in the making."""

from array import array
from dataclasses import dataclass

from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FinishReason
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.scheduling.shared_prompt import SharedPrompt, Tokens


class Sequence:
    def __init__(self, job: Job, arrived_s: float = 0.0, prompt: SharedPrompt | None = None) -> None:
        """Without `prompt`, the job's own is used."""
        self.prompt = prompt = prompt or SharedPrompt(job)
        self.tenant = prompt.tenant
        self.share = job.share or 1.0
        self.due_s = arrived_s + job.handicap_s  # its place in its tenant's queue
        self.sampling = prompt.sampling
        self.choice = job.choice
        self.is_resumed = job.HasField("resumption")
        self.is_suspect = job.resumption.is_suspect
        self.output = array("i", job.resumption.output)
        self.tokens = Tokens(prompt.tokens, self.output)
        self.prompt_length = len(prompt.tokens)
        self.mask: bytes | None = None  # a bit for each token, lowest first: whether its grammar lets it come next
        self.awaits_mask = bool(prompt.grammar)

        # The first position whose logits are still needed. No cached prefix may cover it.
        scores_prompt = self.sampling.HasField("prompt_logprobs") and not job.skips_prompt_logprobs and not self.output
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
        if self.output and self.prompt.is_stop(self.output[-1]):
            return FINISH_REASON_STOP
        return FINISH_REASON_LENGTH if len(self.output) >= self.sampling.max_tokens else None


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
