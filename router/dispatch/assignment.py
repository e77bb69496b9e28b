"""Finding each answer a worker: at first, and again whenever its worker is lost."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable

from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.process.logs import log_event
from moesaic.protos.worker_pb2 import Report, Step, Vocabulary
from moesaic.router.dispatch.answer import Answer
from moesaic.router.dispatch.worker_choice import Dispatcher
from moesaic.router.dispatch.worker_pool import WorkerPool
from moesaic.router.dispatch.worker_stream import Loss, WorkerStream

logger = logging.getLogger(__name__)


class Assigner:
    def __init__(
        self, settings: RouterSettings, vocabulary: Callable[[], Vocabulary], on_step: Callable[[Step], None]
    ) -> None:
        self.pool = WorkerPool[Answer](settings.peer_timeout_s, settings.secret, self._on_report, self._on_loss)
        self.waiting: dict[Answer, None] = {}  # for a worker, in order
        self._settings, self._vocabulary, self._on_step = settings, vocabulary, on_step
        self._dispatcher = Dispatcher()
        self._timers: dict[Answer, asyncio.TimerHandle] = {}
        self._cache_tokens = 0
        self._last_loss = Loss("the cluster is still starting", is_lasting=True)

    @property
    def has_hope(self) -> bool:
        """Whether a request can be served now, or should wait for a replacement."""
        return bool(self.pool.serving) or not self._last_loss.is_lasting

    def largest_cache_tokens(self) -> int:
        """Raises unless it `has_hope`."""
        if serving := self.pool.serving:
            self._cache_tokens = max(map(_cache_tokens, serving.values()))
        elif self._last_loss.is_lasting:
            raise UnavailableError(self._last_loss.reason)
        return self._cache_tokens

    def seat(self, answers: Iterable[Answer]) -> None:
        for siblings in _by_prompt(answers):
            if not self._try(siblings):
                for answer in siblings:
                    self.waiting[answer] = None
                    left_s = self._settings.recovery_timeout_s - answer.interrupted_for_s
                    self._timers[answer] = asyncio.get_running_loop().call_later(left_s, self._give_up, answer)

    def release(self, answer: Answer) -> None:
        """It waits no more, if it did."""
        if timer := self._timers.pop(answer, None):
            timer.cancel()
            del self.waiting[answer]

    def seat_waiting(self) -> None:
        if self.pool.serving:
            self._last_loss = self._last_loss._replace(is_lasting=False)
            self.largest_cache_tokens()
            for siblings in _by_prompt(self.waiting):
                if self._try(siblings):
                    for answer in siblings:
                        self.release(answer)

    async def close(self) -> None:
        for answer in [*self.waiting, *(own for stream in self.pool.streams.values() for own in stream.take_back())]:
            answer.fail(UnavailableError("the cluster is stopping"))
        await self.pool.close()

    def _try(self, siblings: list[Answer]) -> bool:
        prompt, serving = siblings[0].prompt, self.pool.serving
        loads = {
            name: stream.open_jobs
            for name, stream in serving.items()
            if _cache_tokens(stream) >= len(prompt.tokens) + prompt.sampling.max_tokens
        }
        if not loads:
            return False
        self._dispatcher.keep_workers(
            {name: own.load.total_blocks * self._settings.deployment.prefix_cache for name, own in serving.items()}
        )
        for answer, name in zip(
            siblings, self._dispatcher.choose(prompt.block_keys, loads, len(siblings)), strict=True
        ):
            if prompt.grammar:
                serving[name].teach(self._vocabulary())
            answer.start(serving[name])
        return True

    def _on_report(self, report: Report) -> None:
        if report.HasField("step"):
            self._on_step(report.step)
        if self.waiting or self._last_loss.is_lasting:
            self.seat_waiting()

    def _on_loss(self, answers: list[Answer], loss: Loss) -> None:
        is_hopeless = loss.is_lasting and not self.pool.serving
        if is_hopeless or not self._last_loss.is_lasting:
            self._last_loss = loss
        for answer in answers:
            answer.interrupt()
            log_event(logger, "answer interrupted", request_id=answer.request_id, reason=loss.reason)
        for answer in [*answers, *self.waiting] if is_hopeless else answers:
            if answer.has_ended:  # with another answer of its request
                continue
            if is_hopeless:
                answer.fail(UnavailableError(loss.reason))
            elif answer.is_guilty:
                answer.fail(MoesaicError(f"this request ends the workers that run it, even alone: {loss.reason}"))
            elif answer.interrupted_for_s > self._settings.recovery_timeout_s:
                self._give_up(answer)
        self.seat(answer for answer in answers if not answer.has_ended)

    def _give_up(self, answer: Answer) -> None:
        timeout_s, reason = self._settings.recovery_timeout_s, self._last_loss.reason
        answer.fail(UnavailableError(f"no worker could take the request within {timeout_s:g} s: {reason}"))


def _by_prompt(answers: Iterable[Answer]) -> list[list[Answer]]:
    return [list(siblings) for _, siblings in itertools.groupby(answers, lambda answer: id(answer.prompt))]


def _cache_tokens(stream: WorkerStream[Answer]) -> int:
    return stream.load.total_blocks * BLOCK_TOKENS
