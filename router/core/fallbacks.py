"""Where a request goes when its deployment cannot take it."""

import asyncio
import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator

from moesaic.protos.contracts.settings import FallbackSettings
from moesaic.protos.errors import OverloadedError, UnavailableError
from moesaic.router.admission.admitter import Admitter
from moesaic.router.core.catalog import Catalog
from moesaic.router.core.deployment import Deployment
from moesaic.router.core.open_request import OpenRequest
from moesaic.router.dispatch.fallback import Fallback, Forwarded
from moesaic.router.messages.checked import CheckedRequests


class Fallbacks:
    """The router's fallback, and those from before a reload that still have streams."""

    def __init__(self, settings: FallbackSettings | None, catalog: Catalog, admitter: Admitter) -> None:
        self._catalog = catalog
        self._admitter = admitter
        self._remote: Fallback | None = None
        self._streams: Counter[Fallback] = Counter()  # for each that is not closed yet
        self._closing: set[asyncio.Task[None]] = set()
        self.change(settings)

    def change(self, settings: FallbackSettings | None) -> None:
        """Switch to a new fallback. If its certificates cannot be read, raise OSError and change nothing."""
        self._remote = Fallback(settings) if settings and (settings.address or settings.url) else None
        self._model = settings.model if settings and not self._remote else None
        if self._remote:
            self._streams[self._remote] = 0
        self._close_unused()

    def deployment_for(self, checked: CheckedRequests) -> Deployment | None:
        """Return the deployment of this cluster that stands in, if there is one that serves."""
        if self._model not in self._catalog.names or not checked.is_portable:
            return None
        other = self._catalog.find(self._model)
        return other if other.workers.serving else None

    async def forward(
        self, request: OpenRequest, checked: CheckedRequests, can_stay: Callable[[], bool]
    ) -> Forwarded | None:
        """Pass a request on to the other cluster or server, or return None if it must stay here.

        A request is passed on only once, so two clusters can back each other up.
        """
        if not (remote := self._remote) or not checked.is_portable or request.caller.is_forwarded:
            return None
        async with contextlib.AsyncExitStack() as attempt:
            attempt.enter_context(self._admitter.admit(request.tenant, checked.answers))
            attempt.enter_context(self._in_use(remote))
            charge = functools.partial(self._admitter.charge, request.tenant, "tokens")
            try:
                forwarded = await attempt.enter_async_context(remote.generate(checked.first(), request.caller, charge))
            except (UnavailableError, OverloadedError):
                if not can_stay():
                    raise
                self._admitter.charge(request.tenant, "requests", -1)  # it will be admitted a second time
                return None
            request.cleanup.push_async_exit(attempt.pop_all())
        return forwarded

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(remote.close() for remote in self._streams))

    @contextlib.contextmanager
    def _in_use(self, remote: Fallback) -> Iterator[None]:
        self._streams[remote] += 1
        try:
            yield
        finally:
            self._streams[remote] -= 1
            self._close_unused()

    def _close_unused(self) -> None:
        for remote in [own for own, streams in self._streams.items() if not streams and own is not self._remote]:
            del self._streams[remote]
            self._closing.add(task := asyncio.create_task(remote.close()))
            task.add_done_callback(self._closing.discard)
