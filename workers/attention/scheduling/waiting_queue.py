"""The order in which waiting sequences enter the batch."""

import bisect
from collections import Counter, deque
from operator import attrgetter

from moesaic.workers.attention.scheduling.sequence import Sequence


class WaitingQueue:
    """The sequences that are not running yet, in the order in which they will be admitted.

    Those that were put back come first. Then comes the tenant that has had the fewest tokens for its share. Within a
    tenant, the earliest `due_s` goes first. A low priority is a fixed delay there, so a sequence that has waited long
    enough passes every new one. Priorities do not count between tenants, or each would claim the highest.
    """

    def __init__(self) -> None:
        self._put_back: deque[Sequence] = deque()
        self._queues: dict[str, list[Sequence]] = {}
        self._served: dict[str, float] = {}  # tokens over share, of the tenants that have open sequences
        self._open: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._put_back) + sum(map(len, self._queues.values()))

    def add(self, sequence: Sequence) -> None:
        tenant = sequence.tenant
        if tenant not in self._queues:
            # A tenant earns no credit while it has nothing waiting.
            floor = min((self._served[other] for other in self._queues or self._served), default=0.0)
            self._served[tenant] = max(self._served.get(tenant, 0.0), floor)
        bisect.insort(self._queues.setdefault(tenant, []), sequence, key=attrgetter("due_s"))
        self._open[tenant] += 1

    def first(self) -> Sequence | None:
        if self._put_back:
            return self._put_back[0]
        return self._queues[min(self._queues, key=self._served.__getitem__)][0] if self._queues else None

    def heads(self) -> list[Sequence]:
        """Each tenant's next sequence, leaving out those that were put back."""
        return [queue[0] for queue in self._queues.values()]

    def take(self, sequence: Sequence) -> None:
        if sequence in self._put_back:
            self._put_back.remove(sequence)
            return
        queue = self._queues[sequence.tenant]
        queue.remove(sequence)
        if not queue:
            del self._queues[sequence.tenant]

    def put_back(self, sequence: Sequence) -> None:
        self._put_back.appendleft(sequence)

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self._served[sequence.tenant] += tokens / sequence.share

    def close(self, sequence: Sequence) -> None:
        """Note the end of a sequence that has been taken."""
        self._open[sequence.tenant] -= 1
        if not self._open[sequence.tenant]:
            del self._open[sequence.tenant], self._served[sequence.tenant]
