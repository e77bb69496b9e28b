"""HTTP and gRPC calls made without a client library, so that a test decides what is sent and when it is read."""

import http.client
import json

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.protos.inference_pb2_grpc import InferenceStub


def send(cluster, path, body, method="POST", **headers):
    connection = http.client.HTTPConnection(*cluster.router.http_address, timeout=30)
    cluster.callback(connection.close)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


def refusal(connection):
    response = connection.getresponse()
    error = json.load(response)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status, error["message"]


def call(cluster, prompt, timeout=None, options=(), **sampling):
    """A raw call, which starts at once and reads nothing until asked."""
    channel = cluster.enter_context(grpc.insecure_channel(cluster.address, options))
    return InferenceStub(channel).Generate(GenerateRequest(token_ids=prompt, sampling=Sampling(**sampling)), timeout)


def health(cluster):
    """Whether gRPC and HTTP say that the cluster is healthy."""
    with grpc.insecure_channel(cluster.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
    return reply.status == reply.SERVING, cluster.get("/health")[0] == 200
