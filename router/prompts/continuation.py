"""Where in its chat format an answer begins, if it continues the last message."""

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.router.chat.answer_grammar import is_call_forced
from moesaic.router.chat.format import ChatFormat, Opening


def answer_opening(request: GenerateRequest, prompt: str, chat_format: ChatFormat) -> Opening:
    """How the answer to the rendered prompt begins. A continued message is text, unless it has left thoughts open."""
    opening = chat_format.opening(prompt)
    last = request.messages[-1]
    if not request.continue_final_message or not last.content.strip():
        return opening
    markers = chat_format.thought_markers(opening)
    if not markers or last.role.strip().lower() != "assistant":
        return Opening.TEXT
    start, end = markers
    is_open = last.content.rfind(start) > last.content.rfind(end.strip())
    return Opening.THINKING if is_open else Opening.TEXT


def continues_under_header(request: GenerateRequest, chat_format: ChatFormat) -> bool:
    """Whether the answer continues a message whose header, in the prompt, has already said that it is text.

    A format has such headers if it needs a parser even for an answer without thoughts or calls.
    """
    if not request.continue_final_message:
        return False
    if chat_format.new_parser(chat_format.style(GenerateRequest(), Opening.TEXT)) is None:
        return False
    if is_call_forced(request):
        raise InvalidRequestError("in this model's format, no call can follow a continued message", "tool_choice")
    return True
