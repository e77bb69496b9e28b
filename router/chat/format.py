"""The interface of a chat format. The formats themselves are in `chat_formats/`."""

import abc
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from moesaic.protos.inference_pb2 import GenerateRequest, Message, Tool
from moesaic.router.chat.grammar_builder import ANY_TEXT, GrammarBuilder
from moesaic.router.chat.markers import COMMON_MARKERS, Markers
from moesaic.router.chat.parser import Parser

TemplateMessage: TypeAlias = dict[str, Any]  # a message in the form that chat templates take


class Opening(enum.Enum):
    """How an answer begins."""

    TEXT = enum.auto()
    MAY_THINK = enum.auto()
    THINKING = enum.auto()  # the template has already written the marker that starts the thoughts


@dataclass(frozen=True)
class AnswerStyle:
    """What a parser must know about the request whose answer it reads."""

    opening: Opening
    tool_names: tuple[str, ...]
    text_is_json: bool  # or is held to any other grammar, so that a marker inside it is only text
    # By tool and argument, the JSON types that a value may have. The key None stands for all other arguments.
    argument_types: Mapping[str, Mapping[str | None, frozenset[str]]] = field(default_factory=dict)
    earlier_calls: int = 0  # in the conversation
    id_seed: str = ""  # random for each answer. Its calls' ids follow from it, so that a replay gives the same.


@dataclass(frozen=True)
class AllowedAnswer:
    """What a request allows its answer to contain. A chat format turns it into a grammar."""

    opening: Opening
    text_rule: str  # the rule for the answer's text, or "" if the answer must be a call
    tools: Sequence[Tool]  # that may be called
    has_parallel_calls: bool

    @property
    def has_free_text(self) -> bool:
        return self.text_rule == ANY_TEXT


class ChatFormat(abc.ABC):
    """The way in which a family of models writes thoughts and tool calls, for one template and vocabulary.

    Everything that differs between such families is here, so no other code asks which format a model has. An instance
    is copied to the sandbox by pickling, and never changes.
    """

    has_tools: ClassVar[bool] = True
    marker_texts: ClassVar[tuple[str, ...]] = COMMON_MARKERS
    stop_markers: ClassVar[tuple[str, ...]] = ()  # that end an answer, in addition to the checkpoint's end tokens
    # Instructions name markers, and earlier answers contain them. In such messages these markers stay control tokens.
    quotable_markers: ClassVar[tuple[str, ...]] = COMMON_MARKERS

    def __init__(self, template: str, added_ids: Mapping[str, int]) -> None:
        self.template = template
        self.markers = Markers(self.marker_texts, added_ids)
        self.stop_token_ids = [self.markers.token_ids[marker] for marker in self.stop_markers]

    @classmethod
    @abc.abstractmethod
    def matches(cls, template: str, added_ids: Mapping[str, int]) -> bool:
        """Whether a model with this chat template and these added tokens uses the format."""

    # Adapting a conversation to the template

    def message_fields(self, message: Message) -> dict[str, str]:
        """The fields that the template needs in a message, in addition to the usual ones or in their place."""
        return {}

    def calls_as_text(self, calls: Sequence[dict[str, Any]]) -> str | None:
        """Earlier calls as text to append to their message, or None if the template writes them itself."""
        return None

    def tools_as_text(self, tools: Sequence[dict[str, Any]]) -> str | None:
        """The tools as text to append to the instructions, or None if the template shows them itself."""
        return None

    def adapt_messages(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """The messages in an order and a grouping that the template renders in full."""
        return messages

    def adapt_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """A tool in the form that the template should get. The grammar keeps the original schema."""
        return tool

    def tool_variables(self, tools: Sequence[dict[str, Any]]) -> dict[str, str]:
        """The variables that the template needs to show these tools, in addition to `tools`."""
        return {}

    # Constraining and reading an answer

    def opening(self, prompt: str) -> Opening:
        """How the answer to this rendered prompt begins."""
        return Opening.TEXT

    def style(self, request: GenerateRequest, opening: Opening) -> AnswerStyle:
        """What the parser must know about the request. It is plain data, which leaves the sandbox by pickling."""
        tool_names = () if request.tool_choice.mode == "none" else tuple(tool.name for tool in request.tools)
        is_constrained = bool(request.json_schema or request.structured_outputs.ListFields())
        return AnswerStyle(opening, tool_names, text_is_json=is_constrained)

    def thought_markers(self, opening: Opening) -> tuple[str, str] | None:
        """The text that begins thoughts, and the text that ends them and leads into the answer.

        The first is empty if the prompt has begun the thoughts. The result is None if the answer cannot have any.
        """
        return None

    def needs_grammar(self, request: GenerateRequest) -> bool:
        """Whether the answer must be constrained even though the request has neither a schema nor tools."""
        return False

    @abc.abstractmethod
    def answer_rule(self, builder: GrammarBuilder, allowed: AllowedAnswer) -> str:
        """The body of the grammar's start rule. Any other rule is added to `builder`."""

    @abc.abstractmethod
    def new_parser(self, style: AnswerStyle) -> Parser | None:
        """A parser for one answer, or None if all of the answer is text."""

    def stops_anywhere(self, stop: str) -> bool:
        """Whether a stop string also counts in thoughts and between calls, and not only in the answer's text."""
        return any(marker in stop for marker in self.marker_texts)
