"""Parsing the fields of a request that hold JSON as text."""

import json
from typing import Any

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import Tool

_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'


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
