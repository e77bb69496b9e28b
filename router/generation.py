"""One admitted request: its answers on their workers, and the replies that its client has yet to read."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from moesaic.protos.errors import MoesaicError, OverloadedError
from moesaic.protos.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    GenerateReply,
    Sampling,
    TokenLogprob,
    Usage,
)
from moesaic.protos.worker_pb2 import Admission, Job, Progress
from moesaic.router.detokenizer import Detokenizer
from moesaic.router.metrics import Metrics
from moesaic.router.worker_stream import WorkerStream

MAX_BACKLOG_BYTES = 16 << 20
_REPLY_OVERHEAD_BYTES = 512  # what a small message takes in memory


class Generation:
    """Workers push progress in at their own pace, so stop strings apply even while the client does not read."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        token_bytes: Callable[[int], bytes],
        metrics: Metrics,
        arrived_s: float,
    ) -> None:
        self.prompt = prompt
        self.sampling = sampling
        self.metrics = metrics
        self.arrived_s = arrived_s
        self.usage = Usage(prompt_tokens=len(prompt))
        self.outcome = "stop"  # or "length", if any answer ends so
        self._answers = [
            _Answer(self, index, Detokenizer(token_bytes, prompt, list(sampling.stop))) for index in range(sampling.n)
        ]
        self._unfinished = sampling.n
        self._error: MoesaicError | None = None
        self._backlog: deque[tuple[GenerateReply, int]] = deque()
        self._backlog_bytes = 0
        self._changed = asyncio.Event()

    def start(self, choose_worker: Callable[[], WorkerStream]) -> None:
        for answer in self._answers:
            answer.start(choose_worker())

    async def replies(self) -> AsyncIterator[GenerateReply]:
        while self._backlog or self._unfinished:
            if self._backlog:
                reply, size = self._backlog.popleft()
                self._backlog_bytes -= size
                yield reply
            elif self._error:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    def cancel(self) -> None:
        """Free whatever is left of the request on its workers."""
        for answer in self._answers:
            answer.cancel()

    def fail(self, error: MoesaicError) -> None:
        self._error = self._error or error
        self.cancel()
        self._changed.set()

    def emit(self, reply: GenerateReply) -> None:
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            self.fail(OverloadedError(f"the client fell more than {MAX_BACKLOG_BYTES >> 20} MiB behind its stream"))
            return
        self.usage.completion_tokens += len(reply.token_ids)
        if reply.finish_reason == FINISH_REASON_LENGTH:
            self.outcome = "length"
        if reply.finish_reason:
            self._unfinished -= 1
        if not self._unfinished:
            reply.usage.CopyFrom(self.usage)
            self.metrics.total_time.observe(time.monotonic() - self.arrived_s)
        size = reply.ByteSize() + _REPLY_OVERHEAD_BYTES
        self._backlog.append((reply, size))
        self._backlog_bytes += size
        self._changed.set()


class _Answer:
    """One of a request's n answers: turns a job's progress into replies."""

    def __init__(self, generation: Generation, index: int, detokenizer: Detokenizer) -> None:
        self._generation = generation
        self._index = index
        self._detokenizer = detokenizer
        self._tokens: list[int] = []
        self._last_token_s: float | None = None
        self._job: tuple[WorkerStream, int] | None = None

    def start(self, worker: WorkerStream) -> None:
        job = Job(prompt=self._generation.prompt, sampling=self._generation.sampling, choice=self._index)
        if self._index:
            job.sampling.ClearField("prompt_logprobs")  # the first answer reports them for all
        self._job = worker, worker.start(job, self)

    def cancel(self) -> None:
        if self._job:
            worker, job_id = self._job
            worker.cancel(job_id)

    def fail(self, error: MoesaicError) -> None:
        self._generation.fail(error)

    def advance(self, progress: Progress) -> None:
        generation = self._generation
        if progress.error:
            self.fail(MoesaicError(progress.error))
            return
        reply = GenerateReply(index=self._index)
        if progress.HasField("admission"):
            self._admitted(progress.admission, reply)
        reply.prompt_logprobs.extend(progress.prompt_logprobs)
        if progress.HasField("token_id"):
            if progress.position != len(generation.prompt) + len(self._tokens):
                self.fail(MoesaicError(f"a worker sent the token for position {progress.position} out of turn"))
                return
            self._add_token(progress, reply)
        if reply.token_ids or reply.prompt_logprobs:
            generation.emit(reply)

    def _admitted(self, admission: Admission, reply: GenerateReply) -> None:
        generation, metrics = self._generation, self._generation.metrics
        metrics.queue_time.observe(admission.queued_s)
        metrics.prefix_queries.inc(len(generation.prompt))
        metrics.prefix_hits.inc(admission.cached_tokens)
        if self._index == 0:
            metrics.prompt_tokens.inc(len(generation.prompt))
            generation.usage.cached_tokens = admission.cached_tokens
            if generation.sampling.HasField("prompt_logprobs"):
                reply.prompt_logprobs.append(TokenLogprob(token_id=generation.prompt[0]))

    def _add_token(self, progress: Progress, reply: GenerateReply) -> None:
        self._time_token()
        self._tokens.append(progress.token_id)
        reply.token_ids.append(progress.token_id)
        if progress.HasField("logprob"):
            reply.logprobs.append(progress.logprob)
        if progress.finish_reason != FINISH_REASON_STOP:  # a stop token is not part of the text
            reply.text = self._detokenizer.push(progress.token_id)
        if progress.finish_reason:
            reply.text += self._detokenizer.flush()
            reply.finish_reason = progress.finish_reason
        if self._detokenizer.stopped:
            reply.finish_reason = FINISH_REASON_STOP
            self.cancel()

    def _time_token(self) -> None:
        metrics, now_s = self._generation.metrics, time.monotonic()
        metrics.generation_tokens.inc()
        if self._last_token_s is None:
            metrics.first_token.observe(now_s - self._generation.arrived_s)
        else:
            metrics.inter_token.observe(now_s - self._last_token_s)
        self._last_token_s = now_s
