"""Joining an answer's replies."""

from collections import defaultdict
from collections.abc import Iterable

from moesaic.protos.inference_pb2 import GenerateReply, ToolCall


def join_replies(replies: Iterable[GenerateReply]) -> GenerateReply:
    whole, texts, thoughts = GenerateReply(), [], []
    pieces: defaultdict[int, list[ToolCall]] = defaultdict(list)
    for reply in replies:
        whole.MergeFrom(reply)
        texts.append(reply.text)
        thoughts.append(reply.reasoning)
        for piece in reply.tool_calls:
            pieces[piece.index].append(piece)
    whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
    del whole.tool_calls[:]
    for index, call in pieces.items():
        arguments = "".join(piece.arguments for piece in call)
        whole.tool_calls.add(index=index, id=call[0].id, name=call[0].name, arguments=arguments)
    return whole
