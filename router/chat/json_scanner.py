"""Finding where a JSON value ends, in text that arrives piece by piece."""

import re

_JSON_MARK = re.compile(r'["\\{}\[\]]')


class JsonScanner:
    """Finds the end of one JSON object or array."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._escaped_at = -1  # the position in the next piece of a character that follows a backslash

    def end_in(self, piece: str) -> int | None:
        """Read the next piece, and return the position after the value if it ends there."""
        for match in _JSON_MARK.finditer(piece):
            if match.start() == self._escaped_at:
                continue
            if match[0] == '"':
                self._is_in_string = not self._is_in_string
            elif match[0] == "\\":
                self._escaped_at = match.end()
            elif not self._is_in_string:
                self._depth += 1 if match[0] in "{[" else -1
                if not self._depth:
                    return match.end()
        self._escaped_at = max(self._escaped_at - len(piece), -1)
        return None
