"""The format of Llama 3.1 to 3.3. An answer is either text or one call, which may follow `<|python_tag|>`.

{"name": ..., "parameters": {...}}
"""

from collections.abc import Mapping

from moesaic.router.chat.format import AllowedAnswer, AnswerStyle, TemplateMessage
from moesaic.router.chat.grammar_builder import GrammarBuilder
from moesaic.router.chat.json_calls import UnmarkedCall, UnmarkedCallReader
from moesaic.router.chat.sectioned_format import CallReader, SectionedFormat
from moesaic.router.grammar.rules import either

_OPENER = "<|python_tag|>"
_UNMARKED = UnmarkedCall(arguments_key="parameters")


class LlamaFormat(SectionedFormat):
    """A format in which a call is a JSON object that makes up the whole answer."""

    stop_markers = ("<|eot_id|>", "<|eom_id|>")
    marker_texts = (_OPENER, *stop_markers)

    @classmethod
    def matches(cls, template: str, added_ids: Mapping[str, int]) -> bool:
        signs = ("<|start_header_id|>ipython", '"parameters": ')
        return all(sign in template for sign in signs) and all(marker in added_ids for marker in cls.marker_texts)

    def adapt_messages(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """The template takes one call in a message, and no text beside it. So text and calls each get their own."""
        adapted = []
        for message in messages:
            calls = message.get("tool_calls", ())
            if message["content"] or not calls:
                adapted.append({name: value for name, value in message.items() if name != "tool_calls"})
            adapted += [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls]
        return adapted

    def call_rules(self, builder: GrammarBuilder, allowed: AllowedAnswer) -> list[str]:
        style = builder.json.style
        calls = either(
            f"{_UNMARKED.rule(builder, tool.name)} {style.gap} {builder.arguments(tool)} {style.close}"
            for tool in allowed.tools
        )
        # Only the opener tells a call from an answer that is held to a schema.
        needs_opener = allowed.text_rule and not allowed.has_free_text
        return [f"{builder.markup(_OPENER)}{'' if needs_opener else '?'} {calls}"]

    def new_call_reader(self, style: AnswerStyle) -> CallReader:
        return UnmarkedCallReader(self.markers, [_OPENER], style, _UNMARKED)
