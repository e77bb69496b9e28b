"""The router without its network skins: admits a request, prepares it, picks workers and streams the answer."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator

from moesaic.protos.errors import AuthenticationError, InvalidRequestError, OverloadedError, UnavailableError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.logs import log_event
from moesaic.protos.settings import RouterSettings
from moesaic.protos.tenants import Tenant
from moesaic.protos.worker_pb2 import Job
from moesaic.router.access import ANYONE, Access, Caller
from moesaic.router.admission import Admission
from moesaic.router.generation import Generation
from moesaic.router.metrics import Metrics
from moesaic.router.pool import WorkerPool
from moesaic.router.prompts import Preparer, Prompt
from moesaic.router.validation import check_requests, check_size
from moesaic.router.worker_stream import WorkerStream

logger = logging.getLogger(__name__)

_OUTCOMES: dict[type[BaseException], str] = {
    asyncio.CancelledError: "cancelled",
    AuthenticationError: "unauthenticated",
    InvalidRequestError: "invalid",
    OverloadedError: "overloaded",
    UnavailableError: "unavailable",
}


class Router:
    """Belongs to one event loop."""

    def __init__(self, settings: RouterSettings, on_loopback: bool) -> None:
        self.settings = settings
        self.access = Access(settings.tenants, on_loopback)
        self.workers = WorkerPool(
            settings.peer_timeout_s, settings.secret, lambda step: self.metrics.observe_step(step)
        )
        self.metrics: Metrics = Metrics(self.workers.total_load, lambda: self.workers.ready)
        self._admission = Admission(settings.max_requests, settings.tenants)
        self._preparer: Preparer | None = None

    @property
    def preparer(self) -> Preparer:
        if not self._preparer:
            raise UnavailableError("the cluster is still starting")
        return self._preparer

    async def load_tokenizer(self) -> None:
        """Comes before any worker is added."""
        self._preparer = await asyncio.to_thread(Preparer, self.settings)

    @contextlib.asynccontextmanager
    async def generate(
        self, requests: list[GenerateRequest], caller: Caller, score_each_answer: bool = False
    ) -> AsyncIterator[Generation]:
        """Start requests that differ only in their prompts, all or none. Any refusal comes before the block is
        entered, and leaving it frees them on their workers.
        """
        arrived_s, tenant, generation = time.monotonic(), ANYONE, None
        try:
            tenant = self.access.tenant(caller)
            check_requests(requests, self.settings.vocab_size)
            kv_tokens = self.workers.largest_cache_tokens()
            with contextlib.ExitStack() as place:
                place.enter_context(self._admitted(tenant, len(requests) * (requests[0].sampling.n or 1)))
                prompts = await self.preparer.prepare(requests, tenant.name, kv_tokens)
                self._admission.check(tenant, "tokens", time.monotonic())  # again: a burst is charged only now
                generation = Generation(
                    prompts,
                    self.metrics,
                    arrived_s,
                    charge=lambda tokens: self._admission.charge(tenant, tokens, time.monotonic()),
                    on_end=place.close,
                )
                handicap_s = requests[0].priority * self.settings.ageing_s
                common = Job(
                    request_id=caller.request_id, tenant=tenant.name, share=tenant.share, handicap_s=handicap_s
                )
                try:
                    generation.start(common, self._choose, self.preparer.tokenizer.token_bytes, score_each_answer)
                    yield generation
                finally:
                    generation.cancel()
        except BaseException as error:
            self._record(caller, tenant, _outcome(error), arrived_s, generation)
            raise
        self._record(caller, tenant, generation.outcome, arrived_s, generation)

    @contextlib.contextmanager
    def reading(self, caller: Caller) -> Iterator[None]:
        """For a skin that must parse a request before `generate`: checks the key first, and counts a refusal."""
        arrived_s, tenant = time.monotonic(), ANYONE
        try:
            tenant = self.access.tenant(caller)
            yield
        except BaseException as error:
            self._record(caller, tenant, _outcome(error), arrived_s, None)
            raise

    async def tokenize(self, request: GenerateRequest, caller: Caller, add_special_tokens: bool = True) -> list[int]:
        with self._admitted(self.access.tenant(caller), 1):
            check_size(request)
            return await self.preparer.tokenize(request, add_special_tokens)

    async def detokenize(self, token_ids: list[int], caller: Caller) -> str:
        with self._admitted(self.access.tenant(caller), 1):
            return await self.preparer.detokenize(token_ids)

    async def close(self) -> None:
        await self.workers.close()
        if self._preparer:
            self._preparer.close()

    @contextlib.contextmanager
    def _admitted(self, tenant: Tenant, answers: int) -> Iterator[None]:
        self._admission.enter(tenant, answers, time.monotonic())
        try:
            yield
        finally:
            self._admission.leave(tenant, answers)

    def _choose(self, prompt: Prompt) -> WorkerStream:
        worker = self.workers.choose(prompt.block_keys, len(prompt.tokens) + prompt.sampling.max_tokens)
        if prompt.grammar:
            worker.teach(self.preparer.vocabulary)
        return worker

    def _record(
        self, caller: Caller, tenant: Tenant, outcome: str, arrived_s: float, generation: Generation | None
    ) -> None:
        self.metrics.requests.labels(outcome).inc()
        log_event(
            logger,
            "request ended",
            request_id=caller.request_id,
            tenant=tenant.name,
            outcome=outcome,
            prompt_tokens=generation.usage.prompt_tokens if generation else 0,
            completion_tokens=generation.usage.completion_tokens if generation else 0,
            duration_s=round(time.monotonic() - arrived_s, 4),
        )


def _outcome(error: BaseException) -> str:
    return next((outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind)), "error")
