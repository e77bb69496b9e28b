"""A fallback that is another Moesaic cluster, reached over gRPC."""

import asyncio
from collections.abc import AsyncGenerator

import grpc

from moesaic.protos.contracts.settings import FallbackSettings
from moesaic.protos.errors import OverloadedError, UnavailableError
from moesaic.protos.inference_pb2 import GenerateReply, GenerateRequest
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CLIENT_OPTIONS
from moesaic.router.admission.auth import FORWARDED_KEY, REQUEST_ID_KEY, TRACEPARENT_KEY, Caller
from moesaic.router.messages.grpc_status import from_status

_ADMISSION_TIMEOUT_S = 10
_OPTIONS = (
    *CLIENT_OPTIONS,
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.min_reconnect_backoff_ms", 2000),  # which also bounds a connection's set-up
)


class OtherCluster:
    """A connection to the other cluster."""

    def __init__(self, settings: FallbackSettings) -> None:
        address = str(settings.address)
        self._model = settings.model or ""
        self._error_start = f"this cluster cannot serve now, and its fallback at {address}"
        self._metadata = [(FORWARDED_KEY, "1")]
        if settings.api_key:
            self._metadata.append(("authorization", f"Bearer {settings.api_key}"))
        if settings.tls:
            trusted = None if settings.tls is True else settings.tls.read_bytes()
            self._channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(trusted), _OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(address, _OPTIONS)

    async def replies(self, request: GenerateRequest, caller: Caller) -> AsyncGenerator[GenerateReply]:
        renamed = GenerateRequest()
        renamed.CopyFrom(request)
        renamed.model = self._model  # the client's name for a model means nothing there
        metadata = (*self._metadata, (REQUEST_ID_KEY, caller.request_id), (TRACEPARENT_KEY, caller.traceparent))
        call = InferenceStub(self._channel).Generate(renamed, metadata=metadata)
        try:
            await asyncio.wait_for(call.initial_metadata(), _ADMISSION_TIMEOUT_S)
            async for reply in call:
                for name in ("deployment", "resume_token"):  # the same id may stand for other weights here
                    reply.ClearField(name)
                yield reply
        except TimeoutError:
            raise UnavailableError(f"{self._error_start} is silent") from None
        except grpc.aio.AioRpcError as error:
            # The fallback's own limits and keys are not our client's fault, so it gets an error that it may retry.
            cause = from_status(error.code(), error.details() or "", ())
            kind = OverloadedError if isinstance(cause, OverloadedError) else UnavailableError
            raise kind(f"{self._error_start} says: {cause}") from None
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close(None)
