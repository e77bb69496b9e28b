"""Putting tool results in the order of their calls, since most chat templates pair the two by position."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from moesaic.protos.inference_pb2 import Message


@dataclass
class _Turn:
    """A message, and the results that belong after it."""

    message: Message
    by_call: dict[int, Message] = field(default_factory=dict)  # by the call's position in the message
    others: list[Message] = field(default_factory=list)  # whose ids name no call

    def in_order(self) -> Iterator[Message]:
        """Results without a known id go by their names, or else take the free positions in order.

        Calls that still have no result come last.
        """
        calls = self.message.tool_calls
        results = dict(self.by_call)
        free: defaultdict[str, deque[int]] = defaultdict(deque)
        for position, call in enumerate(calls):
            if position not in results:
                free[call.name].append(position)
        others: deque[Message] = deque()
        for result in self.others:
            if positions := free[result.name]:
                results[positions.popleft()] = result
            else:
                others.append(result)
        for position in range(len(calls)):
            if position not in results and others:
                results[position] = others.popleft()
        message = self.message
        if results and max(results) >= len(results):
            message = Message()
            message.CopyFrom(self.message)
            del message.tool_calls[:]
            message.tool_calls.extend(calls[p] for p in sorted(range(len(calls)), key=lambda p: p not in results))
        yield message
        yield from (results[position] for position in sorted(results))
        yield from others


def in_call_order(messages: Iterable[Message]) -> list[Message]:
    """The messages, with each result after its call. A result moves only past results and assistant messages."""
    turns: list[_Turn] = []
    waiting: dict[str, deque[tuple[_Turn, int]]] = {}  # by id, which some clients repeat
    for message in messages:
        if message.role == "tool" and turns:
            if calls := waiting.get(message.tool_call_id):
                turn, position = calls.popleft()
                turn.by_call[position] = message
            else:
                turns[-1].others.append(message)
            continue
        turn = _Turn(message)
        turns.append(turn)
        if message.role != "assistant":
            waiting.clear()
        waiting.update((call.id, deque()) for call in message.tool_calls if call.id)
        for position, call in enumerate(message.tool_calls):
            if call.id:
                waiting[call.id].append((turn, position))
    return [message for turn in turns for message in turn.in_order()]
