"""One answer to one prompt: turns its job's progress into replies."""

import time
from array import array
from collections.abc import Collection
from typing import Protocol

from moesaic.protos.errors import InvalidRequestError, MoesaicError, OverloadedError
from moesaic.protos.inference_pb2 import GenerateReply, TokenLogprob, Usage
from moesaic.protos.worker_pb2 import Admission, Job, Progress, Resumption
from moesaic.router.dispatch.answer_text import AnswerText
from moesaic.router.dispatch.worker_stream import WorkerStream
from moesaic.router.monitoring.metrics import Metrics
from moesaic.router.prompts.builder import Prompt
from moesaic.router.text.tokenizer import Tokenizer

# Steps since its last token that held the answer and killed a worker. From the first count on, it has steps to itself.
_SUSPECT_AT = 2
_GUILTY_AT = 3


class Request(Protocol):
    metrics: Metrics
    arrived_s: float
    usage: Usage

    def emit(self, reply: GenerateReply) -> None: ...

    def fail(self, error: MoesaicError) -> None: ...


class Answer:
    """It keeps all that a worker has sent, so that another can carry on from there."""

    def __init__(self, request: Request, index: int, prompt: Prompt, job: Job, tokenizer: Tokenizer) -> None:
        self.prompt = prompt
        self.request_id = job.request_id
        self.has_ended = False
        self._request = request
        self._index = index
        self._job = job
        self._is_first = not job.choice
        self._scores_prompt = prompt.sampling.HasField("prompt_logprobs") and not job.skips_prompt_logprobs
        self._seat: tuple[WorkerStream[Answer], int] | None = None  # with its job's id there
        self._is_admitted = False
        self._scored = 0
        self._fatal_steps = 0
        self._dead_workers: set[str] = set()  # of those steps
        self._is_resumed = False
        self._furthest = 0  # position that any worker has computed
        self._idle_since_s: float | None = None  # when it was seated, if that worker has not begun on it
        self._interrupted_s: float | None = None  # first, since it last advanced
        self._text = AnswerText(prompt, tokenizer)
        self._tokens = array("i")
        self._last_token_s: float | None = None

    @property
    def is_guilty(self) -> bool:
        return self._fatal_steps >= _GUILTY_AT

    @property
    def interrupted_for_s(self) -> float:
        return time.monotonic() - self._interrupted_s if self._interrupted_s else 0.0

    def start(self, worker: "WorkerStream[Answer]") -> None:
        job = Job()
        job.CopyFrom(self._job)
        self._idle_since_s = time.monotonic()
        if self._is_resumed:
            is_suspect = self._fatal_steps >= _SUSPECT_AT
            job.resumption.CopyFrom(Resumption(output=self._tokens, scored=self._scored, is_suspect=is_suspect))
            job.handicap_s -= time.monotonic() - self._request.arrived_s  # it keeps its place in the queue
        self._seat = worker, worker.start(self.prompt, job, self)

    def note_lost_step(self, dead_workers: Collection[str]) -> None:
        """Several attention workers may each report the same dead expert worker, which counts once."""
        self._idle_since_s = None
        if not self._dead_workers.issuperset(dead_workers):
            self._dead_workers.update(dead_workers)
            self._fatal_steps += 1

    def interrupt(self) -> None:
        now_s = time.monotonic()
        self._seat = None
        self._is_resumed = True
        if self._interrupted_s is None:
            self._interrupted_s = now_s
        elif self._idle_since_s:  # time in a worker's queue is not spent on recovery
            self._interrupted_s += now_s - self._idle_since_s
        self._request.metrics.interruptions.inc()

    def cancel(self) -> None:
        if self._seat:
            worker, job_id = self._seat
            worker.cancel(job_id)
        self._seat, self.has_ended = None, True

    def fail(self, error: MoesaicError) -> None:
        self._request.fail(error)

    def advance(self, progress: Progress) -> None:
        if progress.error:
            self.fail(_error(progress))
            return
        if progress.position > self._furthest:
            self._furthest = progress.position
            self._interrupted_s = None
        reply = GenerateReply(index=self._index)
        if progress.HasField("admission") and not self._is_admitted:
            self._admitted(progress.admission, reply)
        if self._scores_prompt:
            reply.prompt_logprobs.extend(progress.prompt_logprobs)
            self._scored += len(progress.prompt_logprobs)
        if progress.HasField("token_id"):
            if progress.position != len(self.prompt.tokens) + len(self._tokens):
                self.fail(MoesaicError(f"a worker sent the token for position {progress.position} out of turn"))
                return
            self._add_token(progress, reply)
        elif not reply.prompt_logprobs:
            return
        self._request.emit(reply)

    def _admitted(self, admission: Admission, reply: GenerateReply) -> None:
        metrics, prompt = self._request.metrics, self.prompt.tokens
        self._is_admitted = True
        metrics.queue_time.observe(admission.queued_s)
        metrics.prefix_queries.inc(len(prompt))
        metrics.prefix_hits.inc(admission.cached_tokens)
        if self._is_first:
            metrics.prompt_tokens.inc(len(prompt))
            self._request.usage.cached_tokens += admission.cached_tokens
        if self._scores_prompt:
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
        self._text.add(token, progress.finish_reason, reply)
        if self._text.stopped:
            self.cancel()

    def _time_token(self) -> None:
        metrics, now_s = self._request.metrics, time.monotonic()
        metrics.generation_tokens.inc()
        if self._last_token_s is None:
            metrics.first_token.observe(now_s - self._request.arrived_s)
        else:
            metrics.inter_token.observe(now_s - self._last_token_s)
        self._last_token_s = now_s


def _error(progress: Progress) -> MoesaicError:
    if progress.is_invalid:
        return InvalidRequestError(progress.error)
    return OverloadedError(progress.error) if progress.is_overloaded else MoesaicError(progress.error)
