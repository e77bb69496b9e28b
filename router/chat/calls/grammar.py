"""The grammar of the calls that a `CallSyntax` describes."""

import json
import re

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import Tool
from moesaic.router.chat.calls.ids import NINE_CHARACTERS
from moesaic.router.chat.calls.syntax import ID, NUMBER, BareKeyArguments, CallSyntax, TaggedArguments
from moesaic.router.chat.calls.tagged_grammar import TaggedGrammar
from moesaic.router.chat.format import AllowedAnswer
from moesaic.router.chat.grammar_builder import GrammarBuilder
from moesaic.router.grammar.json_grammar import JsonGrammar
from moesaic.router.grammar.json_style import BareKeyStyle
from moesaic.router.grammar.rules import either

_SLOTS = {NUMBER: "/[0-9]{1,6}/", ID: f"/{NINE_CHARACTERS}/"}
_SLOT = re.compile(f"({'|'.join(map(re.escape, _SLOTS))})")


def calls_rule(syntax: CallSyntax, builder: GrammarBuilder, allowed: AllowedAnswer) -> str:
    """What follows the thoughts in an answer that ends with calls. White space is free around whole calls only."""
    gap = builder.json.style.gap

    def spaced(markup: str) -> str:
        return f"{gap} {builder.markup(markup.lstrip())}" if markup.strip() else ""

    endings = _endings(syntax, builder, allowed)
    call = builder.rules.rule(
        either(f"{_filled(builder, name + syntax.after_name)} {endings[name]}" for name in endings)
    )
    further_call = f"{spaced(syntax.between_calls + syntax.before_name)} {call}"
    further_calls = f"({further_call})*" if allowed.has_parallel_calls else ""
    # White space after a call that looks complete must not commit the model to another call.
    calls = f"{spaced(syntax.before_first_name)} {call} {further_calls} {spaced(syntax.after_calls) or gap}"
    if allowed.has_free_text:
        return f"{builder.text_until(syntax.opener)} {calls}"
    return f"/\\n{{0,2}}/ {builder.markup(syntax.opener)} {calls}"


def _endings(syntax: CallSyntax, builder: GrammarBuilder, allowed: AllowedAnswer) -> dict[str, str]:
    """Each tool's rule from its arguments to the end of the call."""
    arguments = syntax.arguments
    if isinstance(arguments, TaggedArguments):
        tagged = TaggedGrammar(builder, arguments, syntax.call_end)
        return {tool.name: _enforced(tool, *tagged.rule(builder.checked_parameters(tool))) for tool in allowed.tools}
    ends = [_filled(builder, end) for end in (syntax.call_end, syntax.other_call_end) if end]
    end = either(ends) if ends else ""
    if isinstance(arguments, BareKeyArguments):
        style = BareKeyStyle(builder.rules, builder.markup(arguments.quote))
        grammar = JsonGrammar(builder.rules, style, trusts_formats=True)
        return {tool.name: f"{_bare_key_rule(grammar, builder, tool)} {end}" for tool in allowed.tools}
    return {tool.name: f"{builder.arguments(tool)} {end}" for tool in allowed.tools}


def _bare_key_rule(grammar: JsonGrammar, builder: GrammarBuilder, tool: Tool) -> str:
    schema = builder.checked_parameters(tool)
    rule = grammar.exact_rule(schema) if tool.strict else grammar.object_rule(schema)
    return _enforced(tool, rule or "", is_exact=bool(rule))


def _enforced(tool: Tool, rule: str, is_exact: bool) -> str:
    if tool.strict and not is_exact:
        raise InvalidRequestError(
            f"the parameters of the tool '{tool.name}' cannot all be enforced in this model's format of tool calls: "
            "set strict to false",
            "tools",
        )
    return rule


def _filled(builder: GrammarBuilder, markup: str) -> str:
    """Markup that may have slots. The text between two tokens is one terminal, since the lexer never goes back."""
    expressions = []
    for piece in builder.markers.split(markup):
        if piece in builder.markers.token_ids:
            expressions.append(builder.pieces([piece]))
        else:
            parts = [_SLOTS.get(part) or json.dumps(part) for part in _SLOT.split(piece) if part]
            expressions.append(builder.rules.terminal(" ".join(parts)))
    return " ".join(expressions)
