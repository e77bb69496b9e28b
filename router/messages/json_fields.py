"""The parts of a request that are JSON text: parsing them, and measuring them first."""

import json
from typing import Any, NamedTuple

import numpy as np

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import Tool

_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(set(range(256)) - set(b'"{}[],'))


class JsonShape(NamedTuple):
    """The counts by which a JSON text is limited."""

    containers: int  # objects and arrays
    values: int  # an empty container counts twice
    depth: int


def json_shape(text: bytes) -> JsonShape:
    """Measure a JSON text, which would take thirty times its bytes if parsed. It is not checked for validity."""
    without_escapes = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(without_escapes.translate(_ONE_KIND_OF_BRACKET, _NOT_MARKS), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    brackets = marks[marks >= ord("[")]
    is_opening = brackets == ord("[")
    containers = int(np.count_nonzero(is_opening))
    depths = np.cumsum(np.where(is_opening, np.int8(1), np.int8(-1)), dtype=np.int32)
    return JsonShape(containers, 1 + containers + int(np.count_nonzero(marks == ord(","))), int(depths.max(initial=0)))


def json_object(text: str, what: str, param: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}", param) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} must be a JSON object", param)
    return value


def parameters_of(tool: Tool) -> dict[str, Any]:
    return json_object(tool.parameters or _NO_ARGUMENTS, f"the parameters of the tool '{tool.name}'", "tools")
