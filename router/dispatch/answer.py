"""One answer to one prompt, which turns its job's progress into replies."""

import time
from array import array
from collections.abc import Callable, Collection, Iterator
from typing import Protocol

from moesaic.protos.errors import InvalidRequestError, MoesaicError, OverloadedError, UnavailableError
from moesaic.protos.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
    GenerateReply,
    RoutedExperts,
    TokenLogprob,
    Usage,
)
from moesaic.protos.wording import excerpt
from moesaic.protos.worker_pb2 import Admission, Job, Progress, Resumption
from moesaic.router.dispatch.answer_text import AnswerText
from moesaic.router.messages.routed_experts import bytes_per_token, in_pieces, routed_tokens
from moesaic.router.monitoring.metrics import Metrics
from moesaic.router.prompts.builder import PreparedPrompt
from moesaic.router.prompts.resuming import cannot_resume

# A step is fatal if a worker dies in it. An answer that has been in this many since its last token is suspected of
# being the cause, and runs alone. After one more, its request fails.
_FATAL_STEPS_TO_SUSPECT = 2
_FATAL_STEPS_TO_FAIL = 3


class _Request(Protocol):
    """The request that an answer belongs to. It receives the answer's replies."""

    metrics: Metrics
    arrived_s: float
    admitted_s: float | None
    first_token_s: float | None
    system_fingerprint: str
    usage: Usage

    def make_room_for_experts(self, bytes_per_token: int) -> None: ...

    def emit(self, reply: GenerateReply) -> None: ...

    def fail(self, error: MoesaicError) -> None: ...


class _Observer(Protocol):
    """The scheduler that placed an answer. It is told when the answer begins and ends."""

    def begin(self, answer: "Answer") -> None:
        """A worker has computed its first step."""

    def end(self, answer: "Answer", tokens: int | None) -> None:
        """The answer has ended. `tokens` is None if it was cut short. Only the first call counts."""


