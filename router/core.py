"""The router without its network skins: admits a request, prepares it, picks workers and streams the answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from moesaic.protos.blocks import extend_block_keys
from moesaic.protos.errors import InvalidRequestError, OverloadedError, UnavailableError
from moesaic.protos.inference_pb2 import GenerateReply, GenerateRequest
from moesaic.protos.settings import RouterSettings
from moesaic.router.generation import Generation
from moesaic.router.metrics import Metrics
from moesaic.router.pool import WorkerPool
from moesaic.router.tokenizer import Tokenizer
from moesaic.router.validation import check_length, check_request, check_tokens, with_defaults

_LARGE_REQUEST_BYTES = 64 << 10
_OUTCOMES: dict[type[BaseException], str] = {
    asyncio.CancelledError: "cancelled",
    InvalidRequestError: "invalid",
    OverloadedError: "overloaded",
    UnavailableError: "unavailable",
}


class Router:
    """Belongs to one event loop."""

    def __init__(self, settings: RouterSettings) -> None:
        self.settings = settings
        self.workers = WorkerPool(settings.peer_timeout_s, lambda step: self.metrics.observe_step(step))
        self.metrics: Metrics = Metrics(self.workers.total_load, lambda: self.workers.ready)
        self._tokenizer: Tokenizer | None = None
        self._preparing = 0  # answers that are admitted, and not yet on a worker
        # Large prompts take turns on a thread of their own, so that small ones never wait behind them.
        self._small_prompts = ThreadPoolExecutor(1, "tokenize")
        self._large_prompts = ThreadPoolExecutor(1, "tokenize large")

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer is not None and self._tokenizer.has_chat_template

    async def load_tokenizer(self) -> None:
        """Comes before any worker is added."""
        self._tokenizer = await asyncio.to_thread(Tokenizer, self.settings.folder)

    async def generate(self, request: GenerateRequest, send: Callable[[GenerateReply], Awaitable[object]]) -> None:
        """Pass each reply to `send`. Cancelling the calling task frees the request on its workers."""
        outcome, generation = "error", None
        try:
            generation = await self._start(request)
            async for reply in generation.replies():
                await send(reply)
            outcome = generation.outcome
        except BaseException as error:
            outcome = _OUTCOMES.get(type(error), "error")
            raise
        finally:
            if generation:
                generation.cancel()
            self.metrics.requests.labels(outcome).inc()

    async def close(self) -> None:
        await self.workers.close()
        for executor in (self._small_prompts, self._large_prompts):
            executor.shutdown(wait=False)

    async def _start(self, request: GenerateRequest) -> Generation:
        arrived_s = time.monotonic()
        check_request(request, self.settings.vocab_size)
        kv_tokens = self.workers.largest_cache_tokens()
        assert self._tokenizer
        answers = self._admit(request)
        try:
            executor = self._large_prompts if request.ByteSize() > _LARGE_REQUEST_BYTES else self._small_prompts
            loop = asyncio.get_running_loop()
            prompt, block_keys = await loop.run_in_executor(
                executor, self._prepare, self._tokenizer, request, kv_tokens
            )
        finally:
            self._preparing -= answers

        limit = min(self.settings.max_model_len, kv_tokens)
        sampling = with_defaults(request.sampling, limit - len(prompt), self._tokenizer.eos_ids)
        generation = Generation(prompt, sampling, self._tokenizer.token_bytes, self.metrics, arrived_s)
        generation.start(lambda: self.workers.choose(block_keys, len(prompt) + sampling.max_tokens))
        return generation

    def _admit(self, request: GenerateRequest) -> int:
        answers, limit = request.sampling.n or 1, self.settings.max_requests
        if answers > limit:
            raise InvalidRequestError(f"n is {answers}, and this cluster holds at most {limit} answers at once")
        if self._preparing + self.workers.open_jobs + answers > limit:
            raise OverloadedError(f"the queue is full (router.max_requests is {limit}): try again later")
        self._preparing += answers
        return answers

    def _prepare(self, tokenizer: Tokenizer, request: GenerateRequest, kv_tokens: int) -> tuple[list[int], list[bytes]]:
        """The prompt's tokens and block keys. All the work that grows with a prompt is here, off the event loop."""
        if request.token_ids:
            encoding = None
        elif request.prompt:
            encoding = tokenizer.encode(request.prompt)
        elif all(message.role for message in request.messages):
            encoding = tokenizer.encode_chat(request.messages)
        else:
            raise InvalidRequestError("every message needs a role")
        length = len(request.token_ids if encoding is None else encoding)
        check_length(length, request.sampling, self.settings.max_model_len, "the context")
        check_length(length, request.sampling, kv_tokens, "a worker's KV cache")
        prompt = list(request.token_ids) if encoding is None else encoding.ids
        check_tokens("the prompt", prompt, self.settings.vocab_size)
        return prompt, extend_block_keys([], prompt)
