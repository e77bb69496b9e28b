"""Reading and preparing requests. All work whose size a client chooses goes through here, and runs in the sandbox."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from moesaic.protos.contracts.grammar_vocabulary import build_early
from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.protos.errors import UnavailableError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.messages.checked import CheckedRequests, Reader
from moesaic.router.messages.served_models import ServedModels
from moesaic.router.messages.text_limits import tokenize_limit
from moesaic.router.messages.validation import MAX_REQUEST_BYTES, check_count
from moesaic.router.prompts.builder import PreparedPrompt, PromptBuilder
from moesaic.router.prompts.schema_limits import check_schemas
from moesaic.router.sandbox.pool import Sandbox, TaskKind
from moesaic.router.sandbox.processes import Task
from moesaic.router.text.tokenizer import Tokenizer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_INLINE_BYTES = 8 << 10  # reading this much takes the event loop a few milliseconds at worst
_QUICK_READING_BYTES = 1 << 20
_QUICK_BYTES = 128 << 10  # a larger request is prepared as a slow task from the start
_MEMORY_BYTES = 160 << 20
_USUAL_CONTEXT_TOKENS = 1 << 17
_BYTES_PER_FURTHER_TOKEN = 1 << 10  # that tokenizing needs, where the context is longer than usual


class Preparer:
    """Reads, renders and tokenizes one deployment's requests, in the sandbox's child processes.

    `read` works from the start. Everything else raises UnavailableError until `load` is done.
    """

    def __init__(self, settings: DeploymentSettings) -> None:
        self._settings = settings
        further_tokens = max(settings.max_model_len - _USUAL_CONTEXT_TOKENS, 0)
        self._sandbox = Sandbox(_MEMORY_BYTES + further_tokens * _BYTES_PER_FURTHER_TOKEN)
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
        self, reader: Reader[Result], content: bytes, models: ServedModels, tenant: str
    ) -> tuple[str, Result]:
        """Run `reader` on what a client sent. This needs no tokenizer."""
        if len(content) <= _INLINE_BYTES:
            return reader(content, models)
        kind = TaskKind.PLAIN if len(content) <= _QUICK_READING_BYTES else TaskKind.SLOW
        result: tuple[str, Result] = await self._sandbox.run(Task(_read, (reader, content, models)), kind, tenant)
        return result

    async def prepare(self, requests: CheckedRequests, tenant: str, kv_tokens: int) -> list[PreparedPrompt]:
        kind = _kind(requests.size_bytes, TaskKind.GRAMMAR if requests.has_schemas else TaskKind.PLAIN)
        return await self._run(kind, tenant, _prepare, requests, tenant, kv_tokens)

    async def tokenize(self, request: bytes, add_special_tokens: bool, tenant: str) -> list[int]:
        most_tokens = tokenize_limit(self._settings.max_model_len)
        return await self._run(_kind(len(request)), tenant, _tokenize, request, add_special_tokens, most_tokens)

    async def detokenize(self, token_ids: Sequence[int], tenant: str) -> str:
        return await self._run(_kind(4 * len(token_ids)), tenant, _detokenize, token_ids)

    async def echoes(self, requests: CheckedRequests, tenant: str) -> list[str]:
        if requests.is_portable:  # one text, which the fallback may be answering before there is a tokenizer
            return [request.prompt for request in requests.parsed()]
        return await self._run(_kind(requests.size_bytes), tenant, _echoes, requests)

    def close(self) -> None:
        self._sandbox.close()

    async def _run(
        self,
        kind: TaskKind,
        tenant: str,
        function: Callable[Concatenate[PromptBuilder, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        _ = self.builder  # which raises until the sandbox has one too
        result: Result = await self._sandbox.run(Task(functools.partial(function, **keywords), arguments), kind, tenant)
        return result


def _kind(size_bytes: int, quick: TaskKind = TaskKind.PLAIN) -> TaskKind:
    return quick if size_bytes <= _QUICK_BYTES else TaskKind.SLOW


# The functions below run in the sandbox.


def _with_grammars(builder: PromptBuilder) -> PromptBuilder:
    build_early(builder.vocabulary)
    return builder


def _read(_: object, reader: Reader[Any], content: bytes, models: ServedModels) -> Any:
    return reader(content, models)


def _prepare(builder: PromptBuilder, checked: CheckedRequests, tenant: str, kv_tokens: int) -> list[PreparedPrompt]:
    requests = list(checked.parsed())
    check_schemas(requests[0])
    return builder.prepare(requests, tenant, kv_tokens)


def _tokenize(builder: PromptBuilder, serialized: bytes, add_special_tokens: bool, most_tokens: int) -> list[int]:
    request = GenerateRequest.FromString(serialized)
    check_schemas(request)
    tokens = builder.tokenize(request, add_special_tokens)
    check_count("the text", len(tokens), "tokens", most_tokens)
    return tokens


def _detokenize(builder: PromptBuilder, token_ids: Sequence[int]) -> str:
    _check_text_size(builder.tokenizer, token_ids)
    return builder.tokenizer.decode(token_ids)


def _echoes(builder: PromptBuilder, checked: CheckedRequests) -> list[str]:
    requests = list(checked.parsed())
    _check_text_size(builder.tokenizer, (token for request in requests for token in request.token_ids))
    return [request.prompt or builder.tokenizer.decode(request.token_ids) for request in requests]


def _check_text_size(tokenizer: Tokenizer, token_ids: Iterable[int]) -> None:
    size_bytes = sum(len(tokenizer.token_label(token)) * count for token, count in Counter(token_ids).items())
    check_count("the text of the tokens", size_bytes, "bytes", MAX_REQUEST_BYTES)
