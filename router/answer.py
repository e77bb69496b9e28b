"""One answer to one prompt: turns its job's progress into replies."""

import time
from collections.abc import Callable
from typing import Protocol

from moesaic.protos.errors import MoesaicError
from moesaic.protos.inference_pb2 import (
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    GenerateReply,
    TokenLogprob,
    Usage,
)
from moesaic.protos.worker_pb2 import Admission, Job, Progress
from moesaic.router.detokenizer import Detokenizer
from moesaic.router.metrics import Metrics
from moesaic.router.prompts import Prompt
from moesaic.router.worker_stream import WorkerStream


class Request(Protocol):
    metrics: Metrics
    arrived_s: float
    usage: Usage

    def emit(self, reply: GenerateReply) -> None: ...

    def fail(self, error: MoesaicError) -> None: ...


class Answer:
    def __init__(self, request: Request, index: int, prompt: Prompt, token_bytes: Callable[[int], bytes]) -> None:
        self._request = request
        self._index = index
        self._prompt = prompt
        self._parser = prompt.new_parser()
        signs = self._parser.signs_by_token if self._parser else None
        self._detokenizer = Detokenizer(token_bytes, prompt.tokens, list(prompt.sampling.stop), signs)
        self._min_tokens = prompt.sampling.min_tokens
        self._tokens: list[int] = []
        self._last_token_s: float | None = None

    def start(self, worker: WorkerStream, job: Job) -> None:
        self._is_first, self._scores_prompt = not job.choice, job.sampling.HasField("prompt_logprobs")
        self._worker, self._job_id = worker, worker.start(job, self)

    def cancel(self) -> None:
        self._worker.cancel(self._job_id)

    def fail(self, error: MoesaicError) -> None:
        self._request.fail(error)

    def advance(self, progress: Progress) -> None:
        if progress.error:
            self.fail(MoesaicError(progress.error))
            return
        reply = GenerateReply(index=self._index)
        if progress.HasField("admission"):
            self._admitted(progress.admission, reply)
        if self._scores_prompt:
            reply.prompt_logprobs.extend(progress.prompt_logprobs)
        if progress.HasField("token_id"):
            if progress.position != len(self._prompt.tokens) + len(self._tokens):
                self.fail(MoesaicError(f"a worker sent the token for position {progress.position} out of turn"))
                return
            self._add_token(progress, reply)
        elif not reply.prompt_logprobs:
            return
        self._request.emit(reply)

    def _admitted(self, admission: Admission, reply: GenerateReply) -> None:
        metrics, prompt = self._request.metrics, self._prompt.tokens
        metrics.queue_time.observe(admission.queued_s)
        metrics.prefix_queries.inc(len(prompt))
        metrics.prefix_hits.inc(admission.cached_tokens)
        if self._is_first:
            metrics.prompt_tokens.inc(len(prompt))
            self._request.usage.cached_tokens += admission.cached_tokens
        if self._scores_prompt:
            reply.prompt_logprobs.append(TokenLogprob(token_id=prompt[0]))

    def _add_token(self, progress: Progress, reply: GenerateReply) -> None:
        token, finish_reason, text = progress.token_id, progress.finish_reason, ""
        self._time_token()
        self._tokens.append(token)
        reply.token_ids.append(token)
        if progress.HasField("logprob"):
            reply.logprobs.append(progress.logprob)
        if finish_reason != FINISH_REASON_STOP:  # a stop token is not part of the text
            may_stop = len(self._tokens) > self._min_tokens and not (self._parser and self._parser.is_calling)
            text = self._detokenizer.push(token, may_stop)
        elif self._parser and self._parser.calls:
            finish_reason = FINISH_REASON_TOOL_CALLS
        if finish_reason:
            text += self._detokenizer.flush()
        if self._detokenizer.stopped:
            finish_reason = FINISH_REASON_STOP
            self.cancel()
        if self._parser:
            self._parser.push(text, reply, last=bool(finish_reason))
        else:
            reply.text = text
        if finish_reason:
            reply.finish_reason = finish_reason

    def _time_token(self) -> None:
        metrics, now_s = self._request.metrics, time.monotonic()
        metrics.generation_tokens.inc()
        if self._last_token_s is None:
            metrics.first_token.observe(now_s - self._request.arrived_s)
        else:
            metrics.inter_token.observe(now_s - self._last_token_s)
        self._last_token_s = now_s
