"""The status page at `/`. Its HTML holds no data: it fetches that, with a key if `Admin.Status` needs one."""

import asyncio
import base64
import hashlib
import time
from collections.abc import Callable
from importlib import resources

from google.protobuf.json_format import MessageToDict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.contracts.kv_blocks import kv_usage
from moesaic.protos.errors import MoesaicError
from moesaic.protos.worker_pb2 import Load
from moesaic.router.admission.auth import Caller
from moesaic.router.api.http.call import Call
from moesaic.router.api.http.errors import http_status
from moesaic.router.api.http.origins import Origins
from moesaic.router.api.page.history import INTERVAL_S, History
from moesaic.router.api.page.sampler import Sampler
from moesaic.router.core.request_path import Router
from moesaic.router.monitoring.durations import BOUNDS_S
from moesaic.router.monitoring.gauges.worker import WorkerGauges

_SCRIPTS = ("elements", "numbers", "chart", "traffic", "usage", "cluster", "main")  # each may use those before it


def _read(name: str) -> str:
    return (resources.files(__name__) / "assets" / name).read_text("utf-8")


def _policy_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


class Page:
    """The handlers of the status page, of its data and of the metrics. It is made on the router's event loop."""

    def __init__(self, router: Router, status: Callable[[], StatusReply], origins: Origins) -> None:
        self._router = router
        self._status = status
        self._origins = origins
        style = _read("page.css")
        script = '"use strict";\n' + "".join(_read(f"{name}.js") for name in _SCRIPTS)
        self._html = _read("page.html").replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
        self._policy = (
            f"default-src 'none'; style-src {_policy_hash(style)}; script-src {_policy_hash(script)};"
            " connect-src 'self'; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
        )
        router.metrics.registry.register(WorkerGauges(self._loads))
        self._history = History()
        self._sampler = Sampler(router, self._loads)
        asyncio.get_running_loop().call_later(INTERVAL_S, self._add_point)

    async def html(self, request: Request) -> Response:
        """Send the page. It goes with a refusal too, since a browser still shows it, and it then asks for the key."""
        refusal = self._refusal(request)
        status = http_status(refusal) if refusal else 200
        return HTMLResponse(self._html, status, {"content-security-policy": self._policy})

    async def data(self, call: Call) -> None:
        """Send the status and the history's new points. The query is the cursor from the last reply."""
        self._check(call.caller, call.headers.get("host"))
        now = MessageToDict(self._status(), always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        now["expert_load"] = [list(map(round, layer)) for layer in self._router.metrics.measured.expert_rows]
        now["has_experts"] = self._router.default_deployment.settings.has_experts
        now["loads"] = {
            name: {"running": load.running, "waiting": load.waiting, "kv_cache_usage": kv_usage(load)}
            for name, load in self._loads().items()
        }
        now["time_s"] = time.time()
        now["bounds_s"] = BOUNDS_S
        history = self._history.json_after(call.query.decode("ascii", "replace"))
        await call.reply_in_pieces([b'{"now":', to_json(now), b',"history":', history, b"}"], cache_control="no-store")

    async def metrics(self, request: Request) -> Response:
        """Send the metrics. Anyone may scrape, but only those who may see the page get the series that name tenants."""
        text = generate_latest(self._router.metrics.registry)
        if not self._refusal(request):
            text += generate_latest(self._router.metrics.tenant_registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def _add_point(self) -> None:
        asyncio.get_running_loop().call_later(INTERVAL_S, self._add_point)
        self._history.add(self._sampler.sample())

    def _loads(self) -> dict[str, Load]:
        """Each attention or prefill worker's load, by its id."""
        return {name: stream.load for pool in self._router.catalog.pools for name, stream in pool.streams.items()}

    def _refusal(self, request: Request) -> MoesaicError | None:
        try:
            self._check(Caller.of(None, request.headers.get("authorization")), request.headers.get("host"))
        except MoesaicError as error:
            return error
        return None

    def _check(self, caller: Caller, host: str | None) -> None:
        has_key = self._router.access.check_reader(caller)
        if not has_key:
            self._origins.check_host(host)
