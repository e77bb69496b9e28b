"""The rules for admitting a tenant's request: its rate limits, and its share of the queue."""

from collections import Counter
from collections.abc import Sequence

from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import InvalidRequestError, OverloadedError

_BORROWABLE = 0.75  # of the queue. The rest is kept for tenants that hold less than their share of it.


class _TokenBucket:
    """A rate limit. It fills steadily up to a minute's worth, and may go into debt, so no request is too large."""

    def __init__(self, per_minute: float) -> None:
        self._capacity = self._left = max(per_minute, 1)
        self._per_s = per_minute / 60
        self._filled_s = 0.0

    def spend(self, amount: float, now_s: float) -> float:
        """Take `amount` out, and return how long it will be until the bucket holds at least one."""
        self._left = min(self._left + max(now_s - self._filled_s, 0) * self._per_s, self._capacity) - amount
        self._filled_s = now_s
        return max(1 - self._left, 0) / self._per_s


class TenantLimits:
    """Counts what each tenant holds of the queue and has used of its rate limits. The time is an argument."""

    def __init__(self, max_answers: int, max_prompt_tokens: int, tenants: Sequence[Tenant]) -> None:
        self._max_answers = max_answers
        self._max_prompt_tokens = max_prompt_tokens
        self._prompt_tokens: Counter[str] = Counter()
        self._all_shares = sum(tenant.share for tenant in tenants) or 1.0
        self._open: Counter[str] = Counter()
        self._buckets = {
            (tenant.name, unit): _TokenBucket(rate)
            for tenant in tenants
            for unit, rate in (("requests", tenant.requests_per_minute), ("tokens", tenant.tokens_per_minute))
            if rate
        }

    def enter(self, tenant: Tenant, answers: int, now_s: float) -> None:
        """Count a request in. If it may not enter, this raises and counts nothing."""
        self.check_room(tenant, answers, now_s)
        self._open[tenant.name] += answers
        self._spend(tenant, "requests", 1, now_s)

    def check_room(self, tenant: Tenant, answers: int, now_s: float) -> None:
        limit = self._max_answers
        most = int(max(self._share_of(tenant, limit), limit * _BORROWABLE))
        if answers > most:
            raise InvalidRequestError(f"the request asks for {answers} answers, and at most {most} fit the queue", "n")
        for unit in ("requests", "tokens"):
            self.check_rate(tenant, unit, now_s)
        if not self._fits(tenant, answers, self._open, limit):
            raise OverloadedError(f"the queue is full (router.max_requests is {limit}): try again later")

    def hold_prompts(self, tenant: Tenant, tokens: int) -> None:
        """Count prompt tokens in, or raise if there is no room for them. An empty queue takes any request."""
        limit = self._max_prompt_tokens
        if self._prompt_tokens.total() and not self._fits(tenant, tokens, self._prompt_tokens, limit):
            raise OverloadedError(f"the queue is full (router.max_prompt_tokens is {limit}): try again later")
        self._prompt_tokens[tenant.name] += tokens

    def release_prompts(self, tenant: Tenant, tokens: int) -> None:
        self._prompt_tokens[tenant.name] -= tokens

    def check_rate(self, tenant: Tenant, unit: str, now_s: float) -> None:
        if wait_s := self._spend(tenant, unit, 0, now_s):
            raise OverloadedError(f"this key has reached its {unit}_per_minute: try again in {wait_s:.1f} s", wait_s)

    def leave(self, tenant: Tenant, answers: int) -> None:
        self._open[tenant.name] -= answers

    def refund(self, tenant: Tenant, now_s: float) -> None:
        """Undo the rate limit's count of a request that will enter a second time."""
        self._spend(tenant, "requests", -1, now_s)

    def charge(self, tenant: Tenant, tokens: int, now_s: float) -> None:
        self._spend(tenant, "tokens", tokens, now_s)

    def _share_of(self, tenant: Tenant, limit: int) -> float:
        return max(limit * tenant.share / self._all_shares, 1)

    def _fits(self, tenant: Tenant, amount: int, held: Counter[str], limit: int) -> bool:
        within_share = held[tenant.name] + amount <= self._share_of(tenant, limit)
        return held.total() + amount <= (limit if within_share else limit * _BORROWABLE)

    def _spend(self, tenant: Tenant, unit: str, amount: float, now_s: float) -> float:
        bucket = self._buckets.get((tenant.name, unit))
        return bucket.spend(amount, now_s) if bucket else 0.0
