"""The gRPC skin: Inference and Admin, with the standard health and reflection services."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moesaic.protos import admin_pb2_grpc, inference_pb2_grpc
from moesaic.protos.admin_pb2 import (
    AutoscaleReply,
    AutoscaleRequest,
    ScaleReply,
    ScaleRequest,
    StatusReply,
    StatusRequest,
    StopReply,
    StopRequest,
    TraceReply,
    TraceRequest,
)
from moesaic.protos.control import Order
from moesaic.protos.errors import ConfigError, MoesaicError
from moesaic.protos.inference_pb2 import DescribeRequest, GenerateRequest, ModelInfo, Text, Tokens
from moesaic.protos.network import SERVER_OPTIONS, Address, listen
from moesaic.router.access import FORWARDED_KEY, REQUEST_ID_KEY, Caller
from moesaic.router.codes import to_status
from moesaic.router.core import Router
from moesaic.router.orders import Orders
from moesaic.router.tracing import trace

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_INFERENCE, _ADMIN = "moesaic.v1.Inference", "moesaic.v1.Admin"
# Without these, gRPC itself would start to cancel calls once a burst has 1,000 of them waiting to be accepted.
_BURST_OPTIONS = (
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
)


class GrpcApi:
    def __init__(
        self,
        router: Router,
        address: Address,
        http_port: int,
        status: Callable[[], StatusReply],
        orders: Orders,
    ) -> None:
        self._router = router
        self._http_port = http_port
        self._status = status
        self._orders = orders
        self._one_trace = asyncio.Lock()
        self._server = grpc.aio.server(options=SERVER_OPTIONS + _BURST_OPTIONS)
        self._health: Any = health.aio.HealthServicer()
        inference_pb2_grpc.add_InferenceServicer_to_server(self, self._server)
        admin_pb2_grpc.add_AdminServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [_INFERENCE, _ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

        listen(address, "router.grpc_port").close()  # gRPC does not say why it cannot bind
        try:
            self.address = Address(address.host, self._bind(str(address)))
        except RuntimeError:
            raise ConfigError(f"cannot listen on {address} (router.grpc_port)") from None

    async def start(self) -> None:
        await self._publish_health()
        self._health_task = asyncio.create_task(self._follow_health())
        await self._server.start()

    async def close(self) -> None:
        self._health_task.cancel()
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace=1)  # time for open streams to be told why they end

    async def Generate(self, request: GenerateRequest, context: Context) -> None:
        async with _call(context) as caller, self._router.generate([request], caller) as generation:
            try:
                # Only now, since gRPC retries no call whose headers have come.
                await _announce(context, caller)
                async for reply in generation.replies():
                    await context.write(reply)
            except grpc.aio.BaseError:  # the client has left, and a write noticed before the call was cancelled
                raise asyncio.CancelledError from None

    async def Tokenize(self, request: GenerateRequest, context: Context) -> Tokens:
        async with _call(context) as caller:
            await _announce(context, caller)
            return Tokens(token_ids=await self._router.tokenize(request, caller))

    async def Detokenize(self, request: Tokens, context: Context) -> Text:
        async with _call(context) as caller:
            await _announce(context, caller)
            return Text(text=await self._router.detokenize(list(request.token_ids), caller))

    async def Describe(self, request: DescribeRequest, context: Context) -> ModelInfo:
        async with _call(context) as caller:
            await _announce(context, caller)
            self._router.access.tenant(caller)
            return ModelInfo(
                name=self._router.settings.model,
                max_model_len=self._router.settings.max_model_len,
                has_chat_template=bool(self._router.preparer.tokenizer.chat.template),
                http_port=self._http_port,
            )

    async def Status(self, request: StatusRequest, context: Context) -> StatusReply:
        async with _call(context) as caller:
            self._router.access.check_admin(caller)
            return self._status()

    async def Scale(self, request: ScaleRequest, context: Context) -> ScaleReply:
        await self._order(request, context)
        return ScaleReply()

    async def Autoscale(self, request: AutoscaleRequest, context: Context) -> AutoscaleReply:
        await self._order(request, context)
        return AutoscaleReply()

    async def Stop(self, request: StopRequest, context: Context) -> StopReply:
        await self._order(request, context)
        return StopReply()

    async def Trace(self, request: TraceRequest, context: Context) -> TraceReply:
        async with _call(context) as caller:
            self._router.access.check_admin(caller)
            async with self._one_trace:
                streams = list(self._router.workers.serving.values())
                return TraceReply(json=await trace(streams, request.steps, request.wait_s))

    async def _order(self, order: Order, context: Context) -> None:
        async with _call(context) as caller:
            self._router.access.check_admin(caller)
            await self._orders.give(order)

    def _bind(self, address: str) -> int:
        if not (tls := self._router.settings.tls):
            return self._server.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.certificate.read_bytes())])
        return self._server.add_secure_port(address, credentials)

    async def _follow_health(self) -> None:
        changed = self._router.workers.changed
        while await changed.wait():
            changed.clear()
            await self._publish_health()

    async def _publish_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        for service in ("", _INFERENCE):
            await self._health.set(service, states.SERVING if self._router.ready else states.NOT_SERVING)


@contextlib.asynccontextmanager
async def _call(context: Context) -> AsyncIterator[Caller]:
    """Ends the call with the status of any error of ours."""
    metadata: dict[str, Any] = dict(iter(context.invocation_metadata() or ()))
    caller = Caller.of(metadata.get(REQUEST_ID_KEY), metadata.get("authorization"), FORWARDED_KEY in metadata)
    try:
        yield caller
    except MoesaicError as error:
        code, details, hint = to_status(error)
        await context.abort(code, details, (*hint, (REQUEST_ID_KEY, caller.request_id)))


async def _announce(context: Context, caller: Caller) -> None:
    await context.send_initial_metadata(((REQUEST_ID_KEY, caller.request_id),))
