import asyncio
import socket

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.router.client import AsyncClient, Client, InvalidRequestError, UnavailableError
from moesaic.router.messages.build_request import RequestOptions, SamplingOptions
from tests.support.clusters import LOOPBACK
from tests.support.scripted import FILLER


def test_the_typed_options_are_the_protos_fields():
    assert list(SamplingOptions.__annotations__) == [field.name for field in Sampling.DESCRIPTOR.fields]
    own = RequestOptions.__annotations__.keys() - SamplingOptions.__annotations__.keys()
    fields = set(GenerateRequest.DESCRIPTOR.fields_by_name) - {"prompt", "messages", "token_ids", "sampling", "resume"}
    assert own == fields | {f"guided_{kind}" for kind in ("json", "regex", "choice", "grammar")}


def test_the_async_client_agrees_with_the_blocking_one(scripted):
    cluster = scripted()

    async def use():
        async with AsyncClient(cluster.address) as client:
            with pytest.raises(InvalidRequestError, match="max_tokens"):
                await client.generate("a", max_tokens=0)
            assert await client.detokenize(await client.tokenize("a猫")) == "a猫"
            assert (await client.describe()).name == "scripted"
            return await client.generate("a", max_tokens=3), (await client.status()).model

    assert asyncio.run(use()) == (cluster.client.generate("a", max_tokens=3), "scripted")


@pytest.mark.slow
def test_a_burst_of_streams_is_served_in_full(scripted):
    async def burst(address):
        async with AsyncClient(address) as client:
            return await asyncio.gather(*(client.generate([5], max_tokens=2) for _ in range(1500)))

    assert [reply.token_ids for reply in asyncio.run(burst(scripted().address))] == [[FILLER] * 2] * 1500


def test_leaving_a_loop_early_cancels_the_request(scripted):
    cluster = scripted()

    async def leave_async():
        async with AsyncClient(cluster.address) as client:
            async for _ in client.stream("a"):
                break
            await asyncio.to_thread(cluster.wait_until_idle)

    for _ in cluster.client.stream("a"):
        break
    asyncio.run(leave_async())
    assert cluster.metric("requests_total", outcome="cancelled") == 2


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("a", {"temprature": 1}, "did you mean 'temperature'"),
        ("a", {"max_tokens": "many"}, "max_tokens cannot be 'many'"),
        ("a", {"seed": 2**64}, "seed cannot be"),
        ("a", {"n": 2}, "use stream or generate_many"),
        ("a", {"requestid": "x"}, "did you mean 'request_id'"),
        ("a", {"request_id": "two words"}, "request_id must be 1 to 128"),
        ("a", {"traceparent": "00-abc"}, "traceparent must be a W3C"),
        ("a", {"on_request_id": []}, "on_request_id must be a function"),
        ([2**40], {}, "32-bit token ids"),
        (["a", "b"], {}, "not a text, messages"),
        (None, {}, "not a text, messages"),
        ("\ud800", {}, "not a text"),
        ([{"role": "user", "text": "hi"}], {}, "field 'text'"),
    ],
)
def test_what_cannot_be_sent_is_refused_with_the_cause(prompt, options, cause):
    with Client(f"{LOOPBACK}:0") as client, pytest.raises(InvalidRequestError, match=cause):
        client.generate(prompt, **options)


def test_no_cluster_is_a_clear_error():
    with socket.socket() as unused:
        unused.bind((LOOPBACK, 0))
        address = f"{LOOPBACK}:{unused.getsockname()[1]}"
        with Client(address) as client, pytest.raises(UnavailableError, match=f"no cluster answers at {address}"):
            client.status()


def test_reflection_describes_the_api(scripted):
    with grpc.insecure_channel(scripted().address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"moesaic.v1.Inference", "moesaic.v1.Admin", "grpc.health.v1.Health"} <= set(database.get_services())
        generate = DescriptorPool(database).FindServiceByName("moesaic.v1.Inference").methods_by_name["Generate"]
        assert set(generate.input_type.fields_by_name) >= {"prompt", "messages", "token_ids", "sampling", "resume"}
