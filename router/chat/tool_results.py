"""Putting tool results in the order of their calls, since most chat templates pair the two by position."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from moesaic.protos.inference_pb2 import Message


@dataclass
class _Exchange:
    """A message, and the results that belong behind it."""

    message: Message
    by_call: dict[int, Message] = field(default_factory=dict)  # by the call's place in the message
    others: list[Message] = field(default_factory=list)  # whose ids name no call

    def in_order(self) -> Iterator[Message]:
        """Results without a known id go by their names, or else take the free places in turn.

        Calls that still have no result come last.
        """
        calls, results = self.message.tool_calls, dict(self.by_call)
        free: defaultdict[str, deque[int]] = defaultdict(deque)
        for place, call in enumerate(calls):
            if place not in results:
                free[call.name].append(place)
        others: deque[Message] = deque()
        for result in self.others:
            if places := free[result.name]:
                results[places.popleft()] = result
            else:
                others.append(result)
        for place in range(len(calls)):
            if place not in results and others:
                results[place] = others.popleft()
        message = self.message
        if results and max(results) >= len(results):
            message = Message()
            message.CopyFrom(self.message)
            del message.tool_calls[:]
            message.tool_calls.extend(calls[p] for p in sorted(range(len(calls)), key=lambda p: p not in results))
        yield message
        yield from (results[place] for place in sorted(results))
        yield from others


def in_call_order(messages: Iterable[Message]) -> list[Message]:
    """A result moves only past other results and the assistant's messages."""
    exchanges: list[_Exchange] = []
    waiting: dict[str, deque[tuple[_Exchange, int]]] = {}  # by id, which some clients repeat
    for message in messages:
        if message.role == "tool" and exchanges:
            if calls := waiting.get(message.tool_call_id):
                exchange, place = calls.popleft()
                exchange.by_call[place] = message
            else:
                exchanges[-1].others.append(message)
            continue
        exchanges.append(exchange := _Exchange(message))
        if message.role != "assistant":
            waiting.clear()
        waiting.update((call.id, deque()) for call in message.tool_calls if call.id)
        for place, call in enumerate(message.tool_calls):
            if call.id:
                waiting[call.id].append((exchange, place))
    return [message for exchange in exchanges for message in exchange.in_order()]
