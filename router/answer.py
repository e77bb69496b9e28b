"""One answer to one prompt: turns its job's progress into replies."""

import time
from typing import Protocol

from moesaic.protos.errors import MoesaicError, OverloadedError
from moesaic.protos.inference_pb2 import GenerateReply, TokenLogprob, Usage
from moesaic.protos.worker_pb2 import Admission, Job, Progress, Resumption
from moesaic.router.answer_text import AnswerText
from moesaic.router.metrics import Metrics
from moesaic.router.prompts import Prompt
from moesaic.router.tokenizer import Tokenizer
from moesaic.router.worker_stream import WorkerStream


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
        self.strikes = 0  # workers lost since its last token, which it may have caused
        self.has_ended = False
        self._request = request
        self._index = index
        self._job = job
        self._is_first, self._scores_prompt = not job.choice, job.sampling.HasField("prompt_logprobs")
        self._seat: tuple[WorkerStream[Answer], int] | None = None  # with its job's id there
        self._is_admitted = False
        self._scored = 0
        self._grace_ends_s = 0.0
        self._interrupted_s: float | None = None  # first, since it last advanced
        self._text = AnswerText(prompt, tokenizer)
        self._tokens: list[int] = []
        self._last_token_s: float | None = None

    @property
    def is_seated(self) -> bool:
        return self._seat is not None

    @property
    def interrupted_for_s(self) -> float:
        return time.monotonic() - self._interrupted_s if self._interrupted_s else 0.0

    def start(self, worker: "WorkerStream[Answer]") -> None:
        job = self._job
        if self._interrupted_s:
            job = Job(resumption=Resumption(output=self._tokens, scored=self._scored))
            job.MergeFrom(self._job)
            job.handicap_s -= time.monotonic() - self._request.arrived_s  # it keeps its place in the queue
        self._seat = worker, worker.start(job, self)

    def interrupt(self, may_be_its_fault: bool, grace_s: float = 0.0) -> None:
        """A loss with a `grace_s` is no strike if another such came that shortly before."""
        self._seat, now_s = None, time.monotonic()
        if may_be_its_fault and not (grace_s and now_s < self._grace_ends_s):
            self.strikes, self._grace_ends_s = self.strikes + 1, now_s + grace_s
        self._interrupted_s = self._interrupted_s or now_s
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
            self.fail((OverloadedError if progress.is_overloaded else MoesaicError)(progress.error))
            return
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
        self.strikes, self._interrupted_s = 0, None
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
