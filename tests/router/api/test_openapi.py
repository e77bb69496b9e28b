"""/version and /openapi.json."""

import json

import jsonschema

from moesaic.protos.contracts.tenants import Tenant
from moesaic.protos.version import __version__
from tests.support.chats import HELLO
from tests.support.raw_calls import send

BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 16},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [70]},
}


def test_the_document_describes_every_route_as_it_behaves(scripted):
    cluster = scripted(router={"tenants": (Tenant("ann", "ann-key-123"),)})
    assert json.loads(cluster.get("/version")[1]) == {"version": __version__}
    document = json.loads(cluster.get("/openapi.json")[1])
    assert document["info"]["version"] == __version__
    assert {path for path, methods in document["paths"].items() if "post" in methods} == set(BODIES)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            assert operation["summary"], f"{method} {path} has no description"
            status = send(cluster, path, BODIES.get(path), method.upper()).getresponse().status
            assert status == (401 if operation["security"] else 200)
    for path, body in BODIES.items():
        reference = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        schema = jsonschema.Draft202012Validator(reference | {"components": document["components"]})
        for sent, is_valid in [(body, True), (body | {"model": 3}, False)]:
            status = send(cluster, path, sent, Authorization="Bearer ann-key-123").getresponse().status
            assert (schema.is_valid(sent), status) == (is_valid, 200 if is_valid else 400)
