"""From a request's schema and tools to a grammar in llguidance's Lark syntax."""

import json
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.grammars import parser_limits
from moesaic.protos.inference_pb2 import GenerateRequest, Tool
from moesaic.router.chat.conversation import json_object, offered_tools, parameters_of
from moesaic.router.chat.formats import CHANNEL, CONSTRAIN, END, END_THINK, MESSAGE, START, THINK, ChatFormat
from moesaic.router.chat.parser import Opening
from moesaic.router.limits.trial import trial_error

# Given free whitespace, a model that is at a loss writes nothing else until its limit.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = "/(.|\\n)*/"


def needs_grammar(request: GenerateRequest, chat: ChatFormat) -> bool:
    """Shown its earlier calls, gpt-oss may call again though it has no tools, and that would leave no answer."""
    may_call = chat.is_harmony and any(message.tool_calls for message in request.messages)
    return bool(request.json_schema or offered_tools(request) or may_call)


def is_call_forced(request: GenerateRequest) -> bool:
    return bool(request.tool_choice.name) or request.tool_choice.mode == "required"


def build_grammar(request: GenerateRequest, chat: ChatFormat, opening: Opening, tokenizer: LLTokenizer) -> str:
    """Calls are constrained even where the model is free not to make any, so every call parses."""
    builder = _Builder(chat, tokenizer)
    tools = [tool for tool in offered_tools(request) if request.tool_choice.name in ("", tool.name)]
    answer = "" if is_call_forced(request) else _ANY
    if answer and request.json_schema:
        schema = json_object(request.json_schema, "the JSON schema", "response_format")
        answer = builder.rule(builder.strict_json(schema, "the JSON schema", "response_format"))
    start = (
        _channels(builder, tools, answer)
        if chat.is_harmony and request.messages
        else _marked(builder, request, chat, opening, tools, answer)
    )
    grammar = "\n".join([f"start: {start}", *builder.rules])
    if error := trial_error(grammar, tokenizer):
        raise InvalidRequestError(f"the schemas cannot be enforced together: {error}", "tools")
    return grammar


def _marked(
    builder: "_Builder", request: GenerateRequest, chat: ChatFormat, opening: Opening, tools: list[Tool], answer: str
) -> str:
    bodies = [answer] if answer else []
    if style := chat.tools if tools else None:
        is_parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
        call = builder.rule(" | ".join(map(builder.call, tools)))
        further = f"({builder.pieces(style.between)} {call})*" if is_parallel and not request.tool_choice.name else ""
        opener = (
            " | ".join(map(builder.text_until, style.openers)) if answer == _ANY else builder.pieces(style.openers[:1])
        )
        bodies.append(f"({opener}) {builder.pieces(style.before)} {call} {further} {builder.pieces(style.after)}")
    thoughts = ""
    if opening is not Opening.TEXT:
        thoughts = f"{builder.text_until(END_THINK)} /\\n{{0,2}}/"
        thoughts = thoughts if opening is Opening.THINKING else f'("\\n"? {builder.pieces([THINK])} {thoughts})?'
    return f"{thoughts} ({' | '.join(bodies)})"


def _channels(builder: "_Builder", tools: list[Tool], answer: str) -> str:
    """Harmony's. A call's recipient may stand before or after its channel, and there is one call in an answer."""
    pieces = builder.pieces

    def aside(channel: str) -> str:
        return f"{pieces([CHANNEL, channel, MESSAGE])} {builder.text_until(END)} {pieces([START, 'assistant'])}"

    bodies = [f"{pieces([CHANNEL, 'final', MESSAGE])} {answer}"] if answer else []
    kind = f'(" json" | " "? {pieces([CONSTRAIN, "json"])})?'
    for tool in tools:
        recipient = f" to=functions.{tool.name}"
        header = f"{pieces([CHANNEL, 'commentary', recipient])} | {pieces([recipient, CHANNEL, 'commentary'])}"
        bodies.append(f"({header}) {kind} {pieces([MESSAGE])} {builder.arguments(tool)}")
    preamble = f"({aside('commentary')})?" if tools and answer == _ANY else ""
    return f"({aside('analysis')})* {preamble} ({' | '.join(bodies)})"


class _Builder:
    def __init__(self, chat: ChatFormat, tokenizer: LLTokenizer) -> None:
        self.rules: list[str] = []
        self._token_ids = chat.token_ids
        self._tokenizer = tokenizer

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{options}: {body}")
        return name

    def pieces(self, pieces: Iterable[str]) -> str:
        return " ".join(f"<[{self._token_ids[p]}]>" if p in self._token_ids else json.dumps(p) for p in pieces)

    def text_until(self, marker: str) -> str:
        return self.rule(f"{_ANY} {self.pieces([marker])}", "" if marker in self._token_ids else "[lazy]")

    def call(self, tool: Tool) -> str:
        header = f'{{"name": "{tool.name}", "arguments": '
        return f'{json.dumps(header)} {self.arguments(tool)} "}}"'

    def arguments(self, tool: Tool) -> str:
        schema = {"type": "object"} | parameters_of(tool)
        if schema["type"] != "object":
            raise InvalidRequestError(f"the parameters of the tool '{tool.name}' must be of type object", "tools")
        if tool.strict:
            arguments = self.strict_json(schema, f"the parameters of the tool '{tool.name}'", "tools")
        elif self.error(f"start: {(arguments := _json(schema, lenient=True))}"):
            arguments = _json({"type": "object"})
        return self.rule(arguments)

    def strict_json(self, schema: dict[str, Any], what: str, param: str) -> str:
        if error := self.error(f"start: {_json(schema)}"):
            raise InvalidRequestError(f"{what} cannot be enforced: {error}", param)
        return _json(schema)

    def error(self, grammar: str) -> str:
        message = LLMatcher.validate_grammar(grammar, self._tokenizer, limits=parser_limits())
        return message.splitlines()[0].rpartition("): ")[2] if message else ""


def _json(schema: dict[str, Any], **options: bool) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE | options})}"