class Answer:
    """One answer to one prompt. It keeps all that its worker has sent, so that another worker can carry on."""

    def __init__(self, request: _Request, index: int, prompt: PreparedPrompt, job: Job, text: AnswerText) -> None:
        self.prompt = prompt
        self.request_id = job.request_id
        self.has_ended = False
        self.worker = ""  # the id of its latest worker
        self.observer: _Observer | None = None
        self.tenant = job.tenant
        self.due_s = request.arrived_s + job.handicap_s  # its place in its tenant's queue
        self._request = request
        self._index = index
        self._job = job
        self._scores_prompt = prompt.sampling.HasField("prompt_logprobs") and not job.skips_prompt_logprobs
        self._cancel_job: Callable[[], None] | None = None  # while it has a worker
        self._is_admitted = False
        self._prompt_tokens_scored = 0
        self._tokens_routed = 0  # whose experts have come
        self._has_room_for_experts = False
        self._owes_prompt_ids = prompt.returns_token_ids
        self._owes_first_score = self._scores_prompt  # the entry of the prompt's first token, which no worker sends
        self._fatal_steps = 0
        self._dead_workers: set[str] = set()  # that died in those steps
        self._is_resumed = False
        self._furthest_position = 0  # that any worker has computed
        self._idle_since_s: float | None = None  # when it was assigned, if that worker has not begun on it
        self._interrupted_s: float | None = None  # when it first lost a worker since it last advanced
        self._text = text
        self._tokens = array("i")
        self._last_token_s: float | None = None

    @property
    def length(self) -> int:
        """The number of tokens in its prompt and its output so far."""
        return len(self.prompt.tokens) + len(self._tokens)

    @property
    def is_suspect(self) -> bool:
        return self._fatal_steps >= _FATAL_STEPS_TO_SUSPECT

    @property
    def kills_workers(self) -> bool:
        return self._fatal_steps >= _FATAL_STEPS_TO_FAIL

    @property
    def interrupted_for_s(self) -> float:
        return time.monotonic() - self._interrupted_s if self._interrupted_s else 0.0

    def replay(self) -> Iterator[FinishReason]:
        """Catch up with what the client received from another router. It yields each token's finish reason.

        A token and the text that it makes certain travel in one reply. So the client has all the text that the same
        tokens give here, and none of what is held back.
        """
        received = self.prompt.received[self._job.choice]
        self._is_resumed = True
        self._owes_prompt_ids &= not (received.tokens or received.prompt_logprobs or received.routed_tokens)
        self._owes_first_score &= not received.prompt_logprobs
        self._prompt_tokens_scored = max(received.prompt_logprobs - 1, 0)
        self._tokens_routed = received.routed_tokens
        stop_ids = frozenset(self.prompt.sampling.stop_token_ids)
        for token in received.tokens:
            if self.has_ended:
                raise cannot_resume(f"answer {self._index} has tokens after its end")
            self._tokens.append(token)
            is_full = len(self._tokens) == self.prompt.sampling.max_tokens
            at_length = FINISH_REASON_LENGTH if is_full else FINISH_REASON_UNSPECIFIED
            reply = GenerateReply()
            if self._text.add(token, FINISH_REASON_STOP if token in stop_ids else at_length, reply):
                self._request.usage.reasoning_tokens += 1
            self.has_ended = bool(reply.finish_reason)
            yield reply.finish_reason

    def start(self, job_id: int, cancel_job: Callable[[], None]) -> Job:
        """Record that the answer has a worker, and return the job for it."""
        job = Job(id=job_id)
        job.MergeFrom(self._job)
        self._cancel_job = cancel_job
        self._idle_since_s = self._assigned_s = time.monotonic()
        if self._is_resumed:
            job.resumption.CopyFrom(
                Resumption(
                    output=self._tokens,
                    scored=self._prompt_tokens_scored,
                    routed=self._tokens_routed,
                    is_suspect=self.is_suspect,
                )
            )
            job.handicap_s -= time.monotonic() - self._request.arrived_s  # it keeps its place in the queue
        return job

    def note_lost_step(self, dead_workers: Collection[str]) -> None:
        """Count a fatal step. Several attention workers may report the same dead expert worker, which counts once."""
        self._idle_since_s = None
        if not self._dead_workers.issuperset(dead_workers):
            self._dead_workers.update(dead_workers)
            self._fatal_steps += 1

    def interrupt(self) -> None:
        """Record that the answer has lost its worker."""
        now_s = time.monotonic()
        self._cancel_job = None
        self._is_resumed = True
        if self._interrupted_s is None:
            self._interrupted_s = now_s
        elif self._idle_since_s:  # time in a worker's queue is not spent on recovery
            self._interrupted_s += now_s - self._idle_since_s
        self._request.metrics.interruptions.inc()

    def cancel(self) -> None:
        if self._cancel_job:
            self._cancel_job()
        self._cancel_job = None
        self.has_ended = True
        if self.observer:
            self.observer.end(self, None)

    def fail(self, error: MoesaicError) -> None:
        self._request.fail(error)

    def advance(self, progress: Progress) -> None:
        """Take the job's progress. It must not wait, so that no client can hold up the worker's stream."""
        if progress.error:
            self.fail(_error(progress))
            return
        if self.prompt.received and progress.HasField("admission") and not self._check_fingerprint(progress.admission):
            return
        if progress.position > self._furthest_position:
            self._furthest_position = progress.position
            self._interrupted_s = None
        reply = GenerateReply(index=self._index)
        if progress.HasField("admission"):
            if self.observer:
                self.observer.begin(self)
            if not self._is_admitted:
                self._note_admission(progress.admission, reply)
        if self._scores_prompt:
            reply.prompt_logprobs.extend(progress.prompt_logprobs)
            self._prompt_tokens_scored += len(progress.prompt_logprobs)
        if self.prompt.returns_routed_experts and progress.HasField("routed_experts"):
            self._add_experts(progress.routed_experts, reply)
            if self.has_ended:
                return
        if progress.HasField("token_id"):
            if progress.position != self.length:
                self.fail(MoesaicError(f"a worker sent the token for position {progress.position} out of turn"))
                return
            self._add_token(progress, reply)
        elif not reply.prompt_logprobs and not reply.HasField("routed_experts"):
            return
        self._emit(reply)

    def _check_fingerprint(self, admission: Admission) -> bool:
        """Return whether the worker has the fingerprint that the stream began with. If not, fail the request."""
        before = self.prompt.resume_token.system_fingerprint
        now = admission.system_fingerprint
        if before != now:
            self.fail(
                cannot_resume(f"it began with the system_fingerprint {excerpt(before)}, and the worker has {now!r}")
            )
        return before == now

    def _add_experts(self, experts: RoutedExperts, reply: GenerateReply) -> None:
        """Put the last piece in `reply`, and send any others ahead of it."""
        if not self._has_room_for_experts:
            self._has_room_for_experts = True
            self._request.make_room_for_experts(bytes_per_token(experts))
        self._tokens_routed += routed_tokens(experts)
        for piece in in_pieces(experts):
            if self.has_ended:  # its request has failed
                return
            if reply.HasField("routed_experts"):
                self._emit(GenerateReply(index=self._index, routed_experts=reply.routed_experts))
            reply.routed_experts.CopyFrom(piece)

    def _emit(self, reply: GenerateReply) -> None:
        if self._owes_prompt_ids:
            self._owes_prompt_ids = False
            reply.prompt_token_ids.extend(self.prompt.tokens)
        self._request.emit(reply)

    def _note_admission(self, admission: Admission, reply: GenerateReply) -> None:
        metrics = self._request.metrics
        prompt = self.prompt.tokens
        cached_tokens = min(admission.cached_tokens, len(prompt) - 1)  # a resumed job may find its output there too
        self._is_admitted = True
        self._request.admitted_s = self._request.admitted_s or self._assigned_s + admission.queued_s
        self._request.system_fingerprint = self._request.system_fingerprint or admission.system_fingerprint
        metrics.queue_time.add(admission.queued_s)
        metrics.prefix_queries.inc(len(prompt))
        metrics.prefix_hits.inc(cached_tokens)
        if not self._job.choice:  # a prompt counts once, however many answers it has
            metrics.prompt_tokens.inc(len(prompt))
            self._request.usage.cached_tokens += cached_tokens
        if self._owes_first_score:
            reply.prompt_logprobs.append(TokenLogprob(token_id=prompt[0]))

    def _add_token(self, progress: Progress, reply: GenerateReply) -> None:
        token = progress.token_id
        self._time_token()
        self._fatal_steps = 0
        self._interrupted_s = None
        self._tokens.append(token)
        reply.token_ids.append(token)
        if progress.HasField("logprob"):
            reply.logprobs.append(progress.logprob)
        if self._text.add(token, progress.finish_reason, reply):
            self._request.usage.reasoning_tokens += 1
        if reply.finish_reason and self.observer:
            self.observer.end(self, len(self._tokens))
        if self._text.stopped:
            self.cancel()

    def _time_token(self) -> None:
        metrics = self._request.metrics
        now_s = time.monotonic()
        metrics.generation_tokens.inc()
        if self._last_token_s is None:
            self._request.first_token_s = self._request.first_token_s or now_s
            metrics.first_token.add(now_s - self._request.arrived_s)
        else:
            metrics.inter_token.add(now_s - self._last_token_s)
        self._last_token_s = now_s


def _error(progress: Progress) -> MoesaicError:
    if progress.is_invalid:
        return InvalidRequestError(progress.error)
    if progress.is_unavailable:
        return UnavailableError(progress.error)
    return OverloadedError(progress.error) if progress.is_overloaded else MoesaicError(progress.error)
