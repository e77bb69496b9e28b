"""Reading a custom tool's input out of the JSON arguments in which the model writes it."""

import json
import re

_BEFORE_THE_STRING = re.compile(r'[^:]*:\s*"')
# Whole characters of a JSON string. The first half of a surrogate pair waits for what follows it.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[0-9a-fA-F]{4}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u]|\\u(?![dD][c-fC-F])..)))*"
)


class CustomInputReader:
    """Decodes the one string in {"input": "..."}, with the same result however the arguments are cut up."""

    def __init__(self) -> None:
        self._unread = ""
        self._has_begun = False

    def push(self, arguments: str) -> str:
        """Read the next piece of the arguments, and return the new part of the input."""
        self._unread += arguments
        if not self._has_begun:
            if not (start := _BEFORE_THE_STRING.match(self._unread)):
                return ""
            self._has_begun = True
            self._unread = self._unread[start.end() :]
        characters = _CHARACTERS.match(self._unread)
        assert characters
        self._unread = self._unread[characters.end() :]
        text: str = json.loads(f'"{characters[0]}"', strict=False)
        return text.encode(errors="replace").decode()  # half a surrogate pair cannot be sent
