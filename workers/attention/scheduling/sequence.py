"""One answer to a prompt, while it is being generated."""

import copy
from array import array
from itertools import takewhile

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS, next_block_key
from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FinishReason
from moesaic.protos.worker_pb2 import Job, PrefillOrder, Split
from moesaic.workers.attention.scheduling.shared_prompt import SharedPrompt
from moesaic.workers.attention.scheduling.step import TO_CHOOSE, Chunk, Draft, NewSequence, StepPlan
from moesaic.workers.attention.scheduling.token_rules import AnswerRules, allows

NOT_RUNNING = -1


class Sequence:
    """A prompt and the output so far, with the scheduler's record of how much of them is computed."""

    def __init__(self, job: Job, arrived_s: float = 0.0, prompt: SharedPrompt | None = None) -> None:
        """Without `prompt`, the job's own is used."""
        self.prompt = prompt = prompt or SharedPrompt(job)
        self.request_id = job.request_id
        self.tenant = prompt.tenant
        self.share = job.share or 1.0
        self.due_s = arrived_s + job.handicap_s  # its place in its tenant's queue
        self.sampling = prompt.sampling
        self.choice = job.choice
        self.is_resumed = job.HasField("resumption")
        self.is_suspect = job.resumption.is_suspect
        self.output = array("i", job.resumption.output)  # only `append` adds to it
        self.prompt_length = len(prompt.tokens)
        self.max_length = self.prompt_length + self.sampling.max_tokens
        self.length = self.prompt_length + len(self.output)
        self.mask: bytes | None = None  # a bit for each token, lowest first: whether its grammar lets it come next
        self.awaits_mask = bool(prompt.grammar)
        self.draft: Draft | None = None  # for its next chunk. Its masks are only the grammar's.
        self.siblings = list(job.cached_at)  # the addresses of workers that may have its prefix
        # These two are copies, since a part of the job would keep all of it in memory. Helpers know nothing of images.
        self.split: Split | None = copy.deepcopy(job.split) if job.split.helpers and not prompt.images else None
        self.prefill: PrefillOrder | None = copy.deepcopy(job.prefill) if job.prefill.address else None
        self.pooled_tokens = 0  # that the prefill pool has computed for it, which were in no cache
        self.fetches = 0  # how often its prefix was fetched since it last ran
        self.rules = AnswerRules(prompt.rules) if prompt.rules else None
        # The first position whose routed experts have not been reported, if they are wanted.
        self.next_routes = job.resumption.routed if job.wants_routed_experts else None

        # The first position whose logits are still needed. No cached prefix may cover it.
        scores_prompt = self.sampling.HasField("prompt_logprobs") and not job.skips_prompt_logprobs and not self.output
        self.next_logits = job.resumption.scored if scores_prompt else self.length - 1
        self.id = NOT_RUNNING  # among the running sequences; a later one may get the same
        self.is_removed = False  # from its scheduler, for good
        self.computed = 0  # how many of its tokens are in the KV cache
        self.room = 0  # how many of its tokens are known to have room in the KV cache
        self._block_keys: list[bytes] = []

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.output and self.prompt.is_stop(self.output[-1]):
            return FINISH_REASON_STOP
        return FINISH_REASON_LENGTH if len(self.output) >= self.sampling.max_tokens else None

    def tokens(self, start: int, end: int) -> "array[int]":
        """A slice of the prompt and the output, read as one."""
        if start >= self.prompt_length:
            return self.output[start - self.prompt_length : end - self.prompt_length]
        return self.prompt.tokens[start:end] + self.output[: max(end - self.prompt_length, 0)]

    def append(self, token: int) -> None:
        self.output.append(token)
        self.draft = None
        self.next_logits = self.length
        self.length += 1
        self.is_suspect = False

    def block_keys(self) -> list[bytes]:
        """The key of each of its full blocks."""
        keys = self._block_keys = self._block_keys or list(self.prompt.block_keys)
        for start in range(len(keys) * BLOCK_TOKENS, self.length - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            block = self.tokens(start, start + BLOCK_TOKENS)
            keys.append(next_block_key(keys, block, self.prompt.cache_owner, self.prompt.image_roots))
        return keys

    def introduce(self, plan: StepPlan) -> None:
        """Tell the plan's runner that this sequence has taken its id."""
        plan.sequences[self.id] = NewSequence(self.prompt, self.choice, self.output[:])

    def add_chunk(self, plan: StepPlan, end: int) -> None:
        """Add to the plan the positions from the first that is not computed up to `end`."""
        start = self.computed
        if start == self.length - 1 and self.output:  # decoding, which is by far the commonest case
            plan.chunks.append(Chunk(self.id, start, end, start, TO_CHOOSE))
            plan.token_ids.append(self.output[-1])
        else:
            next_token = TO_CHOOSE if end == self.length else self.tokens(end, end + 1)[0]
            plan.chunks.append(Chunk(self.id, start, end, min(max(start, self.next_logits), end), next_token))
            plan.token_ids += self.tokens(start, end)
        if self.rules and end == self.length:
            plan.masks[self.id] = self.rules.mask(self.output, self.mask)
        elif self.mask:
            plan.masks[self.id] = self.mask
        if self.next_routes is not None and self.next_routes < end:
            plan.routes_from[self.id] = self.next_routes

    def add_draft(self, plan: StepPlan, most_tokens: int) -> int:
        """Extend the plan's last chunk, which decodes this sequence, by its draft. Returns the tokens added."""
        assert self.draft
        tokens = self.draft.tokens[:most_tokens]
        masks = self.draft.masks[:most_tokens]
        if self.rules:
            masks = self.rules.masks_after(self.output, tokens, masks)
        if self.id in plan.masks:
            # Only a token that is allowed can be accepted. A dead end is left for a step without a draft to report.
            steps = zip((plan.masks[self.id], *masks), tokens, masks, strict=False)
            count = len(list(takewhile(lambda step: allows(step[0], step[1]) and any(step[2]), steps)))
            tokens, masks = tokens[:count], masks[:count]
        if tokens:
            plan.chunks[-1] = plan.chunks[-1]._replace(end=self.length + len(tokens))
            plan.token_ids.extend(tokens)
            plan.drafts[self.id] = Draft(tokens, masks)
        return len(tokens)
