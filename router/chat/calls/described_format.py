"""The base of the chat formats that consist only of data."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from moesaic.protos.inference_pb2 import GenerateRequest, Message
from moesaic.router.chat.calls.grammar import calls_rule
from moesaic.router.chat.calls.ids import with_fitted_ids
from moesaic.router.chat.calls.reader import DescribedCallReader
from moesaic.router.chat.calls.syntax import ID, NUMBER, CallSyntax, JsonArguments, TaggedArguments
from moesaic.router.chat.conversation import offered_tools
from moesaic.router.chat.format import AllowedAnswer, AnswerStyle, Opening, TemplateMessage
from moesaic.router.chat.grammar_builder import GrammarBuilder
from moesaic.router.chat.sectioned_format import CallReader, SectionedFormat
from moesaic.router.chat.templates.probes import shows_calls, shows_tools
from moesaic.router.grammar.parameters import Parameters
from moesaic.router.messages.json_fields import parameters_of


class DescribedFormat(SectionedFormat):
    """A format whose grammar and parser both follow from its `syntax`. A subclass only sets these attributes."""

    signs: ClassVar[tuple[str, ...]]  # a template has the format if it contains all of these
    needed_tokens: ClassVar[tuple[str, ...]] = ()  # and if the vocabulary has all of these
    syntax: ClassVar[CallSyntax]
    result_marker: ClassVar[str] = ""  # with which the model asks for the results of its calls, which ends the answer
    shows_text_before_calls: ClassVar[bool] = True  # if the template does not, that text joins the thoughts
    # The message that stands for a result if the template cannot render calls, and so cannot know the result's id.
    written_result: ClassVar[Mapping[str, str]] = {}

    def __init__(self, template: str, added_ids: Mapping[str, int]) -> None:
        super().__init__(template, added_ids)
        if self.result_marker in added_ids:
            self.stop_token_ids.append(added_ids[self.result_marker])

    @classmethod
    def matches(cls, template: str, added_ids: Mapping[str, int]) -> bool:
        return all(sign in template for sign in cls.signs) and all(token in added_ids for token in cls.needed_tokens)

    def message_fields(self, message: Message) -> dict[str, str]:
        if self.shows_text_before_calls or not (message.tool_calls and message.content):
            return {}
        return {"reasoning_content": f"{message.reasoning}\n{message.content}".lstrip("\n"), "content": ""}

    def tools_as_text(self, tools: Sequence[dict[str, Any]]) -> str | None:
        """Describe the tools for a template that does not show them, as some of DeepSeek's do not."""
        if not isinstance(self.syntax.arguments, JsonArguments) or shows_tools(self.template):
            return None
        descriptions = [
            f"### {tool['name']}\nDescription: {tool['description']}\n\n"
            f"Parameters: {json.dumps(tool['parameters'], ensure_ascii=False)}"
            for tool in tools
        ]
        function = {"name": "tool_call_name", "arguments": "tool_call_arguments"}
        example = self._written([{"id": "0", "function": function}])
        rule = f"IMPORTANT: ALWAYS adhere to this exact format for tool use:\n{example}"
        return "\n\n".join(["## Tools\nYou have access to the following tools:", *descriptions, rule])

    def adapt_messages(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        messages = with_fitted_ids(self.syntax.ids, messages)
        functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        if isinstance(self.syntax.arguments, JsonArguments):
            # Some templates skip the calls of a message that has content, fail on arguments that are not text, or keep
            # ids in a list, which the sandbox of templates does not let them change.
            needs_writing = functions and not shows_calls(self.template)
            return list(map(self._in_content, messages)) if needs_writing else messages
        for function in functions:
            if not isinstance(function["arguments"], dict):  # they were cut short, and the template needs keys
                function["arguments"] = {"arguments": function["arguments"]}
        return messages

    def style(self, request: GenerateRequest, opening: Opening) -> AnswerStyle:
        types: dict[str, dict[str | None, frozenset[str]]] = {}
        if isinstance(self.syntax.arguments, TaggedArguments):
            for tool in offered_tools(request):
                parameters = Parameters({"type": "object"} | parameters_of(tool))
                types[tool.name] = {name: parameter.types for name, parameter in parameters.named.items()}
                types[tool.name][None] = parameters.other.types
        earlier_calls = sum(len(message.tool_calls) for message in request.messages)
        return dataclasses.replace(super().style(request, opening), argument_types=types, earlier_calls=earlier_calls)

    def call_rules(self, builder: GrammarBuilder, allowed: AllowedAnswer) -> list[str]:
        return [calls_rule(self.syntax, builder, allowed)]

    def new_call_reader(self, style: AnswerStyle) -> CallReader:
        return DescribedCallReader(self.syntax, self.markers, style)

    def _in_content(self, message: TemplateMessage) -> TemplateMessage:
        """The message with its calls, or as a result, written out for a template that cannot render them."""
        if calls := message.get("tool_calls"):
            rest = {name: value for name, value in message.items() if name != "tool_calls"}
            return rest | {"content": message["content"] + self._written(calls)}
        if message["role"] == "tool" and self.written_result:
            return {name: text.format(**message) for name, text in self.written_result.items()}
        return message

    def _written(self, calls: Sequence[dict[str, Any]]) -> str:
        syntax = self.syntax
        texts = []
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            after_name = syntax.after_name.replace(NUMBER, call["id"].rpartition(":")[2]).replace(ID, call["id"])
            as_text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            texts.append(f"{syntax.before_name}{name}{after_name}{as_text}{syntax.call_end}")
        return f"{syntax.before_calls}{syntax.between_calls.join(texts)}{syntax.after_calls}"
