"""The description of how a family of models writes its tool calls.

Every text in a description is markup: a marker in it stands for that marker's token, if the vocabulary has one.
"""

import enum
from dataclasses import dataclass

# Slots in markup, which the model fills and the parser skips.
NUMBER = "{number}"
ID = "{id}"


class CallIds(enum.Enum):
    """The form that a template demands of a call's id."""

    ANY = enum.auto()
    NINE_CHARACTERS = enum.auto()  # letters and digits
    NUMBERED = enum.auto()  # functions.NAME:NUMBER, which counts the conversation's calls from 0


@dataclass(frozen=True)
class JsonArguments:
    """Arguments that are one JSON object."""


@dataclass(frozen=True)
class BareKeyArguments:
    """Arguments like a JSON object, whose keys have no quotes and whose strings stand unescaped between two tokens."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that each stand between tags. A string is written as it is, and any other value as JSON.

    One argument is `before_key`, the key, `after_key`, `padding`, the value, `padding` and `after_value`.
    """

    before_key: str
    after_key: str
    after_value: str
    padding: str = ""  # an empty string may have only one
    after_key_of_string: str = ""  # in place of `after_key`. Without it, only the schema tells what is a string.
    no_arguments: str = ""  # which may stand in a call that has none

    def value_ends(self, call_end: str) -> tuple[str, str]:
        """What follows a value and its padding if another argument comes, and what follows the last.

        Only the whole of either ends a string, so that a string may contain the tags themselves.
        """
        return self.after_value + self.before_key, self.after_value + call_end


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """The calls at the end of an answer.

    They are `before_calls`, the calls with `between_calls` between each two, and `after_calls`. One call is
    `before_name`, the tool's name, `after_name`, the arguments and `call_end`.
    """

    opener: str  # the start of all this, which ends the answer's text
    before_calls: str = ""
    before_name: str
    after_name: str = ""
    arguments: JsonArguments | TaggedArguments | BareKeyArguments = JsonArguments()
    call_end: str = ""
    other_call_end: str = ""  # which may stand in its place after JSON
    between_calls: str = ""
    after_calls: str = ""
    ids: CallIds = CallIds.ANY

    @property
    def before_first_name(self) -> str:
        """What stands between the opener and the first call's name."""
        return (self.before_calls + self.before_name).removeprefix(self.opener)
