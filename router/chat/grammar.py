"""From a request's schema and tools to a grammar in llguidance's Lark syntax."""

import json
from collections.abc import Iterable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Tool
from moesaic.router.chat.conversation import json_object, offered_tools, parameters_of
from moesaic.router.chat.formats import END_THINK, THINK, ChatFormat
from moesaic.router.chat.parser import Opening

# Given free whitespace, a model that is at a loss writes nothing else until its limit.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = "/(.|\\n)*/"


def needs_grammar(request: GenerateRequest) -> bool:
    return bool(request.json_schema or offered_tools(request))


def is_call_forced(request: GenerateRequest) -> bool:
    return bool(request.tool_choice.name) or request.tool_choice.mode == "required"


def build_grammar(request: GenerateRequest, chat: ChatFormat, opening: Opening, tokenizer: LLTokenizer) -> str:
    """Calls are constrained even where the model is free not to make any, so every call parses."""
    builder = _Builder(chat, tokenizer)
    choice, tools, bodies = request.tool_choice, offered_tools(request), []
    forced = is_call_forced(request)
    if request.json_schema and not forced:
        schema = json_object(request.json_schema, "the JSON schema", "response_format")
        bodies.append(builder.rule(builder.strict_json(schema, "the JSON schema", "response_format")))
    if chat.tools and tools:
        several = not choice.name and (request.parallel_tool_calls or not request.HasField("parallel_tool_calls"))
        call = builder.rule(" | ".join(builder.call(tool) for tool in tools if choice.name in ("", tool.name)))
        further = f"({builder.pieces(chat.tools.between)} {call})*" if several else ""
        calls = f"{builder.pieces(chat.tools.before)} {call} {further} {builder.pieces(chat.tools.after)}"
        if forced or request.json_schema:
            bodies.append(f"{builder.pieces(chat.tools.openers[:1])} {calls}")
        else:
            bodies += [_ANY, f"({' | '.join(map(builder.text_until, chat.tools.openers))}) {calls}"]

    thoughts = ""
    if opening is not Opening.TEXT:
        thoughts = f"{builder.text_until(END_THINK)} /\\n{{0,2}}/"
        thoughts = thoughts if opening is Opening.THINKING else f"({builder.pieces([THINK])} {thoughts})?"
    grammar = "\n".join([f"start: {thoughts} ({' | '.join(bodies)})", *builder.rules])
    if error := builder.error(grammar):
        raise InvalidRequestError(f"the schemas cannot be enforced together: {error}", "tools")
    return grammar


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
        schema = {"type": "object"} | parameters_of(tool)
        if schema["type"] != "object":
            raise InvalidRequestError(f"the parameters of the tool '{tool.name}' must be of type object", "tools")
        if tool.strict:
            arguments = self.strict_json(schema, f"the parameters of the tool '{tool.name}'", "tools")
        elif self.error(f"start: {(arguments := _json(schema, lenient=True))}"):
            arguments = _json({"type": "object"})
        header = f'{{"name": "{tool.name}", "arguments": '
        return f'{json.dumps(header)} {self.rule(arguments)} "}}"'

    def strict_json(self, schema: dict[str, Any], what: str, param: str) -> str:
        if error := self.error(f"start: {_json(schema)}"):
            raise InvalidRequestError(f"{what} cannot be enforced: {error}", param)
        return _json(schema)

    def error(self, grammar: str) -> str:
        message = LLMatcher.validate_grammar(grammar, self._tokenizer, limits=LLParserLimits(verbose_errors=False))
        return message.splitlines()[0].rpartition("): ")[2] if message else ""


def _json(schema: dict[str, Any], **options: bool) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _STYLE | options})}"
