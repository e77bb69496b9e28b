"""Assigning each answer to an attention worker, at first and again whenever its worker is lost."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Collection, Iterable

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings
from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.process.logs import log_event
from moesaic.protos.worker_pb2 import Report, Step, Vocabulary
from moesaic.router.dispatch.answer import Answer
from moesaic.router.dispatch.placement import Placer
from moesaic.router.dispatch.worker_pool import WorkerPool
from moesaic.router.dispatch.worker_stream import Loss, WorkerStream
from moesaic.router.messages.grpc_status import CLUSTER_IS_STOPPING

logger = logging.getLogger(__name__)


class Assigner:
    """Assigns the answers of one deployment to its workers, and keeps those that must wait for one."""

    def __init__(
        self,
        settings: RouterSettings,
        deployment: DeploymentSettings,
        vocabulary: Callable[[], Vocabulary],
        on_step: Callable[[Step], None],
        on_workers_changed: Callable[[], None],
    ) -> None:
        self.pool = WorkerPool(settings, self._on_report, self._on_loss, on_workers_changed)
        # Streams to prefill workers carry loads and no jobs. An attention worker handles the loss of one by itself.
        self.prefill_pool = WorkerPool(settings, lambda report: None, lambda answers, loss: None, on_workers_changed)
        self.placer = Placer(settings, deployment, self.pool, self.prefill_pool)
        self.waiting: dict[Answer, asyncio.TimerHandle] = {}  # those without a worker, in order, with their timeouts
        self._recovery_timeout_s = settings.recovery_timeout_s
        self._vocabulary = vocabulary
        self._on_step = on_step
        self._overdue: Collection[str] = ()  # the workers whose answers are to be handed over
        self._cache_tokens = 0
        self._last_loss = Loss("the cluster is still starting", is_permanent=True)

    @property
    def can_wait(self) -> bool:
        """Whether a worker is serving, or a replacement is expected that a request can wait for."""
        return bool(self.pool.serving) or not self._last_loss.is_permanent

    def largest_cache_tokens(self) -> int:
        """The size of the largest KV cache among the workers. Raises UnavailableError unless `can_wait`."""
        if serving := self.pool.serving:
            self._cache_tokens = max(map(_cache_tokens, serving.values()))
        elif self._last_loss.is_permanent:
            raise UnavailableError(self._last_loss.reason)
        return self._cache_tokens

    def assign(self, answers: Iterable[Answer], avoided_group: int | None = None) -> None:
        """Start each answer on a worker. One that no worker can take waits, for up to the recovery timeout."""
        for siblings in _by_prompt(answers):
            if not self._try_to_assign(siblings, avoided_group):
                for answer in siblings:
                    left_s = self._recovery_timeout_s - answer.interrupted_for_s
                    self.waiting[answer] = asyncio.get_running_loop().call_later(left_s, self._give_up, answer)

    def release(self, answer: Answer) -> None:
        """Take an answer off the waiting list, if it is on it."""
        if timer := self.waiting.pop(answer, None):
            timer.cancel()

    def hand_over(self, worker_ids: Collection[str]) -> None:
        """Move these workers' answers, as soon as any other worker serves."""
        self._overdue = worker_ids
        for name in self.pool.streams.keys() & worker_ids if self.pool.serving else ():
            if name in self.pool.serving:  # it has been taken back, and the controller has yet to say so
                continue
            answers = self.pool.streams[name].hand_over()
            for answer in answers:
                answer.interrupt()
                log_event(logger, "answer handed over", request_id=answer.request_id, worker=name)
            self.assign(answers)

    def assign_waiting(self) -> None:
        if self.pool.serving:
            self._last_loss = self._last_loss._replace(is_permanent=False)
            self.largest_cache_tokens()  # which remembers it for a time when no worker is serving
            for siblings in _by_prompt(self.waiting):
                if self._try_to_assign(siblings):
                    for answer in siblings:
                        self.release(answer)

    async def close(self, reason: str = CLUSTER_IS_STOPPING) -> None:
        running = [answer for stream in self.pool.streams.values() for answer in stream.cancel_all()]
        for answer in [*self.waiting, *running]:
            answer.fail(UnavailableError(reason))
        await self.pool.close()
        await self.prefill_pool.close()

    def _try_to_assign(self, siblings: list[Answer], avoided_group: int | None = None) -> bool:
        """Start the answers to one prompt, if some worker's KV cache is large enough for them."""
        prompt = siblings[0].prompt
        serving = self.pool.serving
        loads = {
            name: stream.open_jobs
            for name, stream in serving.items()
            if _cache_tokens(stream) >= len(prompt.tokens) + prompt.sampling.max_tokens
        }
        if not loads:
            return False
        if avoided_group is not None:
            loads = {name: load for name, load in loads.items() if self.pool.groups.get(name) != avoided_group} or loads
        if prompt.received:
            loads = {name: loads[name] for name in prompt.resume_token.workers if name in loads} or loads
        for answer, (name, fields) in zip(siblings, self.placer.place(siblings, loads), strict=True):
            answer.worker = name
            answer.observer = self.placer
            serving[name].start(answer, self._vocabulary, fields)
        return True

    def _on_report(self, report: Report) -> None:
        if report.HasField("step"):
            self._on_step(report.step)
        if self._overdue:
            self.hand_over(self._overdue)
        if self.waiting or self._last_loss.is_permanent:
            self.assign_waiting()

    def _on_loss(self, answers: list[Answer], loss: Loss) -> None:
        is_outage = loss.is_permanent and not self.pool.serving
        if is_outage or not self._last_loss.is_permanent:
            self._last_loss = loss
        for answer in answers:
            answer.interrupt()
            log_event(logger, "answer interrupted", request_id=answer.request_id, reason=loss.reason)
        for answer in [*answers, *self.waiting] if is_outage else answers:
            if answer.has_ended:  # because another answer of its request has failed
                continue
            if is_outage:
                answer.fail(UnavailableError(loss.reason))
            elif answer.kills_workers:
                answer.fail(MoesaicError(f"this request ends the workers that run it, even alone: {loss.reason}"))
            elif answer.interrupted_for_s > self._recovery_timeout_s:
                self._give_up(answer)
        # A group's workers tend to fail together, and each of their deaths would count against these answers.
        self.assign((answer for answer in answers if not answer.has_ended), avoided_group=loss.group)

    def _give_up(self, answer: Answer) -> None:
        message = f"no worker could take the request within {self._recovery_timeout_s:g} s: {self._last_loss.reason}"
        answer.fail(UnavailableError(message))


def _by_prompt(answers: Iterable[Answer]) -> list[list[Answer]]:
    return [list(siblings) for _, siblings in itertools.groupby(answers, lambda answer: id(answer.prompt))]


def _cache_tokens(stream: WorkerStream) -> int:
    return stream.load.total_blocks * BLOCK_TOKENS
