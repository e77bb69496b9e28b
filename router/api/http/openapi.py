"""The OpenAPI document, generated from the routes and the models of their bodies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from moesaic.protos.version import __version__

_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@dataclass(frozen=True)
class Operation:
    """What the document says about one method of one path."""

    summary: str
    body: type[BaseModel] | None = None
    needs_key: bool = True  # if the cluster has keys
    media_type: str = "application/json"


def openapi_document(routes: Sequence[Route], operations: Mapping[str, Operation]) -> dict[str, Any]:
    """The document for these routes. `operations` describes them, under keys such as "POST /tokenize"."""
    bodies = [operation.body for operation in operations.values() if operation.body]
    references, definitions = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        if not route.include_in_schema:
            continue
        for method in sorted((route.methods or set()) - {"HEAD"}):
            operation = operations.get(f"{method} {route.path_format}", Operation(""))
            entry = _entry(route, operation)
            if operation.body:
                content = {"application/json": {"schema": references[operation.body, "validation"]}}
                entry["requestBody"] = {"required": True, "content": content}
            paths.setdefault(route.path_format, {})[method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "Moesaic", "version": __version__},
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "securitySchemes": _SECURITY_SCHEMES},
    }


def _entry(route: Route, operation: Operation) -> dict[str, Any]:
    content: dict[str, Any] = {operation.media_type: {}}
    if operation.body and "stream" in operation.body.model_fields:
        content["text/event-stream"] = {}
    return {
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "security": [{name: []} for name in _SECURITY_SCHEMES] if operation.needs_key else [],
        "responses": {
            "200": {"description": "Success.", "content": content},
            "default": {"description": "An error, with a message that names the cause."},
        },
    }
