"""Admitting requests to the router's queue. The rules are in `limits.py`, and this module gives them the time."""

import contextlib
import time
from collections.abc import Iterator

from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.contracts.tenants import Tenant
from moesaic.router.admission.limits import TenantLimits


class Admitter:
    """Admits a request or refuses it, by its tenant's rate limits and the room in the queue.

    All deployments of a router share one. A refusal is an OverloadedError, unless the request could never fit.
    """

    def __init__(self, settings: RouterSettings) -> None:
        self._limits = TenantLimits(settings.max_requests, settings.max_prompt_tokens, settings.tenants)

    def check_room(self, tenant: Tenant) -> None:
        """Refuse a request that has not been read yet, if even the smallest one would be refused."""
        self._limits.check_room(tenant, 1, time.monotonic())

    @contextlib.contextmanager
    def admit(self, tenant: Tenant, answers: int) -> Iterator[None]:
        """Hold a place in the queue for each of a request's answers."""
        self._limits.enter(tenant, answers, time.monotonic())
        try:
            yield
        finally:
            self._limits.leave(tenant, answers)

    @contextlib.contextmanager
    def admit_prompts(self, tenant: Tenant, tokens: int) -> Iterator[None]:
        """Hold room in the queue for an admitted request's prompts, once their size is known."""
        # A burst of requests is admitted before any of them is charged, so the rate is checked again.
        self._limits.check_rate(tenant, "tokens", time.monotonic())
        self._limits.hold_prompts(tenant, tokens)
        try:
            yield
        finally:
            self._limits.release_prompts(tenant, tokens)

    def charge(self, tenant: Tenant, tokens: int) -> None:
        """Count tokens against the tenant's rate limit."""
        self._limits.charge(tenant, tokens, time.monotonic())

    def refund(self, tenant: Tenant) -> None:
        """Take a request off the tenant's rate limit, because it will be admitted a second time."""
        self._limits.refund(tenant, time.monotonic())
