"""Reading whole answers out of replies."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.messages.join_replies import ReplyJoiner


class AnswerJoiner:
    """Joins the interleaved replies of one request into a single reply for each of its answers."""

    def __init__(self) -> None:
        self._joiners: defaultdict[int, ReplyJoiner] = defaultdict(ReplyJoiner)

    def add(self, reply: GenerateReply) -> None:
        self._joiners[reply.index].add(reply)

    def answers(self) -> list[GenerateReply]:
        """The answers in order. Each names the model, and the first has the usage of all."""
        answers = [self._joiners[index].whole() for index in sorted(self._joiners)]
        # These fields come with the stream's first or last reply, which can belong to any answer.
        model = max(answer.model for answer in answers)
        fingerprint = max(answer.system_fingerprint for answer in answers)
        deployment = max(answer.deployment for answer in answers)
        for answer in answers:
            answer.model = model
            answer.deployment = deployment
            answer.system_fingerprint = fingerprint
            if answer.index and answer.HasField("usage"):
                answers[0].usage.CopyFrom(answer.usage)
                answer.ClearField("usage")
        return answers


def in_one_list(answers_by_prompt: Iterable[list[GenerateReply]]) -> list[GenerateReply]:
    """All answers, numbered as over HTTP: answer c to prompt p has the index p * n + c."""
    answers = [answer for own in answers_by_prompt for answer in own]
    for index, answer in enumerate(answers):
        answer.index = index
    return answers


def routed_experts(reply: GenerateReply) -> memoryview:
    """The ids of the experts that a reply's tokens went through, with the shape (tokens, layers, top_k).

    Index it as `[token, layer, rank]`, call its `tolist`, or pass it to `numpy.asarray`.
    """
    experts = reply.routed_experts
    ids = array("H", experts.ids)
    if not ids:
        raise InvalidRequestError("this reply has no routed experts: ask for them with return_routed_experts=True")
    if sys.byteorder == "big":
        ids.byteswap()
    tokens = len(ids) // (experts.layers * experts.top_k)
    return memoryview(ids).cast("B").cast("H", (tokens, experts.layers, experts.top_k))
