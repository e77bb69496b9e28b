"""Turning a request's schema and tools into the grammar of its answer."""

from llguidance import LLTokenizer

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.router.chat.conversation import offered_tools
from moesaic.router.chat.format import AllowedAnswer, ChatFormat, Opening
from moesaic.router.chat.grammar_builder import ANY_TEXT, GrammarBuilder
from moesaic.router.messages.json_fields import json_object


def is_call_forced(request: GenerateRequest) -> bool:
    return bool(request.tool_choice.name) or request.tool_choice.mode == "required"


def build_grammar(request: GenerateRequest, chat_format: ChatFormat, opening: Opening, tokenizer: LLTokenizer) -> str:
    """The grammar of the answer. Calls are constrained even if the model need not make any, so every call parses."""
    builder = GrammarBuilder(chat_format.markers, tokenizer)
    tools = [tool for tool in offered_tools(request) if request.tool_choice.name in ("", tool.name)]
    allows_parallel = request.parallel_tool_calls or not request.HasField("parallel_tool_calls")
    allowed = AllowedAnswer(
        opening=opening,
        text_rule=_text_rule(request, builder),
        tools=tools,
        has_parallel_calls=allows_parallel and not request.tool_choice.name,
    )
    start = chat_format.answer_rule(builder, allowed)
    if error := builder.rules.trial_error(start):
        if tools:
            raise InvalidRequestError(f"the schemas cannot be enforced together: {error}", "tools")
        raise InvalidRequestError(f"the JSON schema cannot be enforced: {error}", "response_format")
    return builder.rules.grammar(start)


def _text_rule(request: GenerateRequest, builder: GrammarBuilder) -> str:
    if is_call_forced(request):
        return ""
    if request.json_schema:
        return builder.response(json_object(request.json_schema, "the JSON schema", "response_format"))
    return ANY_TEXT
