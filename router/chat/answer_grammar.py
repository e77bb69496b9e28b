"""From a request's schema and tools to a grammar in llguidance's Lark syntax."""

import json
from collections.abc import Iterable

from llguidance import LLTokenizer

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Tool
from moesaic.router.chat.conversation import json_object, offered_tools, parameters_of
from moesaic.router.chat.formats import (
    CHANNEL,
    CONSTRAIN,
    END,
    END_THINK,
    MESSAGE,
    START,
    THINK,
    ChatFormat,
    ToolFormat,
    unmarked_call,
)
from moesaic.router.chat.parser import Opening
from moesaic.router.grammar.json_grammar import JsonGrammar
from moesaic.router.grammar.json_layout import Layout, OneLine
from moesaic.router.grammar.json_scalars import builtin_json
from moesaic.router.grammar.rules import Rules, either
from moesaic.router.grammar.schemas import Schema, patterns_in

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
        answer = builder.response(json_object(request.json_schema, "the JSON schema", "response_format"))
    start = (
        _channels(builder, tools, answer)
        if chat.is_harmony and request.messages
        else _marked(builder, request, chat, opening, tools, answer)
    )
    if error := builder.rules.trial_error(start):
        if tools:
            raise InvalidRequestError(f"the schemas cannot be enforced together: {error}", "tools")
        raise InvalidRequestError(f"the JSON schema cannot be enforced: {error}", "response_format")
    return builder.rules.grammar(start)


def _marked(
    builder: "_Builder", request: GenerateRequest, chat: ChatFormat, opening: Opening, tools: list[Tool], answer: str
) -> str:
    bodies = [answer] if answer else []
    if tools and chat.tools:
        is_parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
        bodies += _calls(builder, chat.tools, tools, is_parallel and not request.tool_choice.name, answer == _ANY)
    thoughts = ""
    if opening is not Opening.TEXT:
        thoughts = f"{builder.text_until(END_THINK)} /\\n{{0,2}}/"
        thoughts = thoughts if opening is Opening.THINKING else f'("\\n"? {builder.pieces([THINK])} {thoughts})?'
    return f"{thoughts} {either(bodies)}"


def _calls(builder: "_Builder", style: ToolFormat, tools: list[Tool], is_parallel: bool, may_talk: bool) -> list[str]:
    """The ways to write an answer that ends with calls."""
    rules, layout = builder.rules, builder.json.layout
    endings = {tool.name: f"{builder.arguments(tool)} {layout.close}" for tool in tools}
    after_name = f'{layout.comma} "\\"arguments\\"" {layout.colon}'
    named = either(f"{json.dumps(json.dumps(name))} {after_name} {ending}" for name, ending in endings.items())
    call = rules.rule(f'{layout.open} "\\"name\\"" {layout.colon} {named}')
    further = f"({builder.spaced(style.between)} {layout.gap} {call})*" if is_parallel else ""
    # White space behind a call that looks complete must not commit the model to another.
    trailing = layout.gap if further and style.after[-1] in style.between else ""
    rest = rules.rule(f"{further} {builder.spaced(style.after)} {trailing}")
    opener = either(map(builder.text_until, style.openers)) if may_talk else builder.pieces(style.openers[:1])
    bodies = [f"{opener} {builder.spaced(style.before)} {layout.gap} {call} {rest}"]
    if may_talk and style.may_omit_opener:  # a lazy rule, once it matches, wins over the free text
        unmarked = (
            f"{rules.rule(f'/{unmarked_call([name])}/', '[lazy]')} {layout.gap} {endings[name]}" for name in endings
        )
        bodies.append(f"{either(unmarked)} {further} ({builder.spaced(style.after)})? {layout.gap}")
    return bodies


def _channels(builder: "_Builder", tools: list[Tool], answer: str) -> str:
    """Harmony's. A call's recipient may stand before or after its channel, and there is one call in an answer."""
    pieces, gap = builder.pieces, builder.json.layout.gap

    def aside(channel: str) -> str:
        return f"{pieces([CHANNEL, channel, MESSAGE])} {builder.text_until(END)} {pieces([START, 'assistant'])}"

    bodies = [f"{pieces([CHANNEL, 'final', MESSAGE])} {answer}"] if answer else []
    kind = f'(" json" | " "? {pieces([CONSTRAIN, "json"])})?'
    for tool in tools:
        recipient = f" to=functions.{tool.name}"
        header = f"{pieces([CHANNEL, 'commentary', recipient])} | {pieces([recipient, CHANNEL, 'commentary'])}"
        bodies.append(f"({header}) {kind} {pieces([MESSAGE])} {gap} {builder.arguments(tool)} {gap}")
    preamble = f"({aside('commentary')})?" if tools and answer == _ANY else ""
    return f"({aside('analysis')})* {preamble} {either(bodies)}"


class _Builder:
    def __init__(self, chat: ChatFormat, tokenizer: LLTokenizer) -> None:
        self.rules = Rules(tokenizer)
        self.json = JsonGrammar(self.rules, Layout(self.rules))
        self._token_ids = chat.token_ids

    def pieces(self, pieces: Iterable[str]) -> str:
        return " ".join(f"<[{self._token_ids[p]}]>" if p in self._token_ids else json.dumps(p) for p in pieces)

    def spaced(self, pieces: Iterable[str]) -> str:
        """Each piece behind any white space, in place of its own."""
        return " ".join(f"{self.json.layout.gap} {self.pieces([piece.strip()])}" for piece in pieces if piece.strip())

    def text_until(self, marker: str) -> str:
        return self.rules.rule(f"{_ANY} {self.pieces([marker])}", "" if marker in self._token_ids else "[lazy]")

    def response(self, schema: Schema) -> str:
        self._check_enforceable(schema, "the JSON schema", "response_format")
        return JsonGrammar(self.rules, OneLine(self.rules)).exact_rule(schema) or self.rules.rule(builtin_json(schema))

    def arguments(self, tool: Tool) -> str:
        what = f"the parameters of the tool '{tool.name}'"
        schema = {"type": "object"} | parameters_of(tool)
        if schema["type"] != "object":
            raise InvalidRequestError(f"{what} must be of type object", "tools")
        if not tool.strict:
            return self.json.object_rule(schema)
        self._check_enforceable(schema, what, "tools")
        return self.json.exact_rule(schema) or self.rules.rule(builtin_json(schema))

    def _check_enforceable(self, schema: Schema, what: str, param: str) -> None:
        error = self.rules.scratch().compile_error(builtin_json(schema))
        for pattern in () if error else patterns_in(schema):
            error = error or self.rules.scratch().trial_error(builtin_json({"type": "string", "pattern": pattern}))
        if error:
            raise InvalidRequestError(f"{what} cannot be enforced: {error}", param)
