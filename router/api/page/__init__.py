"""The status page at `/`. Its HTML holds no data: it fetches that, with an admin key if `Admin` needs one."""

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


def _policy_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class Page:
    """The handlers of the status page and of its data."""

    def __init__(self, router: Router, status: Callable[[], StatusReply], origins: Origins) -> None:
        self._router = router
        self._status = status
        self._origins = origins
        html, style, script = (
            (resources.files(__name__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
        )
        self._html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
        self._policy = (
            f"default-src 'none'; style-src {_policy_hash(style)}; script-src {_policy_hash(script)};"
            " connect-src 'self'; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
        )

    async def html(self, request: Request) -> Response:
        """The page is sent even with a refusal, since a browser still shows it, and it can then ask for the key."""
        status = 200
        try:
            self._check(Caller.of(None, request.headers.get("authorization")), request.headers.get("host"))
        except MoesaicError as error:
            status = http_status(error)
        return HTMLResponse(self._html, status, {"content-security-policy": self._policy})

    async def data(self, call: Call) -> None:
        self._check(call.caller, call.headers.get("host"))
        metrics = self._router.metrics
        data = MessageToDict(
            self._status(), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        data["expert_load"] = [list(map(round, layer)) for layer in metrics.measured.expert_rows]
        data["has_experts"] = self._router.default_deployment.settings.has_experts
        data["offered"] = metrics.offered
        data["generated"] = metrics.generated
        await call.reply(data, cache_control="no-store")

    def _check(self, caller: Caller, host: str | None) -> None:
        self._router.access.check_admin(caller)
        if not self._router.access.has_admin_key:
            self._origins.check_host(host)
