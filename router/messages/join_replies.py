"""Joining an answer's replies."""

import io
from collections.abc import Iterable

from moesaic.protos.inference_pb2 import GenerateReply, ToolCall


class ReplyJoiner:
    """Joins the streamed replies of one answer into a single reply."""

    def __init__(self) -> None:
        self._whole = GenerateReply()
        self._text = io.StringIO()
        self._reasoning = io.StringIO()
        self._expert_ids = io.BytesIO()
        self._calls: dict[int, tuple[ToolCall, io.StringIO]] = {}  # each call's first piece, and its arguments

    def add(self, reply: GenerateReply) -> None:
        self._whole.MergeFrom(reply)
        self._text.write(reply.text)
        self._reasoning.write(reply.reasoning)
        if reply.HasField("routed_experts"):
            self._expert_ids.write(reply.routed_experts.ids)
        for piece in reply.tool_calls:
            self._calls.setdefault(piece.index, (piece, io.StringIO()))[1].write(piece.arguments)

    def whole(self) -> GenerateReply:
        whole = self._whole
        whole.text = self._text.getvalue()
        whole.reasoning = self._reasoning.getvalue()
        if whole.HasField("routed_experts"):
            whole.routed_experts.ids = self._expert_ids.getvalue()
        del whole.tool_calls[:]
        for index, (first, arguments) in self._calls.items():
            whole.tool_calls.add(index=index, id=first.id, name=first.name, arguments=arguments.getvalue())
        return whole


def join_replies(replies: Iterable[GenerateReply]) -> GenerateReply:
    joiner = ReplyJoiner()
    for reply in replies:
        joiner.add(reply)
    return joiner.whole()
