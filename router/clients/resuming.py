"""Resuming a stream that has lost its router. This module decides, and the two clients do the reading and waiting."""

import math
import time
from typing import Any

from moesaic.protos.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    MoesaicError,
    OverloadedError,
    UnavailableError,
)
from moesaic.protos.inference_pb2 import GenerateReply, GenerateRequest, Resume
from moesaic.router.clients.connection import Routers
from moesaic.router.clients.failures import Failure, Round, request_id_in
from moesaic.router.clients.options import REQUEST_ID_KEY, GenerateCall
from moesaic.router.messages.grpc_status import CLUSTER_IS_STOPPING, ROUTER_IS_LEAVING, Metadata
from moesaic.router.messages.routed_experts import routed_tokens

_PAUSE_S = 0.2  # between two rounds
_MOST_FRUITLESS_CUTS = 5  # in a row, with no reply between. The request may be what ends the routers.


class StartedOverError(Exception):
    """A router has answered a resumed request from its beginning, as one of release 0.1.0 does."""


class ResumableStream:
    """What a client has received of one stream, and where it asks for the rest.

    Call `start`, and pass each reply to `take`. If the call fails, wait as long as `recover` says, and start again.
    """

    def __init__(self, call: GenerateCall, routers: Routers, metadata: Metadata, started_s: float | None) -> None:
        """The call's timeout counts from `started_s`, or else from now."""
        self.is_whole = False
        self._call = call
        self._routers = routers
        self._metadata = dict((*metadata, *call.metadata))
        self._on_request_id = call.on_request_id
        self._request_id: str | None = None  # once a router has admitted the request
        self._deadline_s = math.inf if call.timeout_s is None else (started_s or time.monotonic()) + call.timeout_s
        self._round = Round(routers)
        self._received: Resume | None = None  # from the first reply on
        self._deployment = ""
        self._cut: Failure | None = None  # the latest loss of a router, until a reply has come after it
        self._gives_up_s = 0.0  # when to stop looking for a router after that loss
        self._fruitless_cuts = 0
        self._refusal: MoesaicError | None = None  # of a router that will never resume the stream
        self._is_stopping = False  # whether a router has said that the cluster is stopping

    @property
    def wants_headers(self) -> bool:
        return self._on_request_id is not None

    def start(self) -> Any:
        """Make the next gRPC call, and return it."""
        if self._cut and self._routers.is_closed:
            raise self._lost("the client has been closed")
        request = self._call.request
        if self._received is not None:
            request = GenerateRequest()
            request.CopyFrom(self._call.request)
            request.model = self._deployment or request.model
            request.resume.CopyFrom(self._received)
        timeout_s = None if self._call.timeout_s is None else self._deadline_s - time.monotonic()
        return self._round.router.inference.Generate(request, timeout=timeout_s, metadata=tuple(self._metadata.items()))

    def take_headers(self, headers: Any) -> None:
        if self._on_request_id and (request_id := request_id_in(headers)):
            tell = self._on_request_id
            self._on_request_id = None
            tell(request_id)

    def take(self, reply: GenerateReply) -> None:
        if self._received is None:
            self._received = Resume(token=reply.resume_token, answers=[{}] * (self._call.request.sampling.n or 1))
            self._deployment = reply.deployment
            self._routers.were_up = True
            self._round.router.has_answered |= bool(reply.resume_token)
            reply.ClearField("resume_token")  # it is random, and equal requests should get equal replies
        elif reply.model and self._cut:
            raise StartedOverError
        self._cut = None
        answer = self._received.answers[reply.index]
        answer.token_ids.extend(reply.token_ids)
        answer.prompt_logprobs += len(reply.prompt_logprobs)
        if reply.HasField("routed_experts"):
            answer.routed_tokens += routed_tokens(reply.routed_experts)
        self.is_whole = reply.HasField("usage")

    def recover(self, failed_call: Any) -> float:
        """Return how long to wait before the next call, or raise the error with which the stream ends."""
        router = self._round.router
        if isinstance(failed_call, StartedOverError):
            error = InvalidRequestError(f"the router at {router.address} is of a release that cannot resume streams")
            failure = Failure(error, is_silent=False, was_sent=True, was_admitted=False)
        else:
            failure = Failure.of(failed_call, router.address)
        if failure.was_admitted and (request_id := failure.error.request_id):
            self._request_id = self._metadata[REQUEST_ID_KEY] = request_id
        try:
            return self._next_pause_s(failure)
        except MoesaicError as error:
            error.request_id = self._request_id or error.request_id
            raise

    def _next_pause_s(self, failure: Failure) -> float:
        said = str(failure.error)
        if self._routers.is_closed:
            raise failure.error
        self._is_stopping |= said == CLUSTER_IS_STOPPING
        has_lost_router = failure.is_silent or said in (CLUSTER_IS_STOPPING, ROUTER_IS_LEAVING)
        # Before its headers, a call that breaks may never have met a router, unless one has answered there before.
        has_met_router = failure.was_admitted or (failure.was_sent and self._round.router.has_answered)
        is_replying = self._received is not None and not self._cut
        if has_lost_router and (is_replying or failure.was_admitted or (has_met_router and not self._cut)):
            self._note_cut(failure)
        elif is_replying or not self._may_do_better_elsewhere(failure):
            raise failure.error
        elif isinstance(failure.error, InvalidRequestError):
            self._refusal = failure.error
        return 0.0 if self._round.move_on(failure) else self._begin_next_round()

    def _may_do_better_elsewhere(self, failure: Failure) -> bool:
        """Whether to try another router, after a call that failed before its first reply."""
        if self._cut and self._received is not None and isinstance(failure.error, InvalidRequestError):
            return True
        if failure.was_admitted:  # it has waited for a worker, which every router would do again
            return False
        return failure.is_unavailable or (bool(self._cut) and isinstance(failure.error, OverloadedError))

    def _note_cut(self, cut: Failure) -> None:
        self._fruitless_cuts = self._fruitless_cuts + 1 if self._cut else 1
        self._cut = cut
        if self._received is not None and not self._received.token:
            reason = "it cannot be resumed, since a fallback or a router of release 0.1.0 was answering it"
            raise self._lost(reason) if cut.is_silent else cut.error
        if self._fruitless_cuts >= _MOST_FRUITLESS_CUTS:
            raise self._lost(f"it has lost {self._fruitless_cuts} routers in a row without a reply")
        self._is_stopping = str(cut.error) == CLUSTER_IS_STOPPING
        self._refusal = None
        self._gives_up_s = time.monotonic() + self._routers.resume_timeout_s
        self._round = Round(self._routers, self._round.router)

    def _begin_next_round(self) -> float:
        error = self._round.error
        if not self._cut:
            return self._round.repeat_or_raise()
        if self._is_stopping:
            raise UnavailableError(CLUSTER_IS_STOPPING)
        if self._refusal:
            raise self._lost(f"a router refused to go on: {self._refusal}")
        now_s = time.monotonic()
        if now_s >= self._deadline_s:
            raise DeadlineExceededError(f"the deadline passed while the stream had no router: {error}")
        if now_s >= self._gives_up_s:
            raise self._lost(f"no router took it within {self._routers.resume_timeout_s:g} s: {error}")
        self._round = Round(self._routers, self._round.router)
        return min(_PAUSE_S, self._deadline_s - now_s)

    def _lost(self, reason: str) -> UnavailableError:
        assert self._cut
        return UnavailableError(f"the stream was cut off ({self._cut.error}), and {reason}")
