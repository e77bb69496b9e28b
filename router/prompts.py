"""From a request to the tokens and the grammar that a worker needs. All the work that grows with a prompt is here."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from moesaic.protos.blocks import extend_block_keys
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.grammars import LARGE_VOCABULARY, build_early, grammar_tokenizer
from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.protos.settings import RouterSettings
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.chat.conversation import offered_tools, template_inputs
from moesaic.router.chat.grammar import build_grammar, is_call_forced, needs_grammar
from moesaic.router.chat.harmony import HarmonyParser
from moesaic.router.chat.parser import AnswerParser, Opening, Parser
from moesaic.router.tokenizer import Tokenizer
from moesaic.router.validation import check_length, check_tokens, with_defaults

Result = TypeVar("Result")

_LARGE_BYTES = 64 << 10


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    block_keys: list[bytes]
    sampling: Sampling  # with its defaults
    grammar: str
    new_parser: Callable[[], Parser | None]  # None if the answer is all text


class Preparer:
    def __init__(self, settings: RouterSettings) -> None:
        self.tokenizer = Tokenizer(settings.folder)
        self._settings = settings
        # Each kind of slow work takes turns on a thread of its own, so that small prompts never wait behind it.
        self._threads = {kind: ThreadPoolExecutor(1, f"prepare {kind}") for kind in ("small", "large", "grammar")}
        if settings.vocab_size > LARGE_VOCABULARY:
            build_early(self.vocabulary)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary(self._settings.vocab_size)

    async def prepare(self, requests: list[GenerateRequest], tenant: str, kv_tokens: int) -> list[Prompt]:
        def prepare() -> list[Prompt]:
            grammar = functools.cache(functools.partial(self._grammar, requests[0]))  # all have the same
            return [self._prepare(request, tenant, kv_tokens, grammar) for request in requests]

        return await self._off_loop(
            sum(request.ByteSize() for request in requests), prepare, needs_grammar(requests[0], self.tokenizer.chat)
        )

    async def tokenize(self, request: GenerateRequest, add_special_tokens: bool) -> list[int]:
        def tokenize() -> list[int]:
            if request.messages:
                return list(self.tokenizer.encode(self._render(request), add_special_tokens=False).ids)
            return list(request.token_ids or self.tokenizer.encode(request.prompt, add_special_tokens).ids)

        return await self._off_loop(request.ByteSize(), tokenize)

    async def detokenize(self, token_ids: list[int]) -> str:
        check_tokens("tokens", token_ids, self._settings.vocab_size)
        return await self._off_loop(4 * len(token_ids), lambda: self.tokenizer.decode(token_ids))

    def close(self) -> None:
        for executor in self._threads.values():
            executor.shutdown(wait=False)

    async def _off_loop(self, size_bytes: int, work: Callable[[], Result], with_grammar: bool = False) -> Result:
        kind = "large" if size_bytes > _LARGE_BYTES else "grammar" if with_grammar else "small"
        return await asyncio.get_running_loop().run_in_executor(self._threads[kind], work)

    def _render(self, request: GenerateRequest) -> str:
        return self.tokenizer.render(*template_inputs(request, self.tokenizer.chat))

    def _prepare(
        self, request: GenerateRequest, tenant: str, kv_tokens: int, grammar: Callable[[Opening], str]
    ) -> Prompt:
        settings, tokenizer, chat = self._settings, self.tokenizer, self.tokenizer.chat
        opening, encoding = Opening.TEXT, None
        if request.messages:
            text = self._render(request)
            opening, encoding = Opening.after(text, chat), tokenizer.encode(text, add_special_tokens=False)
        elif request.prompt:
            encoding = tokenizer.encode(request.prompt)
        length = len(request.token_ids if encoding is None else encoding)
        check_length(length, request.sampling, settings.max_model_len, "the context")
        check_length(length, request.sampling, kv_tokens, "a worker's KV cache")
        tokens = list(request.token_ids) if encoding is None else encoding.ids
        check_tokens("the prompt", tokens, settings.vocab_size)

        with_tools = bool(offered_tools(request))

        def new_parser() -> Parser | None:
            if chat.is_harmony and request.messages:
                return HarmonyParser(chat, with_tools)
            is_plain = opening is Opening.TEXT and not with_tools
            return None if is_plain else AnswerParser(chat, opening, with_tools, bool(request.json_schema))

        sampling = with_defaults(request.sampling, min(settings.max_model_len, kv_tokens) - length, tokenizer.eos_ids)
        if request.json_schema or is_call_forced(request):  # nothing but its own end may end it
            del sampling.stop[:]
            sampling.stop_token_ids[:] = tokenizer.eos_ids
        return Prompt(
            tokens=tokens,
            block_keys=extend_block_keys([], tokens, tenant),
            sampling=sampling,
            grammar=grammar(opening) if needs_grammar(request, chat) else "",
            new_parser=new_parser,
        )

    def _grammar(self, request: GenerateRequest, opening: Opening) -> str:
        try:
            tokenizer = grammar_tokenizer(self.vocabulary)
        except ValueError as error:
            raise InvalidRequestError(f"schemas and tools do not work with this model's tokenizer: {error}") from None
        return build_grammar(request, self.tokenizer.chat, opening, tokenizer)
