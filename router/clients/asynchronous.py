"""The asyncio client."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from operator import attrgetter
from typing import Any, Self, Unpack, cast

import grpc

from moesaic.protos import admin_pb2
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.inference_pb2 import DescribeRequest, GenerateReply, ModelInfo, TokenLogprob, Tokens
from moesaic.router.clients.answers import AnswerJoiner, in_one_list
from moesaic.router.clients.connection import UNARY_TIMEOUT_S, Connection
from moesaic.router.clients.failures import Round
from moesaic.router.clients.options import (
    DEFAULT_CONCURRENCY,
    AutoscaleOptions,
    GenerateCall,
    GenerateOptions,
    build_call,
    build_calls,
    build_deploy_request,
    build_reload_request,
    build_scoring_call,
    build_single_answer_call,
)
from moesaic.router.clients.resuming import ResumableStream, StartedOverError
from moesaic.router.messages.build_request import Prompt, RequestOptions, build_request


class AsyncClient(Connection):
    """An asyncio client for a cluster's gRPC API, with the same arguments and methods as `Client`.

    Create it inside the event loop that will use it.
    """

    _grpc = grpc.aio

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> AsyncGenerator[GenerateReply, None]:
        """Yield the replies as they come. Closing the generator, or cancelling its task, cancels the request."""
        return self._stream(build_call(prompt, options))

    async def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> GenerateReply:
        """Wait for the whole answer, and return it as one reply. `timeout_s` limits the whole request."""
        return (await self._answers(build_single_answer_call(prompt, options)))[0]

    async def generate_many(
        self, prompts: Sequence[Prompt], *, concurrency: int = DEFAULT_CONCURRENCY, **options: Unpack[GenerateOptions]
    ) -> list[GenerateReply]:
        """The `n` whole answers to each prompt, in order. If one prompt fails, the others are cancelled.

        Each prompt is a request of its own, and at most `concurrency` are open at once.
        """
        calls = build_calls(prompts, concurrency, options)
        started_s = time.monotonic()
        waiting = enumerate(calls)
        answers: list[list[GenerateReply]] = [[] for _ in calls]

        async def answer_those_waiting() -> None:
            for number, call in waiting:
                answers[number] = await self._answers(call, started_s)

        tasks = [asyncio.create_task(answer_those_waiting()) for _ in calls[:concurrency]]
        try:
            await asyncio.gather(*tasks)  # a TaskGroup would wrap the error in a group
        finally:
            for task in tasks:
                task.cancel()
        return in_one_list(answers)

    async def score(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> list[TokenLogprob]:
        """The log-probability of each of the prompt's tokens, with `prompt_logprobs` alternatives."""
        return list((await self._answers(build_scoring_call(prompt, options)))[0].prompt_logprobs)

    async def tokenize(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> list[int]:
        """The token ids that the model would see for this prompt, after the chat template if it is a chat."""
        return list((await self._call("inference.Tokenize", build_request(prompt, options))).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        """The text of these tokens, with special tokens spelt out."""
        return str((await self._call("inference.Detokenize", Tokens(token_ids=token_ids, model=model))).text)

    async def describe(self, model: str = "") -> ModelInfo:
        """A model's name and context length, and whether it has a chat template. Default: the cluster's first."""
        return cast(ModelInfo, await self._call("inference.Describe", DescribeRequest(model=model)))

    async def status(self) -> StatusReply:
        """The cluster's load, and the state of its workers."""
        return cast(StatusReply, await self._call("admin.Status", admin_pb2.StatusRequest()))

    async def trace(self, steps: int = 3, wait_s: float = 10, deployment: str = "") -> str:
        """The next steps of every worker of a deployment, as JSON that Perfetto opens."""
        request = admin_pb2.TraceRequest(steps=steps, wait_s=wait_s, deployment=deployment)
        return str((await self._call("admin.Trace", request, wait_s)).json)

    async def scale(
        self,
        *,
        attention: int | None = None,
        experts: int | None = None,
        groups: int | None = None,
        prefill: int | None = None,
        encoder: int | None = None,
        deployment: str = "",
    ) -> None:
        """Set the size of any pool, or the number of groups. It returns before workers have started or drained."""
        request = admin_pb2.ScaleRequest(
            attention=attention, experts=experts, groups=groups, prefill=prefill, encoder=encoder, deployment=deployment
        )
        await self._call("admin.Scale", request)

    async def autoscale(self, **changes: Unpack[AutoscaleOptions]) -> None:
        """Pause or resume the autoscaler, or change its bounds."""
        await self._call("admin.Autoscale", admin_pb2.AutoscaleRequest(**cast(Any, changes)))

    async def deploy(
        self,
        model: str,
        *,
        name: str = "",
        share: float | None = None,
        settings: Mapping[str, Any] | None = None,
        from_defaults: bool = False,
    ) -> str:
        """Start to deploy a model, and return the id under which `status` shows the rollout.

        The arguments are the fields of `DeployRequest` in admin.proto, with `settings` as a dictionary.
        """
        request = build_deploy_request(model, name, share, settings, from_defaults)
        return str((await self._call("admin.Deploy", request)).rollout_id)

    async def undeploy(self, deployment: str) -> None:
        """Give a deployment no more requests. Its workers stop once its open streams have ended."""
        await self._call("admin.Undeploy", admin_pb2.UndeployRequest(deployment=deployment))

    async def reload(
        self, settings: Mapping[str, Any] | None = None, *, from_defaults: bool = False, routers: bool = False
    ) -> None:
        """Read the keys and certificates again, change router settings, and return once every router has them."""
        await self._call("admin.Reload", build_reload_request(settings, from_defaults, routers))

    async def config(self) -> str:
        """Return, as YAML, a config that would start what runs now."""
        return str((await self._call("admin.Config", admin_pb2.ConfigRequest())).yaml)

    async def stop(self) -> None:
        """Ask the cluster to drain and shut down."""
        await self._call("admin.Stop", admin_pb2.StopRequest())

    async def close(self) -> None:
        self._routers.is_closed = True
        for router in self._routers.channels:
            await router.channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, method: str, request: object, wait_s: float = 0) -> Any:
        attempts = Round(self._routers)
        while True:
            try:
                stub = attrgetter(method)(attempts.router)
                reply = await stub(request, timeout=max(wait_s, 0) + UNARY_TIMEOUT_S, metadata=self._metadata)
                self._routers.were_up = True
                return reply
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.retry_or_raise(error))

    async def _answers(self, call: GenerateCall, started_s: float | None = None) -> list[GenerateReply]:
        joiner = AnswerJoiner()
        async for reply in self._stream(call, started_s):
            joiner.add(reply)
        return joiner.answers()

    async def _stream(self, call: GenerateCall, started_s: float | None = None) -> AsyncGenerator[GenerateReply, None]:
        stream = ResumableStream(call, self._routers, self._metadata, started_s)
        while True:
            rpc = stream.start()
            try:
                if stream.wants_headers:
                    stream.take_headers(await rpc.initial_metadata())
                async for reply in rpc:
                    stream.take(reply)
                    yield reply
                return
            except (grpc.RpcError, StartedOverError) as error:
                if stream.is_whole:
                    return
                pause_s = stream.recover(error)
            finally:
                rpc.cancel()
            await asyncio.sleep(pause_s)
