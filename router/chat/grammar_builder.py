"""The parts from which a chat format builds the grammar of an answer, in llguidance's Lark syntax."""

import json
from collections.abc import Iterable

from llguidance import LLTokenizer

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import Tool
from moesaic.router.chat.markers import Markers
from moesaic.router.grammar.json_grammar import JsonGrammar
from moesaic.router.grammar.json_scalars import builtin_json
from moesaic.router.grammar.json_style import JsonStyle, OneLineStyle
from moesaic.router.grammar.rules import RuleSet
from moesaic.router.grammar.schemas import Schema, patterns_in
from moesaic.router.messages.json_fields import parameters_of

ANY_TEXT = "/(.|\\n)*/"


class GrammarBuilder:
    """The grammar of one answer while it is being built. Each method returns an expression to use in a rule."""

    def __init__(self, markers: Markers, tokenizer: LLTokenizer) -> None:
        self.rules = RuleSet(tokenizer)
        self.json = JsonGrammar(self.rules, JsonStyle(self.rules))
        self.markers = markers
        self._token_ids = markers.token_ids

    def pieces(self, pieces: Iterable[str]) -> str:
        """The pieces in a row. Each is a marker or plain text."""
        return " ".join(f"<[{self._token_ids[p]}]>" if p in self._token_ids else json.dumps(p) for p in pieces)

    def spaced(self, pieces: Iterable[str]) -> str:
        """Like `pieces`, but any white space may come before each piece, in place of the white space that it has."""
        return " ".join(f"{self.json.style.gap} {self.pieces([piece.strip()])}" for piece in pieces if piece.strip())

    def text_until(self, marker: str) -> str:
        """Any text, up to and including the marker."""
        head, rest = self.split_at_token(marker)
        if head and rest:  # as two terminals, the first would take in the second
            return f"{self.rules.terminal(f'{ANY_TEXT} {json.dumps(head)}')} {rest}"
        return self.rules.rule(f"{ANY_TEXT} {rest or json.dumps(head)}", "" if rest else "[lazy]")

    def split_at_token(self, markup: str) -> tuple[str, str]:
        """The text before the markup's first token, and an expression for the rest. Either may be empty."""
        pieces = self.markers.split(markup)
        if not pieces or pieces[0] in self._token_ids:
            return "", self.pieces(pieces)
        return pieces[0], self.pieces(pieces[1:])

    def markup(self, markup: str) -> str:
        """A text in which each marker stands for its token, if it has one."""
        return self.pieces(self.markers.split(markup))

    def response(self, schema: Schema) -> str:
        """A JSON value that is valid under the request's schema."""
        self._check_enforceable(schema, "the JSON schema", "response_format")
        one_line = JsonGrammar(self.rules, OneLineStyle(self.rules))
        return one_line.exact_rule(schema) or self.rules.rule(builtin_json(schema))

    def arguments(self, tool: Tool) -> str:
        """The arguments of a call to the tool, as a JSON object."""
        schema = self.checked_parameters(tool)
        if not tool.strict:
            return self.json.object_rule(schema)
        return self.json.exact_rule(schema) or self.rules.rule(builtin_json(schema))

    def checked_parameters(self, tool: Tool) -> Schema:
        """The schema of the tool's arguments. That of a strict tool has only rules that llguidance knows."""
        what = f"the parameters of the tool '{tool.name}'"
        schema = {"type": "object"} | parameters_of(tool)
        if schema["type"] != "object":
            raise InvalidRequestError(f"{what} must be of type object", "tools")
        if tool.strict:
            self._check_enforceable(schema, what, "tools")
        return schema

    def _check_enforceable(self, schema: Schema, what: str, param: str) -> None:
        error = self.rules.scratch().compile_error(builtin_json(schema))
        for pattern in () if error else patterns_in(schema):
            error = error or self.rules.scratch().trial_error(builtin_json({"type": "string", "pattern": pattern}))
        if error:
            raise InvalidRequestError(f"{what} cannot be enforced: {error}", param)
