"""The responses that a router keeps for later requests."""

from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass

_OVERHEAD_BYTES = 512  # of an entry's objects and its key


@dataclass(frozen=True)
class StoredResponse:
    """A response, as JSON. It has its whole conversation, so it does not depend on earlier ones."""

    head: bytes  # the response's object up to the value of its last field, which is `output`
    output: bytes
    conversation: bytes

    @property
    def size_bytes(self) -> int:
        return len(self.head) + len(self.output) + len(self.conversation) + _OVERHEAD_BYTES

    def pieces(self) -> list[bytes]:
        return [self.head, self.output, b"}"]


class ResponseStore:
    """Each tenant's responses, within one limit for all.

    When it is full, the tenant that holds the most loses the response that it used longest ago. So a tenant that holds
    no more than an equal share never loses one.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._responses: defaultdict[str, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._held_bytes: Counter[str] = Counter()
        self._total_bytes = 0

    def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        responses = self._responses[tenant]
        if response_id in responses:
            responses.move_to_end(response_id)
        return responses.get(response_id)

    def put(self, tenant: str, response_id: str, response: StoredResponse) -> None:
        if response.size_bytes > self._limit_bytes:
            return
        self._responses[tenant][response_id] = response
        self._count(tenant, response.size_bytes)
        while self._total_bytes > self._limit_bytes:
            [(largest, _)] = self._held_bytes.most_common(1)
            self.delete(largest, next(iter(self._responses[largest])))

    def delete(self, tenant: str, response_id: str) -> bool:
        """Returns whether the response was there."""
        response = self._responses[tenant].pop(response_id, None)
        if response:
            self._count(tenant, -response.size_bytes)
        return response is not None

    def _count(self, tenant: str, added_bytes: int) -> None:
        self._held_bytes[tenant] += added_bytes
        self._total_bytes += added_bytes
