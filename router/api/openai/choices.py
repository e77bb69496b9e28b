"""Turning replies into OpenAI's choices. A whole answer and a piece of a stream take the same path.

Scores are log-probabilities. The `scores` methods give the arrays of a choice's `logprobs` in slices, since they can be
huge. `chunk` and `whole` give the rest of the choice.
"""

from collections.abc import Iterator, Sequence

from moesaic.protos import inference_pb2
from moesaic.protos.inference_pb2 import Alternative, GenerateReply, TokenLogprob, ToolCall
from moesaic.router.api.openai.bodies import ReplyFormat
from moesaic.router.api.openai.json_pieces import Json, label_text, slices
from moesaic.router.api.openai.offsets import TextOffsets
from moesaic.router.api.openai.token_report import TokenReport
from moesaic.router.core.preparer import Preparer

_FINISH_REASONS = {
    inference_pb2.FINISH_REASON_STOP: "stop",
    inference_pb2.FINISH_REASON_LENGTH: "length",
    inference_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class ChatChoices:
    """Writes the choices of one request to /v1/chat/completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    reports_prompt_in_choice = False  # there is one prompt, so its fields stand beside the choices

    def __init__(self, preparer: Preparer, reply_format: ReplyFormat) -> None:
        """The preparer's tokenizer is used only for scores, since a router that is still starting has none."""
        self.reply_format = reply_format
        self.score_names = ["content"] if reply_format.logprobs else []
        self._preparer = preparer
        self._started_indexes: set[int] = set()

    def echo_bytes(self, index: int) -> int:
        return 0

    def new_report(self) -> TokenReport:
        return TokenReport(self._preparer.builder.tokenizer, self.reply_format)

    def scores(self, reply: GenerateReply) -> Iterator[Json]:
        for entries in slices(reply.logprobs):
            yield {"content": [self._scored(e) | {"top_logprobs": list(map(self._scored, e.top))} for e in entries]}

    def chunk(self, reply: GenerateReply) -> Json:
        delta: Json = {"content": reply.text}
        if reply.index not in self._started_indexes:  # with the first token, since load tools count every chunk as one
            self._started_indexes.add(reply.index)
            delta["role"] = "assistant"
        if reply.tool_calls:
            delta["tool_calls"] = [{"index": call.index} | _call_json(call) for call in reply.tool_calls]
        return self._choice(reply, "delta", delta)

    def whole(self, reply: GenerateReply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": list(map(_call_json, reply.tool_calls))}
        return self._choice(reply, "message", message)

    def _choice(self, reply: GenerateReply, name: str, content: Json) -> Json:
        if reply.reasoning:  # clients know it under either name
            content["reasoning"] = content["reasoning_content"] = reply.reasoning
        choice: Json = {"index": reply.index, name: content, "finish_reason": None}
        return choice | _ending(reply) if reply.finish_reason else choice

    def _scored(self, entry: TokenLogprob | Alternative) -> Json:
        label = self._preparer.builder.tokenizer.token_label(entry.token_id)
        return {"token": label_text(label), "logprob": entry.logprob, "bytes": list(label)}


def _ending(reply: GenerateReply) -> Json:
    """The fields that say why an answer has ended. `stop_reason` is vLLM's."""
    ending = {"finish_reason": _FINISH_REASONS[reply.finish_reason]}
    return ending | {"stop_reason": reply.stop_string} if reply.stop_string else ending


def _call_json(call: ToolCall) -> Json:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class CompletionChoices:
    """Writes the choices of one request to /v1/completions."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    reports_prompt_in_choice = True

    def __init__(self, preparer: Preparer, reply_format: ReplyFormat, echoes: Sequence[str]) -> None:
        """`echoes` has the text of each prompt, if the answers begin with it."""
        self.score_names = ["tokens", "token_logprobs", "top_logprobs", "text_offset"] if reply_format.logprobs else []
        self._preparer = preparer
        self.reply_format = reply_format
        self._echoes = [(echo, echo.encode()) for echo in echoes]
        self._started_indexes: set[int] = set()
        self._offsets: dict[int, TextOffsets] = {}
        self._awaiting_offsets: dict[int, list[TokenLogprob]] = {}

    def echo_bytes(self, index: int) -> int:
        return len(self._echo(index)[1])

    def new_report(self) -> TokenReport:
        return TokenReport(self._preparer.builder.tokenizer, self.reply_format)

    def scores(self, reply: GenerateReply) -> Iterator[Json]:
        if not self.score_names:
            return
        if reply.index not in self._offsets:
            echo, encoded = self._echo(reply.index)
            self._offsets[reply.index] = TextOffsets(
                self._preparer.builder.tokenizer, encoded, len(echo), self.reply_format.spells_special_tokens
            )
        offsets = self._offsets[reply.index]
        for entries in slices(reply.prompt_logprobs) if self.reply_format.echo else ():
            offsets.add_prompt(entry.token_id for entry in entries)
            yield self._columns(entries) | {"text_offset": offsets.take(is_last=False)}
        if not self.reply_format.only_echo:
            offsets.add_answer((entry.token_id for entry in reply.logprobs), reply.text)
            taken = offsets.take(is_last=bool(reply.finish_reason))
            waiting = [*self._awaiting_offsets.get(reply.index, ()), *reply.logprobs]
            self._awaiting_offsets[reply.index] = waiting[len(taken) :]
            yield self._columns(waiting[: len(taken)]) | {"text_offset": taken}

    def chunk(self, reply: GenerateReply) -> Json:
        only_echo = self.reply_format.only_echo
        text = "" if only_echo else reply.text
        if reply.index not in self._started_indexes:
            self._started_indexes.add(reply.index)
            text = self._echo(reply.index)[0] + text
        choice: Json = {"index": reply.index, "text": text, "finish_reason": None}
        if reply.finish_reason:
            choice |= {"finish_reason": "length"} if only_echo else _ending(reply)
        return choice

    whole = chunk

    def _echo(self, index: int) -> tuple[str, bytes]:
        return self._echoes[index // self.reply_format.answers_per_prompt] if self._echoes else ("", b"")

    def _columns(self, entries: Sequence[TokenLogprob]) -> Json:
        return {
            "tokens": list(map(self._spelling, entries)),
            "token_logprobs": [entry.logprob if entry.HasField("logprob") else None for entry in entries],
            "top_logprobs": [self._top(entry) if entry.HasField("logprob") else None for entry in entries],
        }

    def _spelling(self, entry: TokenLogprob | Alternative) -> str:
        return label_text(self._preparer.builder.tokenizer.token_label(entry.token_id))

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that are spelt alike, the likelier is kept."""
        top: dict[str, float] = {}
        echo_scores = self.reply_format.scores_per_prompt_token  # `prompt_logprobs` may have asked for more
        likeliest = entry.top[: echo_scores - 1] if echo_scores else entry.top
        scored: list[TokenLogprob | Alternative] = [*likeliest, entry]
        for one in scored:
            top.setdefault(self._spelling(one), one.logprob)
        return top
