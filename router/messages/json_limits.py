"""Measuring a JSON text without parsing it. Parsed, a small value takes thirty times its bytes."""

from typing import NamedTuple

import numpy as np

_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(set(range(256)) - set(b'"{}[],'))


class JsonShape(NamedTuple):
    """The counts by which a JSON text is limited."""

    containers: int  # objects and arrays
    values: int  # an empty container counts twice
    depth: int


def json_shape(text: bytes) -> JsonShape:
    """Measure a JSON text. The result means nothing if the text is not valid JSON."""
    without_escapes = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(without_escapes.translate(_ONE_KIND_OF_BRACKET, _NOT_MARKS), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    brackets = marks[marks >= ord("[")]
    is_opening = brackets == ord("[")
    containers = int(np.count_nonzero(is_opening))
    depths = np.cumsum(np.where(is_opening, np.int8(1), np.int8(-1)), dtype=np.int32)
    return JsonShape(containers, 1 + containers + int(np.count_nonzero(marks == ord(","))), int(depths.max(initial=0)))
