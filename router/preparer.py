"""Preparing requests away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from moesaic.protos.grammars import LARGE_VOCABULARY, build_early
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.settings import RouterSettings
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.chat.grammar import needs_grammar
from moesaic.router.prompts import Prompt, PromptBuilder
from moesaic.router.validation import check_tokens

Result = TypeVar("Result")

_LARGE_BYTES = 64 << 10


class Preparer:
    def __init__(self, settings: RouterSettings) -> None:
        self._builder = PromptBuilder(settings)
        self.tokenizer = self._builder.tokenizer
        self._settings = settings
        # Each kind of slow work takes turns on a thread of its own, so that small prompts never wait behind it.
        self._threads = {kind: ThreadPoolExecutor(1, f"prepare {kind}") for kind in ("small", "large", "grammar")}
        if settings.vocab_size > LARGE_VOCABULARY:
            build_early(self.vocabulary)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._builder.vocabulary

    async def prepare(self, requests: list[GenerateRequest], tenant: str, kv_tokens: int) -> list[Prompt]:
        return await self._off_loop(
            sum(request.ByteSize() for request in requests),
            lambda: self._builder.prepare(requests, tenant, kv_tokens),
            needs_grammar(requests[0], self.tokenizer.chat),
        )

    async def tokenize(self, request: GenerateRequest, add_special_tokens: bool) -> list[int]:
        return await self._off_loop(request.ByteSize(), lambda: self._builder.tokenize(request, add_special_tokens))

    async def detokenize(self, token_ids: list[int]) -> str:
        check_tokens("tokens", token_ids, self._settings.vocab_size)
        return await self._off_loop(4 * len(token_ids), lambda: self.tokenizer.decode(token_ids))

    def close(self) -> None:
        for executor in self._threads.values():
            executor.shutdown(wait=False)

    async def _off_loop(self, size_bytes: int, work: Callable[[], Result], with_grammar: bool = False) -> Result:
        kind = "large" if size_bytes > _LARGE_BYTES else "grammar" if with_grammar else "small"
        return await asyncio.get_running_loop().run_in_executor(self._threads[kind], work)
