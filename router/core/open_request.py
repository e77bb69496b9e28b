"""A request while it is open, and what is recorded of it when it ends."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import (
    AuthenticationError,
    InvalidRequestError,
    MoesaicError,
    OverloadedError,
    PermissionDeniedError,
    UnavailableError,
)
from moesaic.protos.inference_pb2 import Usage
from moesaic.protos.process.logs import log_event
from moesaic.router.admission.auth import ANYONE, Caller
from moesaic.router.core.deployment import Deployment
from moesaic.router.dispatch.fallback import Forwarded
from moesaic.router.dispatch.generation import Generation
from moesaic.router.monitoring.ended_request import EndedRequest
from moesaic.router.monitoring.outcomes import ANSWERED, cause_of

logger = logging.getLogger(__name__)

_OUTCOMES: dict[type[BaseException], str] = {
    asyncio.CancelledError: "cancelled",
    AuthenticationError: "unauthenticated",
    PermissionDeniedError: "unauthenticated",
    InvalidRequestError: "invalid",
    OverloadedError: "overloaded",
    UnavailableError: "unavailable",
}


@dataclass(eq=False)
class OpenRequest:
    """A request to generate, from its arrival until its client has read the last reply."""

    caller: Caller
    tenant: Tenant = ANYONE
    arrived_s: float = field(default_factory=time.monotonic)
    deployment: Deployment | None = None  # once it has been read
    answers: int = 1
    generation: Generation | Forwarded | None = None
    cleanup: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    _deadline: asyncio.Timeout | None = None
    _interruption: MoesaicError | None = None

    @property
    def answered_by(self) -> str:
        """The id of the deployment that answers, or "" if none of this cluster does."""
        return self.deployment.settings.id if self.deployment and not isinstance(self.generation, Forwarded) else ""

    @contextlib.asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """The block raises the error that `interrupt` is given."""
        try:
            async with asyncio.timeout(None) as self._deadline:
                yield
        except TimeoutError:
            if not self._interruption:
                raise
            raise self._interruption from None
        finally:
            self._deadline = None

    def interrupt(self, error: MoesaicError) -> None:
        """End the request, whether it is still being read, runs on workers, or was passed on to the fallback."""
        if isinstance(self.generation, Generation):
            if self.generation.ended_s is None:
                self.generation.fail(error)
        elif self._deadline and not self._interruption:
            self._interruption = error
            self._deadline.reschedule(0)

    def end(self, error: BaseException | None) -> EndedRequest:
        """Log and count the request, and return it as metrics and spans take it."""
        ended = self._as_ended(error)
        if self.deployment and ended.deployment and ended.outcome in ANSWERED:
            self.deployment.finished += 1
        log_event(
            logger,
            "request ended",
            request_id=ended.request_id,
            tenant=ended.tenant,
            deployment=self.answered_by,
            outcome=ended.outcome,
            prompt_tokens=ended.usage.prompt_tokens,
            completion_tokens=ended.usage.completion_tokens,
            duration_s=round(time.monotonic() - self.arrived_s, 4),
        )
        return ended

    def _as_ended(self, error: BaseException | None) -> EndedRequest:
        generation = self.generation
        local = generation if isinstance(generation, Generation) else None
        if error:
            outcome = next((name for kind, name in _OUTCOMES.items() if isinstance(error, kind)), "error")
        else:
            outcome = generation.outcome if generation else "error"
        return EndedRequest(
            traceparent=self.caller.traceparent,
            request_id=self.caller.request_id,
            tenant=self.tenant.name,
            outcome=outcome,
            arrived_s=self.arrived_s,
            model=generation.model if generation else None,
            deployment=self.answered_by or None,
            answers=self.answers,
            cause=cause_of(error) if error else "",
            usage=generation.usage if generation else Usage(),
            is_forwarded=isinstance(generation, Forwarded),
            phase_starts_s=(local.arrived_s, local.admitted_s, local.first_token_s) if local else (),
            generated_s=local.ended_s if local else None,
        )
