"""Reading a call's arguments, in each of the ways to write them, as one JSON object that streams.

A reader writes the object's last brace only once the arguments have ended, so those that are cut off are never valid.
"""

import abc
import re
from collections.abc import Callable, Mapping, Sequence

from moesaic.router.chat.calls.syntax import BareKeyArguments, TaggedArguments
from moesaic.router.chat.calls.values import PYTHON_WORDS, TextValue, escaped
from moesaic.router.chat.json_scanner import JsonScanner
from moesaic.router.chat.markers import Markers
from moesaic.router.text.stop_strings import start_of_partial

_ANY_TYPE = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
_STRING = frozenset(("string",))


def take_until(text: str, ends: Sequence[str]) -> tuple[str, str, str]:
    """Split at the first of `ends`, as `str.partition` does. Without any, the last part is what may begin one."""
    if found := [(start, end) for end in ends if (start := text.find(end)) >= 0]:
        start, end = min(found)
        return text[:start], end, text[start + len(end) :]
    start = min(start_of_partial(text, end) for end in ends)
    return text[:start], "", text[start:]


class ArgumentReader(abc.ABC):
    """Reads the arguments of one call, from the end of its name."""

    def __init__(self, markers: Markers) -> None:
        self.is_done = False
        self.held = ""  # what has not been read yet, which at the end is what follows the arguments
        self._markers = markers
        self._written: list[str] = []
        # A state is a method that reads what it can of `held`, and returns whether it has moved on to another state.
        self._state: Callable[[], bool] = self._at_start

    def push(self, piece: str) -> str:
        """The JSON that is certain after this piece."""
        self.held += piece
        while self._state() and not self.is_done:
            pass
        written = "".join(self._written)
        self._written.clear()
        return written

    @abc.abstractmethod
    def _at_start(self) -> bool: ...

    def _copy_json(self, scanner: JsonScanner) -> bool:
        """Pass on an object or an array as it is, and return whether it has ended."""
        end = scanner.end_in(self.held)
        self._written.append(self._markers.spell_out(self.held[:end]))
        self.held = "" if end is None else self.held[end:]
        return end is not None


class JsonReader(ArgumentReader):
    """Reads `JsonArguments`."""

    def __init__(self, markers: Markers) -> None:
        super().__init__(markers)
        self._scanner = JsonScanner()

    def _at_start(self) -> bool:
        _, brace, rest = self.held.partition("{")
        self.held = brace + rest
        if brace:
            self._state = self._in_object
        return bool(brace)

    def _in_object(self) -> bool:
        self.is_done = self._copy_json(self._scanner)
        return False


class TaggedReader(ArgumentReader):
    """Reads `TaggedArguments`, up to and including the end of the call."""

    def __init__(
        self, markers: Markers, tags: TaggedArguments, call_end: str, types: Mapping[str | None, frozenset[str]]
    ) -> None:
        super().__init__(markers)
        self._types = types
        self._padding = tags.padding
        self._first_ends = [markers.in_text(end) for end in (tags.before_key, call_end)]
        self._key_ends = [markers.in_text(end) for end in (tags.after_key, tags.after_key_of_string) if end]
        self._value_ends = [markers.in_text(tags.padding + end) for end in tags.value_ends(call_end)]
        self._key: list[str] = []
        self._value_types = _ANY_TYPE
        self._value: TextValue | None = None  # None after an object or an array
        self._unread_padding = 0
        self._scanner = JsonScanner()
        self._written.append("{")

    def _at_start(self) -> bool:
        _, end, self.held = take_until(self.held, self._first_ends)
        return self._go_on(end, self._first_ends, "")

    def _go_on(self, end: str, ends: Sequence[str], separator: str) -> bool:
        """The first of `ends` leads to a key, and the second ends the call."""
        if end:
            self.is_done = end != ends[0]
            self._written.append("}" if self.is_done else separator)
            self._state = self._in_key
        return bool(end)

    def _in_key(self) -> bool:
        text, end, self.held = take_until(self.held, self._key_ends)
        self._key.append(text)
        if not end:
            return False
        key = "".join(self._key)
        self._key.clear()
        self._written.append(f'"{escaped(self._markers.spell_out(key))}": ')
        if len(self._key_ends) == 1:
            self._value_types = self._types.get(key) or self._types.get(None) or _ANY_TYPE
        else:
            self._value_types = _ANY_TYPE - _STRING if end == self._key_ends[0] else _STRING
        self._state = self._before_value
        return True

    def _before_value(self) -> bool:
        start = len(self._padding)
        if len(self.held) <= start:
            return False
        if "string" not in self._value_types and self.held[start] in "{[":
            self.held = self.held[start:]
            self._value = None
            self._state = self._in_container
        else:  # the padding stays, since it may be that of the value's end too
            self._unread_padding = start if self.held.startswith(self._padding) else 0
            self._value = TextValue(self._value_types)
            self._state = self._in_value
        return True

    def _in_container(self) -> bool:
        if has_ended := self._copy_json(self._scanner):
            self._scanner = JsonScanner()
            self._state = self._in_value
        return has_ended

    def _in_value(self) -> bool:
        text, end, self.held = take_until(self.held, self._value_ends)
        if self._value and text:
            self._written.append(self._value.push(self._markers.spell_out(text[self._unread_padding :])))
            self._unread_padding = max(self._unread_padding - len(text), 0)
        if self._value and end:
            self._written.append(self._value.end())
        return self._go_on(end, self._value_ends, ", ")


class BareKeyReader(ArgumentReader):
    """Reads `BareKeyArguments`."""

    def __init__(self, markers: Markers, arguments: BareKeyArguments) -> None:
        super().__init__(markers)
        self._quote = markers.in_text(arguments.quote)
        self._value_mark = re.compile(rf"[,{{}}\[\]{self._quote}]")
        self._open: list[str] = []  # the brackets that have not been closed
        self._word: list[str] = []  # of a key, a number or a constant

    def _at_start(self) -> bool:
        self._state = self._in_value
        return True

    def _in_key(self) -> bool:
        if not self._word and self.held.startswith("}"):
            self._state = self._in_value
            return True
        text, colon, self.held = self.held.partition(":")
        self._word += filter(None, [text])
        if colon:
            self._written.append(f'"{escaped(self._markers.spell_out(self._take_word()))}": ')
            self._state = self._in_value
        return bool(colon)

    def _in_value(self) -> bool:
        if not (match := self._value_mark.search(self.held)):
            self._word += filter(None, [self.held])
            self.held = ""
            return False
        word = self._markers.spell_out(self._take_word() + self.held[: match.start()]).strip()
        self._written.append(PYTHON_WORDS.get(word, word))
        self.held = self.held[match.end() :]
        mark = match[0]
        if mark == self._quote:
            self._written.append('"')
            self._state = self._in_string
            return True
        self._written.append(", " if mark == "," else mark)
        if mark in "{[":
            self._open.append(mark)
        elif mark != ",":
            del self._open[-1:]
            self.is_done = not self._open
        if mark in "{," and self._open[-1:] == ["{"]:
            self._state = self._in_key
        return True

    def _in_string(self) -> bool:
        text, quote, self.held = self.held.partition(self._quote)
        self._written.append(escaped(self._markers.spell_out(text)))
        if quote:
            self._written.append('"')
            self._state = self._in_value
        return bool(quote)

    def _take_word(self) -> str:
        word = "".join(self._word)
        self._word.clear()
        return word
