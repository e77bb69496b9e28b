"""The handlers of gRPC's Inference and Admin services."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeAlias

import grpc

from moesaic.protos import admin_pb2, admin_pb2_grpc
from moesaic.protos.contracts.router_report import AdminRequest
from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.inference_pb2 import DescribeRequest, GenerateReply, ModelInfo, Text, Tokens
from moesaic.protos.version import __version__
from moesaic.router.admission.auth import FORWARDED_KEY, REQUEST_ID_KEY, TRACEPARENT_KEY, Caller
from moesaic.router.api.grpc.admin_queue import AdminQueue
from moesaic.router.api.grpc.message_limits import release_message
from moesaic.router.api.grpc.tracing import trace
from moesaic.router.core.request_path import Router
from moesaic.router.messages.checked import read_detokenize, read_generate, read_tokenize
from moesaic.router.messages.grpc_status import to_status

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class GrpcApi:
    """Translates the calls of Inference and Admin into calls on the router's core."""

    def __init__(
        self, router: Router, http_port: int, status: Callable[[], admin_pb2.StatusReply], admin_queue: AdminQueue
    ) -> None:
        self._router = router
        self._http_port = http_port
        self._status = status
        self._admin_queue = admin_queue
        self._trace_lock = asyncio.Lock()
        self.config_yaml = ""  # from the controller

    def add_to(self, server: grpc.aio.Server) -> None:
        """Add both services. Messages whose size a client chooses are left as bytes, to be parsed in the sandbox."""
        unary = grpc.unary_unary_rpc_method_handler
        streaming = grpc.unary_stream_rpc_method_handler
        inference = {
            "Generate": streaming(self.Generate, None, GenerateReply.SerializeToString),
            "Tokenize": unary(self.Tokenize, None, Tokens.SerializeToString),
            "Detokenize": unary(self.Detokenize, None, Text.SerializeToString),
            "Describe": unary(self.Describe, DescribeRequest.FromString, ModelInfo.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("moesaic.v1.Inference", inference)])
        admin_pb2_grpc.add_AdminServicer_to_server(self, server)

    async def Generate(self, message: bytes, context: Context) -> None:
        async with _call(context) as caller, self._router.open_request(caller) as request:
            deployment, checked = await self._router.read(read_generate, message, caller)
            del message
            generation = await self._router.generate(request, deployment, checked)
            checked.discard()
            release_message()
            try:
                # The headers wait until the request is admitted, since gRPC retries no call that has had them.
                await _send_headers(context, caller)
                async for reply in generation.replies():
                    await context.write(reply)
            except grpc.aio.BaseError:  # the client has left, and a write noticed before the call was cancelled
                raise asyncio.CancelledError from None

    async def Tokenize(self, message: bytes, context: Context) -> Tokens:
        async with _call(context) as caller:
            await _send_headers(context, caller)
            deployment, request = await self._router.read(read_tokenize, message, caller)
            return Tokens(token_ids=await self._router.tokenize(deployment, request, caller))

    async def Detokenize(self, message: bytes, context: Context) -> Text:
        async with _call(context) as caller:
            await _send_headers(context, caller)
            deployment, token_ids = await self._router.read(read_detokenize, message, caller)
            return Text(text=await self._router.detokenize(deployment, token_ids, caller))

    async def Describe(self, request: DescribeRequest, context: Context) -> ModelInfo:
        async with _call(context) as caller:
            await _send_headers(context, caller)
            self._router.access.tenant(caller)
            deployment = self._router.catalog.find(request.model)
            return ModelInfo(
                deployment=deployment.settings.id,
                models=self._router.catalog.names,
                name=deployment.settings.name,
                max_model_len=deployment.settings.max_model_len,
                has_chat_template=bool(deployment.preparer.builder.tokenizer.template),
                http_port=self._http_port,
                version=__version__,
            )

    async def Status(self, request: admin_pb2.StatusRequest, context: Context) -> admin_pb2.StatusReply:
        async with _call(context) as caller:
            self._router.access.check_reader(caller)
            return self._status()

    async def Scale(self, request: admin_pb2.ScaleRequest, context: Context) -> admin_pb2.ScaleReply:
        await self._pass_to_controller(request, context)
        return admin_pb2.ScaleReply()

    async def Autoscale(self, request: admin_pb2.AutoscaleRequest, context: Context) -> admin_pb2.AutoscaleReply:
        await self._pass_to_controller(request, context)
        return admin_pb2.AutoscaleReply()

    async def Deploy(self, request: admin_pb2.DeployRequest, context: Context) -> admin_pb2.DeployReply:
        request.rollout_id = request.rollout_id or secrets.token_hex(8)
        await self._pass_to_controller(request, context)
        return admin_pb2.DeployReply(rollout_id=request.rollout_id)

    async def Undeploy(self, request: admin_pb2.UndeployRequest, context: Context) -> admin_pb2.UndeployReply:
        await self._pass_to_controller(request, context)
        return admin_pb2.UndeployReply()

    async def Reload(self, request: admin_pb2.ReloadRequest, context: Context) -> admin_pb2.ReloadReply:
        await self._pass_to_controller(request, context)
        return admin_pb2.ReloadReply()

    async def Config(self, request: admin_pb2.ConfigRequest, context: Context) -> admin_pb2.ConfigReply:
        async with _call(context) as caller:
            self._router.access.check_reader(caller)
            if not self.config_yaml:
                raise UnavailableError("this router has not heard from the controller yet")
            return admin_pb2.ConfigReply(yaml=self.config_yaml)

    async def Stop(self, request: admin_pb2.StopRequest, context: Context) -> admin_pb2.StopReply:
        await self._pass_to_controller(request, context)
        return admin_pb2.StopReply()

    async def Trace(self, request: admin_pb2.TraceRequest, context: Context) -> admin_pb2.TraceReply:
        async with _call(context) as caller:
            self._router.access.check_admin(caller)
            async with self._trace_lock:
                streams = list(self._router.catalog.find(request.deployment).workers.serving.values())
                return admin_pb2.TraceReply(json=await trace(streams, request.steps, request.wait_s))

    async def _pass_to_controller(self, request: AdminRequest, context: Context) -> None:
        async with _call(context) as caller:
            self._router.access.check_admin(caller)
            await self._admin_queue.give(request)


@contextlib.asynccontextmanager
async def _call(context: Context) -> AsyncIterator[Caller]:
    """Identify the caller, and end the call with the matching status if the block raises a MoesaicError."""
    metadata: dict[str, Any] = dict(iter(context.invocation_metadata() or ()))
    caller = Caller.of(
        metadata.get(REQUEST_ID_KEY),
        metadata.get("authorization"),
        FORWARDED_KEY in metadata,
        traceparent=metadata.get(TRACEPARENT_KEY, ""),
    )
    try:
        yield caller
    except MoesaicError as error:
        code, details, hint = to_status(error)
        await context.abort(code, details, (*hint, (REQUEST_ID_KEY, caller.request_id)))


async def _send_headers(context: Context, caller: Caller) -> None:
    await context.send_initial_metadata(((REQUEST_ID_KEY, caller.request_id),))
