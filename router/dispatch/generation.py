"""One admitted request: its answers on their workers, and the replies that its client has yet to read."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from moesaic.protos.errors import InvalidRequestError, MoesaicError
from moesaic.protos.inference_pb2 import FINISH_REASON_LENGTH, FinishReason, GenerateReply, Usage
from moesaic.protos.worker_pb2 import Job, ResumeToken
from moesaic.router.dispatch.answer import Answer
from moesaic.router.dispatch.answer_text import AnswerText
from moesaic.router.dispatch.assignment import Assigner
from moesaic.router.dispatch.backlog import Backlog, Backlogs
from moesaic.router.monitoring.metrics import Metrics
from moesaic.router.prompts.builder import PreparedPrompt, PromptBuilder

MAX_PROMPT_EXPERTS_BYTES = 48 << 20  # of all answers together. After a cache hit, they come at once.
_WORKERS_IN_TOKEN = 8
_REPLAY_TURN_S = 0.001  # a replay lets the other streams go on this often


class Generation:
    """One admitted request, from its start on the workers until its client has read the last reply.

    Workers push progress in at their own pace, so stop strings apply even while the client does not read. Answer number
    c to prompt number p has the index p * n + c.
    """

    def __init__(
        self,
        model: str,
        assigner: Assigner,
        backlogs: Backlogs,
        metrics: Metrics,
        arrived_s: float,
        charge: Callable[[int], object],
        on_end: Callable[[], None],
        deployment: str = "",
    ) -> None:
        """`charge` is told of tokens as they become known. `on_end` is called once no worker has any answer left."""
        self.model = model
        self._deployment = deployment
        self.metrics = metrics
        self.arrived_s = arrived_s
        self.admitted_s: float | None = None  # when a worker began on the first of its answers
        self.first_token_s: float | None = None
        self.ended_s: float | None = None  # when no worker had any answer left
        self.system_fingerprint = ""  # known from the first reply on
        self.usage = Usage()
        self.outcome = "stop"  # or "length", if any answer ends so
        self._assigner = assigner
        self._owes_first_reply = True
        self._owes_replay = False
        self._resume_token = ResumeToken()
        self._charge = charge
        self._on_end = on_end
        self._answers: list[Answer] = []
        self._answered_prompt_tokens = 0  # a prompt counts once for each of its answers
        self._unfinished = 0
        self._error: MoesaicError | None = None
        self._backlog = Backlog(backlogs, self.fail)
        self._changed = asyncio.Event()

    def start(
        self, prompts: list[PreparedPrompt], common: Job, builder: PromptBuilder, score_each_answer: bool
    ) -> None:
        """Start every answer. `common` has the fields that all their jobs share.

        Unless `score_each_answer`, only a prompt's first answer reports the prompt's log-probabilities. The answers
        of a resumed stream start in `replies`, once they have been replayed.
        """
        self.usage.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self._charge(self.usage.prompt_tokens)
        for prompt in prompts:
            self._answered_prompt_tokens += len(prompt.tokens) * prompt.sampling.n
            for choice in range(prompt.sampling.n):
                job = Job(choice=choice, skips_prompt_logprobs=choice > 0 and not score_each_answer)
                job.wants_routed_experts = prompt.returns_routed_experts
                job.MergeFrom(common)
                self._answers.append(Answer(self, len(self._answers), prompt, job, AnswerText(prompt, builder, choice)))
        self._unfinished = len(self._answers)
        self._resume_token = prompts[0].resume_token  # only gRPC shows it, where a request has one prompt
        if received := prompts[0].received:
            self._owes_first_reply = False
            self._owes_replay = True
            self.usage.completion_tokens = sum(len(answer.tokens) for answer in received)
            self._charge(self.usage.completion_tokens)  # workers compute them again
        else:
            self._assigner.assign(self._answers)

    async def replies(self) -> AsyncIterator[GenerateReply]:
        if self._owes_replay:
            self._owes_replay = False
            await self._replay()
        while self._backlog or self._unfinished or self._error:
            if self._backlog:
                yield self._backlog.take()
            elif self._error:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    def close(self) -> None:
        """Free everything, because the client will read no more."""
        self._cancel_answers()
        self._backlog.close()

    async def _replay(self) -> None:
        """Replay what the client has of each answer, and start those that have not ended."""
        turn_ends_s = time.monotonic() + _REPLAY_TURN_S
        for answer in list(self._answers):
            for finish_reason in answer.replay():
                if finish_reason:
                    self._note_finish(finish_reason)
                if time.monotonic() > turn_ends_s:
                    await asyncio.sleep(0)
                    if self._error:
                        return
                    turn_ends_s = time.monotonic() + _REPLAY_TURN_S
        self._assigner.assign([answer for answer in self._answers if not answer.has_ended])

    def _cancel_answers(self) -> None:
        for answer in self._answers:
            answer.cancel()
            self._assigner.release(answer)
        self._answers.clear()  # they refer back, and only a collection would free the cycle

    def fail(self, error: MoesaicError) -> None:
        self._error = self._error or error
        self._cancel_answers()
        self.ended_s = self.ended_s or time.monotonic()
        self._on_end()
        self._changed.set()

    def make_room_for_experts(self, bytes_per_token: int) -> None:
        """Allow for the prompts' routed experts, or fail if they are too large. Only workers know a token's size."""
        size_bytes = self._answered_prompt_tokens * bytes_per_token
        if size_bytes <= MAX_PROMPT_EXPERTS_BYTES:
            self._backlog.burst_bytes = size_bytes
            return
        message = (
            f"the routed experts of the prompt, counted once for each answer, have {size_bytes:,} bytes,"
            f" and the limit is {MAX_PROMPT_EXPERTS_BYTES:,}"
        )
        self.fail(InvalidRequestError(message, "return_routed_experts"))

    def emit(self, reply: GenerateReply) -> None:
        if self._owes_first_reply:
            reply.model = self.model
            reply.deployment = self._deployment
            reply.system_fingerprint = self.system_fingerprint
            reply.resume_token = self._serialized_resume_token()
            self._owes_first_reply = False
        tokens = len(reply.token_ids)
        self.usage.completion_tokens += tokens
        self._charge(tokens)
        if reply.finish_reason:
            self._note_finish(reply.finish_reason)
            if not self._unfinished:
                reply.usage.CopyFrom(self.usage)
        self._backlog.put(reply)
        self._changed.set()

    def _serialized_resume_token(self) -> bytes:
        token = self._resume_token
        token.system_fingerprint = self.system_fingerprint
        token.workers[:] = sorted({answer.worker for answer in self._answers if answer.worker})[:_WORKERS_IN_TOKEN]
        return token.SerializeToString()

    def _note_finish(self, finish_reason: FinishReason) -> None:
        self._unfinished -= 1
        if finish_reason == FINISH_REASON_LENGTH:
            self.outcome = "length"
        if not self._unfinished:
            self.ended_s = time.monotonic()
            self._on_end()
            self.metrics.total_time.add(self.ended_s - self.arrived_s)
