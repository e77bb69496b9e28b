"""Reading and preparing requests. All work whose size a client chooses goes through here, and runs in the sandbox."""

import asyncio
import functools
from collections.abc import Callable, Sequence

from moesaic.protos.contracts.grammar_vocabulary import build_early
from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.protos.errors import UnavailableError
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.messages.checked import CheckedRequests, Reader, Result
from moesaic.router.messages.served_models import ServedModel
from moesaic.router.prompts.builder import PreparedPrompt, PromptBuilder
from moesaic.router.sandbox.pool import Arguments, Sandbox, TaskKind

_INLINE_BYTES = 8 << 10  # reading this much takes the event loop a few milliseconds at worst
_QUICK_READING_BYTES = 1 << 20
_QUICK_BYTES = 128 << 10  # a larger request is prepared as a slow task from the start
_MEMORY_BYTES = 160 << 20
_IMAGE_BYTES = 96 << 20  # more, for a model that takes images: a large progressive JPEG is held whole
_USUAL_CONTEXT_TOKENS = 1 << 17
_BYTES_PER_FURTHER_TOKEN = 1 << 10  # that tokenizing needs, where the context is longer than usual


class Preparer:
    """Reads, renders and tokenizes one deployment's requests, in the sandbox's child processes.

    `read` works from the start. Everything else raises UnavailableError until `load` is done.
    """

    def __init__(self, settings: DeploymentSettings) -> None:
        self._settings = settings
        further_tokens = max(settings.max_model_len - _USUAL_CONTEXT_TOKENS, 0)
        image_bytes = _IMAGE_BYTES if settings.images else 0
        self._sandbox = Sandbox(_MEMORY_BYTES + image_bytes + further_tokens * _BYTES_PER_FURTHER_TOKEN)
        self._builder: PromptBuilder | None = None

    async def load(self) -> None:
        builder = await asyncio.to_thread(PromptBuilder, self._settings)
        await self._sandbox.load(functools.partial(_with_grammars, builder))
        self._builder = builder

    @property
    def builder(self) -> PromptBuilder:
        if not self._builder:
            raise UnavailableError("the cluster is still starting")
        return self._builder

    @property
    def vocabulary(self) -> Vocabulary:
        return self.builder.vocabulary

    async def read(
        self, reader: Reader[Result], content: bytes, models: list[ServedModel], tenant: str
    ) -> tuple[str, Result]:
        if len(content) <= _INLINE_BYTES:
            return reader(content, models)
        kind = TaskKind.PLAIN if len(content) <= _QUICK_READING_BYTES else TaskKind.SLOW
        return await self._sandbox.run(kind, tenant, _read, reader, content, models)

    async def prepare(self, requests: CheckedRequests, tenant: str, kv_tokens: int) -> list[PreparedPrompt]:
        kind = _kind(requests.size_bytes, TaskKind.GRAMMAR if requests.has_schemas else TaskKind.PLAIN)
        return await self._run(kind, tenant, PromptBuilder.prepare, requests.serialized, tenant, kv_tokens)

    async def tokenize(self, request: bytes, tenant: str) -> list[int]:
        return await self._run(_kind(len(request)), tenant, PromptBuilder.tokenize, request)

    async def detokenize(self, token_ids: Sequence[int], tenant: str) -> str:
        return await self._run(_kind(4 * len(token_ids)), tenant, PromptBuilder.detokenize, token_ids)

    async def echoes(self, requests: CheckedRequests, tenant: str) -> list[str]:
        if requests.is_portable:  # one text, which the fallback may be answering before there is a tokenizer
            return [requests.first().prompt]
        return await self._run(_kind(requests.size_bytes), tenant, PromptBuilder.echoes, requests.serialized)

    def close(self) -> None:
        self._sandbox.close()

    async def _run(
        self, kind: TaskKind, tenant: str, method: Callable[[PromptBuilder, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        _ = self.builder  # which raises until the sandbox has one too
        return await self._sandbox.run(kind, tenant, method, *arguments)


def _kind(size_bytes: int, quick: TaskKind = TaskKind.PLAIN) -> TaskKind:
    return quick if size_bytes <= _QUICK_BYTES else TaskKind.SLOW


def _with_grammars(builder: PromptBuilder) -> PromptBuilder:
    build_early(builder.vocabulary)
    return builder


def _read(_: object, reader: Reader[Result], content: bytes, models: list[ServedModel]) -> tuple[str, Result]:
    return reader(content, models)
