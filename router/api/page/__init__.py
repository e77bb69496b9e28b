"""The page at `/`. Its frame has no figures: it fetches them, with an admin key if `Admin` needs one."""

import base64
import hashlib
from collections.abc import Callable
from importlib import resources

from google.protobuf.json_format import MessageToDict
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.errors import MoesaicError
from moesaic.router.admission.auth import Caller
from moesaic.router.api.http.call import Call
from moesaic.router.api.http.errors import http_status
from moesaic.router.api.http.origins import Origins
from moesaic.router.core.request_path import Router


def _allowing(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class Page:
    def __init__(self, router: Router, status: Callable[[], StatusReply], origins: Origins) -> None:
        self._router, self._status = router, status
        self._origins = origins
        html, style, script = (
            (resources.files(__name__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
        )
        self._html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
        self._policy = (
            f"default-src 'none'; style-src {_allowing(style)}; script-src {_allowing(script)}; connect-src 'self';"
            " img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
        )

    async def frame(self, request: Request) -> Response:
        """A browser shows the body of a refusal too, and so can ask for the key."""
        status = 200
        try:
            self._check(Caller.of(None, request.headers.get("authorization")), request.headers.get("host"))
        except MoesaicError as error:
            status = http_status(error)
        return HTMLResponse(self._html, status, {"content-security-policy": self._policy})

    async def figures(self, call: Call) -> None:
        self._check(call.caller, call.headers.get("host"))
        metrics = self._router.metrics
        figures = MessageToDict(
            self._status(), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        figures["expert_load"] = [list(map(round, layer)) for layer in metrics.measured.expert_rows]
        figures["offered"] = metrics.offered
        figures["generated"] = metrics.generated
        await call.reply(figures, cache_control="no-store")

    def _check(self, caller: Caller, host: str | None) -> None:
        self._router.access.check_admin(caller)
        if not self._router.access.has_admin_key:
            self._origins.check_host(host)
