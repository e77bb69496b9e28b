"""The blocking client."""

import itertools
import threading
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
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


class Client(Connection):
    """A blocking client for a cluster's gRPC API. Threads may share one.

    It connects on first use. Use it as a context manager, or call `close`.
    """

    _grpc = grpc

    def stream(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> Generator[GenerateReply, None, None]:
        """Yield the replies as they come. Closing the generator, or dropping it, cancels the request."""
        return self._stream(build_call(prompt, options))

    def generate(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> GenerateReply:
        """Wait for the whole answer, and return it as one reply. `timeout_s` limits the whole request."""
        return _answers(self._stream(build_single_answer_call(prompt, options)))[0]

    def generate_many(
        self, prompts: Sequence[Prompt], *, concurrency: int = DEFAULT_CONCURRENCY, **options: Unpack[GenerateOptions]
    ) -> list[GenerateReply]:
        """The `n` whole answers to each prompt, in order. If one prompt fails, the others are cancelled.

        Each prompt is a request of its own, and at most `concurrency` are open at once.
        """
        calls = iter(build_calls(prompts, concurrency, options))
        started_s = time.monotonic()
        results: list[Future[list[GenerateReply]]] = []
        running: dict[Future[list[GenerateReply]], _Reader] = {}
        with ThreadPoolExecutor(concurrency) as threads:
            try:
                while True:
                    for call in itertools.islice(calls, concurrency - len(running)):
                        reader = self._start(call, started_s)
                        results.append(threads.submit(_answers, reader.replies()))
                        running[results[-1]] = reader
                    if not running:
                        return in_one_list(result.result() for result in results)
                    for ended in wait(running, return_when=FIRST_COMPLETED).done:
                        del running[ended]
                        ended.result()  # which raises its error
            finally:
                for reader in running.values():
                    reader.cancel()

    def score(self, prompt: Prompt, **options: Unpack[GenerateOptions]) -> list[TokenLogprob]:
        """The log-probability of each of the prompt's tokens, with `prompt_logprobs` alternatives."""
        return list(_answers(self._stream(build_scoring_call(prompt, options)))[0].prompt_logprobs)

    def tokenize(self, prompt: Prompt, **options: Unpack[RequestOptions]) -> list[int]:
        """The token ids that the model would see for this prompt, after the chat template if it is a chat."""
        return list(self._call("inference.Tokenize", build_request(prompt, options)).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, model: str = "") -> str:
        """The text of these tokens, with special tokens spelt out."""
        return str(self._call("inference.Detokenize", Tokens(token_ids=token_ids, model=model)).text)

    def describe(self, model: str = "") -> ModelInfo:
        """A model's name and context length, and whether it has a chat template. Default: the cluster's first."""
        return cast(ModelInfo, self._call("inference.Describe", DescribeRequest(model=model)))

    def status(self) -> StatusReply:
        """The cluster's load, and the state of its workers."""
        return cast(StatusReply, self._call("admin.Status", admin_pb2.StatusRequest()))

    def trace(self, steps: int = 3, wait_s: float = 10, deployment: str = "") -> str:
        """The next steps of every worker of a deployment, as JSON that Perfetto opens."""
        request = admin_pb2.TraceRequest(steps=steps, wait_s=wait_s, deployment=deployment)
        return str(self._call("admin.Trace", request, wait_s).json)

    def scale(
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
        self._call("admin.Scale", request)

    def autoscale(self, **changes: Unpack[AutoscaleOptions]) -> None:
        """Pause or resume the autoscaler, or change its bounds."""
        self._call("admin.Autoscale", admin_pb2.AutoscaleRequest(**cast(Any, changes)))

    def deploy(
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
        return str(self._call("admin.Deploy", request).rollout_id)

    def undeploy(self, deployment: str) -> None:
        """Give a deployment no more requests. Its workers stop once its open streams have ended."""
        self._call("admin.Undeploy", admin_pb2.UndeployRequest(deployment=deployment))

    def reload(
        self, settings: Mapping[str, Any] | None = None, *, from_defaults: bool = False, routers: bool = False
    ) -> None:
        """Read the keys and certificates again, change router settings, and return once every router has them."""
        self._call("admin.Reload", build_reload_request(settings, from_defaults, routers))

    def config(self) -> str:
        """Return, as YAML, a config that would start what runs now."""
        return str(self._call("admin.Config", admin_pb2.ConfigRequest()).yaml)

    def stop(self) -> None:
        """Ask the cluster to drain and shut down."""
        self._call("admin.Stop", admin_pb2.StopRequest())

    def close(self) -> None:
        self._routers.is_closed = True
        for router in self._routers.channels:
            router.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, request: object, wait_s: float = 0) -> Any:
        attempts = Round(self._routers)
        while True:
            try:
                stub = attrgetter(method)(attempts.router)
                reply = stub(request, timeout=max(wait_s, 0) + UNARY_TIMEOUT_S, metadata=self._metadata)
                self._routers.were_up = True
                return reply
            except grpc.RpcError as error:
                time.sleep(attempts.retry_or_raise(error))

    def _start(self, call: GenerateCall, started_s: float | None = None) -> "_Reader":
        return _Reader(ResumableStream(call, self._routers, self._metadata, started_s))

    def _stream(self, call: GenerateCall) -> Generator[GenerateReply, None, None]:
        """The request is not sent until the first reply is asked for."""
        yield from self._start(call).replies()


class _Reader:
    """A stream that has been started. One thread reads it, and any may cancel it."""

    def __init__(self, stream: ResumableStream) -> None:
        self._stream = stream
        self._cancelled = threading.Event()
        self._rpc = stream.start()

    def replies(self) -> Generator[GenerateReply, None, None]:
        stream = self._stream
        while True:
            try:
                if not self._cancelled.is_set():  # `cancel` may have found the last call, and not this one
                    yield from self._read_call()
                return
            except (grpc.RpcError, StartedOverError) as error:
                if stream.is_whole or self._cancelled.is_set():
                    return
                pause_s = stream.recover(error)
            finally:
                self._rpc.cancel()
            if self._cancelled.wait(pause_s):
                return
            self._rpc = stream.start()

    def cancel(self) -> None:
        self._cancelled.set()
        self._rpc.cancel()

    def _read_call(self) -> Generator[GenerateReply, None, None]:
        if self._stream.wants_headers:
            self._stream.take_headers(self._rpc.initial_metadata())
        for reply in self._rpc:
            self._stream.take(reply)
            yield reply


def _answers(replies: Iterable[GenerateReply]) -> list[GenerateReply]:
    joiner = AnswerJoiner()
    for reply in replies:
        joiner.add(reply)
    return joiner.answers()
