"""Reading the calls that a `CallSyntax` describes."""

import re

from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat.calls.argument_readers import (
    ArgumentReader,
    BareKeyReader,
    JsonReader,
    TaggedReader,
    take_until,
)
from moesaic.router.chat.calls.ids import new_id
from moesaic.router.chat.calls.syntax import NUMBER, BareKeyArguments, CallSyntax, TaggedArguments
from moesaic.router.chat.format import AnswerStyle
from moesaic.router.chat.markers import Markers
from moesaic.router.chat.parser import extend_call, start_call
from moesaic.router.chat.sectioned_format import CallReader

_NAME = re.compile(r"[\w.:/-]{0,256}", re.ASCII)  # with room for a number after it


class DescribedCallReader(CallReader):
    """Finds the name and the arguments of each call, and skips whatever else the grammar has the model write."""

    def __init__(self, syntax: CallSyntax, markers: Markers, style: AnswerStyle) -> None:
        self.openers = (syntax.opener,)
        self._syntax = syntax
        self._markers = markers
        self._style = style
        self._has_opened = False
        self._held = ""
        self._before_name = markers.in_text(syntax.before_first_name.lstrip())  # empty once it has come
        self._name = ""  # until the call has begun
        self._arguments: ArgumentReader | None = None

    @property
    def is_in_call(self) -> bool:
        return self._has_opened and not self._before_name

    def push(self, piece: str, reply: GenerateReply) -> None:
        self._has_opened = True
        while piece:
            arguments = self._arguments
            piece = self._read_arguments(arguments, piece, reply) if arguments else self._read_name(piece)

    def _read_name(self, piece: str) -> str:
        """Returns the part of `piece` that follows the name."""
        self._held += piece
        if self._before_name:
            _, found, self._held = take_until(self._held, [self._before_name])
            if not found:
                return ""
            self._before_name = ""
        self._held = self._held.lstrip()
        end = match.end() if (match := _NAME.match(self._held)) else 0
        name, rest = self._held[:end], self._held[end:]
        if rest:
            before_number, slot, _ = self._syntax.after_name.partition(NUMBER)
            self._name = name.rsplit(before_number, 1)[0] if slot else name
            self._arguments = self._new_argument_reader()
            self._held = ""
        return rest

    def _new_argument_reader(self) -> ArgumentReader:
        arguments = self._syntax.arguments
        if isinstance(arguments, TaggedArguments):
            types = self._style.argument_types.get(self._name, {})
            return TaggedReader(self._markers, arguments, self._syntax.call_end, types)
        if isinstance(arguments, BareKeyArguments):
            return BareKeyReader(self._markers, arguments)
        return JsonReader(self._markers)

    def _read_arguments(self, arguments: ArgumentReader, piece: str, reply: GenerateReply) -> str:
        """Returns the part of `piece` that follows the arguments."""
        written = arguments.push(piece)
        if written and self._name:  # never before its first brace, since clients take empty arguments for whole ones
            call_id = new_id(self._syntax.ids, self._style, self._name, self.count)
            start_call(reply, self.count, self._name, call_id)
            self.count += 1
            self._name = ""
        if written and self.count:
            extend_call(reply, self.count - 1, written)
        if not arguments.is_done:
            return ""
        self._arguments = None
        self._before_name = self._markers.in_text(self._syntax.before_name)
        return arguments.held
