"""A gRPC server in front of a router, which ends calls as a lost router does: with UNAVAILABLE and no trailers."""

import contextlib
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import grpc

from moesaic.protos.inference_pb2 import GenerateReply, GenerateRequest
from moesaic.protos.inference_pb2_grpc import InferenceStub
from moesaic.protos.process.network import CHANNEL_OPTIONS
from moesaic.router.clients.answers import AnswerJoiner
from tests.support.clusters import LOOPBACK, Cluster


class Relay(contextlib.ExitStack):
    """`cuts` gives, for each call, after how many replies it is cut. Later calls are left whole."""

    def __init__(self, router_address, cuts=(), port=0):
        super().__init__()
        self.cuts = iter(cuts)
        self.requests, self.request_ids = [], []
        self.change_request = self.change_reply = lambda message: None
        self._stub = InferenceStub(self.enter_context(grpc.insecure_channel(router_address, CHANNEL_OPTIONS)))
        handler = grpc.unary_stream_rpc_method_handler(
            self._generate, GenerateRequest.FromString, GenerateReply.SerializeToString
        )
        server = grpc.server(self.enter_context(ThreadPoolExecutor(16)))
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("moesaic.v1.Inference", {"Generate": handler})]
        )
        self.port = server.add_insecure_port(f"{LOOPBACK}:{port}")
        self.address = f"{LOOPBACK}:{self.port}"
        server.start()
        self.callback(lambda: server.stop(0).wait())

    def _generate(self, request, context):
        self.change_request(request)
        self.requests.append(request)
        cut = next(self.cuts, math.inf)
        metadata = [pair for pair in context.invocation_metadata() if pair[0] != "user-agent"]
        call = self._stub.Generate(request, metadata=metadata)
        context.add_callback(call.cancel)
        try:
            if headers := call.initial_metadata():
                self.request_ids.append(dict(headers)["x-request-id"])
                context.send_initial_metadata(headers)
            for reply in itertools.islice(call, None if cut == math.inf else cut):
                self.change_reply(reply)
                yield reply
        except grpc.RpcError as error:
            context.set_trailing_metadata(error.trailing_metadata() or ())
            context.abort(error.code(), error.details())
        if cut != math.inf:
            context.abort(grpc.StatusCode.UNAVAILABLE, "Socket closed")


def second_router(cluster, settings):
    """Another router for the cluster's workers, which closes with it."""
    other = cluster.enter_context(Cluster(settings))
    for name, address in cluster.addresses.items():
        other.serve_from(name, address)
    return other


def joined(replies):
    """The whole answers, without what may differ between two runs of a request."""
    joiner = AnswerJoiner()
    for reply in replies:
        joiner.add(reply)
    answers = joiner.answers()
    answers[0].usage.cached_tokens = 0
    for answer in answers:
        for call in answer.tool_calls:
            assert call.id
            call.id = ""
    return answers
