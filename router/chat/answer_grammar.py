"""Turning a request's schema, structured output and tools into the grammar of its answer."""

import json
import re

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from moesaic.protos.contracts.grammar_vocabulary import parser_limits
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, StructuredOutputs
from moesaic.router.chat.conversation import offered_tools
from moesaic.router.chat.format import AllowedAnswer, ChatFormat, Opening
from moesaic.router.chat.grammar_builder import ANY_TEXT, GrammarBuilder
from moesaic.router.messages.json_fields import json_object
from moesaic.router.messages.validation import check_count

MAX_GBNF_RULES = 1024  # the time to convert them grows with the square of their number

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def is_call_forced(request: GenerateRequest) -> bool:
    return bool(request.tool_choice.name) or request.tool_choice.mode == "required"


def build_grammar(request: GenerateRequest, chat_format: ChatFormat, opening: Opening, tokenizer: LLTokenizer) -> str:
    """The grammar of the answer. Calls are constrained even if the model need not make any, so every call parses."""
    builder = GrammarBuilder(chat_format.markers, tokenizer)
    tools = [tool for tool in offered_tools(request) if request.tool_choice.name in ("", tool.name)]
    allows_parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    allowed = AllowedAnswer(
        opening=opening,
        text_rule=_text_rule(request, builder, tokenizer),
        tools=tools,
        has_parallel_calls=allows_parallel and not request.tool_choice.name,
    )
    start = chat_format.answer_rule(builder, allowed)
    if error := builder.rules.trial_error(start):
        if tools:
            raise InvalidRequestError(f"the schemas cannot be enforced together: {error}", "tools")
        if request.HasField("structured_outputs"):
            raise _unenforceable(request.structured_outputs, error)
        raise InvalidRequestError(f"the JSON schema cannot be enforced: {error}", "response_format")
    return builder.rules.grammar(start)


def _text_rule(request: GenerateRequest, builder: GrammarBuilder, tokenizer: LLTokenizer) -> str:
    if is_call_forced(request):
        return ""
    if request.json_schema:
        return builder.response(json_object(request.json_schema, "the JSON schema", "response_format"))
    if request.HasField("structured_outputs"):
        return builder.rules.rule(f"%lark {{\n{_checked_lark(request.structured_outputs, tokenizer)}\n}}")
    return ANY_TEXT


def _checked_lark(structure: StructuredOutputs, tokenizer: LLTokenizer) -> str:
    """The structure as a whole grammar. It is compiled alone, so that it cannot reach into the grammar around it."""
    try:
        lark = _as_lark(structure)
    except Exception as error:  # the converter from GBNF raises plain exceptions
        raise _unenforceable(structure, str(error)) from None
    if message := LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark), tokenizer, limits=parser_limits()):
        lines = message.splitlines()
        reason = next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), lines[0])
        # A line number helps only if the client wrote that line.
        raise _unenforceable(structure, reason if lark == structure.grammar else reason.rpartition("): ")[2])
    return lark


def _as_lark(structure: StructuredOutputs) -> str:
    if structure.choice:
        return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, dict.fromkeys(structure.choice)))}"
    if structure.regex:
        return f"start: /{regex_to_lark(structure.regex, 'd')}/"  # where \d means only the digits 0 to 9
    gbnf_rules = len(_GBNF_RULE.findall(structure.grammar))
    check_count("it", gbnf_rules, "rules", MAX_GBNF_RULES)
    return gbnf_to_lark(structure.grammar + "\n") if gbnf_rules else structure.grammar


def _unenforceable(structure: StructuredOutputs, reason: str) -> InvalidRequestError:
    what = "list of choices" if structure.choice else "regular expression" if structure.regex else "grammar"
    return InvalidRequestError(f"the {what} cannot be enforced: {' '.join(reason.split()):.300}", "structured_outputs")
