"""Admitting requests to the router's queue."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager

from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import InvalidRequestError, OverloadedError
from moesaic.router.admission.limits import QueueLimit, RateLimit


class Admitter:
    """Admits a request or refuses it, by its tenant's rate limits and the room in the queue, for all deployments."""

    def __init__(self, max_answers: int, max_prompt_tokens: int, tenants: Sequence[Tenant]) -> None:
        self._answers = QueueLimit("router.max_requests", max_answers, tenants)
        self._prompt_tokens = QueueLimit("router.max_prompt_tokens", max_prompt_tokens, tenants)
        self._rates: dict[tuple[str, str], RateLimit] = {}
        self.change(max_answers, max_prompt_tokens, tenants)

    def change(self, max_answers: int, max_prompt_tokens: int, tenants: Sequence[Tenant]) -> None:
        """Apply new limits. Tenants are matched by name, so one whose keys change keeps its usage so far."""
        self._answers.change(max_answers, tenants)
        self._prompt_tokens.change(max_prompt_tokens, tenants)
        rates = {
            (tenant.name, unit): rate
            for tenant in tenants
            for unit, rate in (("requests", tenant.requests_per_minute), ("tokens", tenant.tokens_per_minute))
            if rate
        }
        self._rates = {key: self._rates.get(key) or RateLimit(rate) for key, rate in rates.items()}
        for key, rate in rates.items():
            self._rates[key].change(rate, time.monotonic())

    def check_room(self, tenant: Tenant, answers: int) -> None:
        if answers > (most := self._answers.most_for(tenant)):
            raise InvalidRequestError(f"the request asks for {answers} answers, and at most {most} fit the queue", "n")
        self._check_rate(tenant, "requests")
        self._check_rate(tenant, "tokens")
        self._answers.check_room(tenant, answers)

    def admit(self, tenant: Tenant, answers: int) -> AbstractContextManager[None]:
        """Hold a place in the queue for each of a request's answers. A refused request is not charged."""
        self.check_room(tenant, answers)
        self.charge(tenant, "requests", 1)
        return self._answers.hold(tenant, answers)

    def admit_prompts(self, tenant: Tenant, tokens: int) -> AbstractContextManager[None]:
        """Hold room in the queue for an admitted request's prompts, once their size is known."""
        self._check_rate(tenant, "tokens")  # again, since a burst is admitted before any of it is charged
        if self._prompt_tokens.held.total():  # an empty queue takes any request
            self._prompt_tokens.check_room(tenant, tokens)
        return self._prompt_tokens.hold(tenant, tokens)

    def charge(self, tenant: Tenant, unit: str, amount: int) -> float:
        """Count "requests" or "tokens" against the tenant's rate limit, and return how long it must now wait."""
        rate = self._rates.get((tenant.name, unit))
        return rate.spend(amount, time.monotonic()) if rate else 0.0

    def _check_rate(self, tenant: Tenant, unit: str) -> None:
        if wait_s := self.charge(tenant, unit, 0):
            limit = f"{unit}_per_minute"
            raise OverloadedError(f"this key has reached its {limit}: try again in {wait_s:.1f} s", wait_s, limit)
