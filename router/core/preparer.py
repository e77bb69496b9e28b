"""Reading and preparing requests. All work whose size a client chooses goes through here, and runs in the sandbox."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from moesaic.protos.contracts.grammar_vocabulary import build_early
from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.errors import UnavailableError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.messages.checked import CheckedRequests, Rules
from moesaic.router.messages.text_limits import tokenize_limit
from moesaic.router.messages.validation import MAX_REQUEST_BYTES, check_count
from moesaic.router.prompts.builder import Prompt, PromptBuilder
from moesaic.router.prompts.schema_limits import check_schemas
from moesaic.router.sandbox.pool import Lane, Sandbox
from moesaic.router.sandbox.processes import Task
from moesaic.router.text.tokenizer import Tokenizer

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_INLINE_BYTES = 8 << 10  # reading this much takes the event loop a few milliseconds at worst
_QUICK_READING_BYTES = 1 << 20
_QUICK_BYTES = 128 << 10  # of a request to prepare
_MEMORY_BYTES = 160 << 20
_USUAL_CONTEXT_TOKENS = 1 << 17
_BYTES_PER_FURTHER_TOKEN = 1 << 10  # that tokenizing needs, where the context is longer than usual


class Preparer:
    """It can read requests from its start. All else raises UnavailableError until `load` is done."""

    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._rules = Rules(
            model=settings.deployment.name,
            vocab_size=settings.deployment.vocab_size,
            context_tokens=settings.deployment.max_model_len,
            max_prompts=settings.max_requests,
            has_default_max_tokens="max_tokens" in settings.deployment.sampling.values,
        )
        further_tokens = max(settings.deployment.max_model_len - _USUAL_CONTEXT_TOKENS, 0)
        self._sandbox = Sandbox(_MEMORY_BYTES + further_tokens * _BYTES_PER_FURTHER_TOKEN)
        self._builder: PromptBuilder | None = None

    async def load(self) -> None:
        builder = await asyncio.to_thread(PromptBuilder, self._settings.deployment)
        await self._sandbox.load(functools.partial(_with_grammars, builder))
        self._builder = builder

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded().tokenizer

    @property
    def vocabulary(self) -> Vocabulary:
        return self._loaded().vocabulary

    async def read(self, reader: Callable[[bytes, Rules], Result], content: bytes, tenant: str) -> Result:
        """`reader` parses and checks what a client sent. Its result must be cheap to unpickle."""
        if len(content) <= _INLINE_BYTES:
            return reader(content, self._rules)
        lane = Lane.PLAIN if len(content) <= _QUICK_READING_BYTES else Lane.SLOW
        result: Result = await self._sandbox.run(Task(_read, (reader, content, self._rules)), lane, tenant)
        return result

    async def prepare(self, requests: CheckedRequests, tenant: str, kv_tokens: int) -> list[Prompt]:
        lane = _lane(requests.size_bytes, Lane.GRAMMAR if requests.has_schemas else Lane.PLAIN)
        return await self._run(lane, tenant, _prepare, requests, tenant, kv_tokens)

    async def tokenize(self, request: bytes, add_special_tokens: bool, tenant: str) -> list[int]:
        most_tokens = tokenize_limit(self._settings.deployment.max_model_len)
        return await self._run(_lane(len(request)), tenant, _tokenize, request, add_special_tokens, most_tokens)

    async def detokenize(self, token_ids: Sequence[int], tenant: str) -> str:
        return await self._run(_lane(4 * len(token_ids)), tenant, _detokenize, token_ids)

    async def echoes(self, requests: CheckedRequests, tenant: str) -> list[str]:
        if requests.is_portable:  # one text, which the fallback may be answering before there is a tokenizer
            return [request.prompt for request in requests.parsed()]
        return await self._run(_lane(requests.size_bytes), tenant, _echoes, requests)

    def close(self) -> None:
        self._sandbox.close()

    def _loaded(self) -> PromptBuilder:
        if not self._builder:
            raise UnavailableError("the cluster is still starting")
        return self._builder

    async def _run(
        self,
        lane: Lane,
        tenant: str,
        function: Callable[Concatenate[PromptBuilder, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        self._loaded()
        result: Result = await self._sandbox.run(Task(functools.partial(function, **keywords), arguments), lane, tenant)
        return result


def _lane(size_bytes: int, quick: Lane = Lane.PLAIN) -> Lane:
    return quick if size_bytes <= _QUICK_BYTES else Lane.SLOW


# The functions below run in the sandbox.


def _with_grammars(builder: PromptBuilder) -> PromptBuilder:
    build_early(builder.vocabulary)
    return builder


def _read(_: object, reader: Callable[[bytes, Rules], Any], content: bytes, rules: Rules) -> Any:
    return reader(content, rules)


def _prepare(builder: PromptBuilder, checked: CheckedRequests, tenant: str, kv_tokens: int) -> list[Prompt]:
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
