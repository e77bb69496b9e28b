"""The two kinds of limit that a tenant's request must pass: a rate, and a share of the queue."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.errors import OverloadedError

_BORROWABLE = 0.75  # of the queue. The rest is kept for tenants that hold less than their share of it.


class RateLimit:
    """A token bucket. It fills steadily up to a minute's worth, and may go into debt, so no request is too large."""

    def __init__(self, per_minute: float) -> None:
        self._capacity = self._left = max(per_minute, 1)
        self._per_s = per_minute / 60
        self._filled_s = 0.0

    def change(self, per_minute: float, now_s: float) -> None:
        """Apply a new rate. What has been spent still counts, but a lower rate does not put the bucket into debt."""
        self.spend(0, now_s)
        capacity = max(per_minute, 1)
        self._left = min(self._left + max(capacity - self._capacity, 0), capacity)
        self._capacity = capacity
        self._per_s = per_minute / 60

    def spend(self, amount: float, now_s: float) -> float:
        """Take `amount` out, and return how long it will be until the bucket holds at least one."""
        self._left = min(self._left + max(now_s - self._filled_s, 0) * self._per_s, self._capacity) - amount
        self._filled_s = now_s
        return max(1 - self._left, 0) / self._per_s


class QueueLimit:
    """A limit on the answers, or the prompt tokens, in the queue. Tenants divide it by their shares."""

    def __init__(self, setting: str, limit: int, tenants: Sequence[Tenant]) -> None:
        self.held: Counter[str] = Counter()  # by tenant
        self._setting = setting
        self.change(limit, tenants)

    def change(self, limit: int, tenants: Sequence[Tenant]) -> None:
        """Apply a new limit. Requests that are already in the queue stay, even above it."""
        self._limit = limit
        self._all_shares = sum(tenant.share for tenant in tenants if not tenant.only_looks) or 1.0

    def most_for(self, tenant: Tenant) -> int:
        """What the tenant could hold if the queue were empty."""
        return int(max(self._share_of(tenant), self._limit * _BORROWABLE))

    def check_room(self, tenant: Tenant, amount: int) -> None:
        within_share = self.held[tenant.name] + amount <= self._share_of(tenant)
        if self.held.total() + amount > (self._limit if within_share else self._limit * _BORROWABLE):
            raise OverloadedError(
                f"the queue is full ({self._setting} is {self._limit}): try again later", limit="queue_full"
            )

    @contextlib.contextmanager
    def hold(self, tenant: Tenant, amount: int) -> Iterator[None]:
        self.held[tenant.name] += amount
        try:
            yield
        finally:
            self.held[tenant.name] -= amount

    def _share_of(self, tenant: Tenant) -> float:
        return max(self._limit * tenant.share / self._all_shares, 1)
