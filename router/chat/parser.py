"""The interface of a chat format's parser."""

import hashlib
from typing import Protocol

from moesaic.protos.inference_pb2 import GenerateReply


class Parser(Protocol):
    """Splits a streaming answer into thoughts, text and tool calls, with the same result however it is cut up."""

    @property
    def may_stop(self) -> bool:
        """Whether thoughts or text come next, so that a stop string may end the answer here."""

    @property
    def call_count(self) -> int:
        """How many calls have begun."""

    @property
    def is_in_call(self) -> bool:
        """Whether a call has begun whose arguments are not complete. No stop string ends the answer there."""

    @property
    def is_thinking(self) -> bool:
        """Whether the last piece that was pushed belonged to thoughts or to their markers."""

    @property
    def held_space(self) -> str:
        """The white space at the end of the text, which is held back in case a marker follows."""

    def push(self, piece: str, reply: GenerateReply, last: bool) -> None:
        """Read the next piece of the answer, and add to `reply` whatever has become certain."""


def usual_call_id(id_seed: str, index: int) -> str:
    return "call_" + hashlib.sha256(f"{id_seed}:{index}".encode()).hexdigest()[:24]


def start_call(reply: GenerateReply, index: int, name: str, call_id: str) -> None:
    reply.tool_calls.add(index=index, id=call_id, name=name)


def extend_call(reply: GenerateReply, index: int, arguments: str) -> None:
    call = reply.tool_calls[-1] if reply.tool_calls else reply.tool_calls.add(index=index)
    call.arguments += arguments
