"""Turning a request into the tokens and the grammar that a worker needs. All work that grows with a prompt is here."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from moesaic.protos.contracts.grammar_vocabulary import grammar_tokenizer
from moesaic.protos.contracts.kv_blocks import extend_block_keys
from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.chat.answer_grammar import build_grammar, is_call_forced
from moesaic.router.chat.conversation import offered_tools
from moesaic.router.chat.format import AnswerStyle, ChatFormat, Opening
from moesaic.router.chat.parser import Parser
from moesaic.router.chat.rendering import render_chat
from moesaic.router.chat_formats import detect_format
from moesaic.router.messages.text_limits import check_prompt_text, check_text_to_tokenize, tokenize_limit, total_limit
from moesaic.router.messages.validation import MAX_REQUEST_BYTES, check_count, check_length, check_tokens
from moesaic.router.prompts.sampling_defaults import default_values, with_defaults
from moesaic.router.prompts.schema_limits import check_schemas
from moesaic.router.prompts.stop_scopes import StopStrings, scope_stops
from moesaic.router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class PreparedPrompt:
    """One prepared prompt: all that a worker needs to answer it, and that the router needs to read the answer."""

    tokens: list[int]
    block_keys: list[bytes]
    sampling: Sampling  # with its defaults
    grammar: str
    is_chat: bool
    style: AnswerStyle
    stops: StopStrings


class PromptBuilder:
    """Prepares prompts for one checkpoint. Its methods block, and they return plain data."""

    def __init__(self, settings: DeploymentSettings) -> None:
        self.tokenizer = Tokenizer(settings.folder)
        self._settings = settings
        self._chat_format = detect_format(self.tokenizer.template, self.tokenizer.added_ids)
        self._completion_format = detect_format("", {})  # a prompt that is not a chat goes through no template
        self._eos_ids = frozenset([*self.tokenizer.eos_ids, *self._chat_format.stop_token_ids])
        self._defaults = default_values(settings.folder, settings.sampling)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary(self._settings.vocab_size, self._eos_ids)

    def prepare(self, serialized: list[bytes], tenant: str, kv_tokens: int) -> list[PreparedPrompt]:
        """Prepare requests that differ only in their prompts. `kv_tokens` is the size of the largest KV cache."""
        requests = list(map(GenerateRequest.FromString, serialized))
        check_schemas(requests[0])
        grammar = functools.cache(functools.partial(self._grammar, requests[0]))
        prompts = []
        tokens = 0
        for request in requests:
            prompts.append(self._prepare(request, tenant, kv_tokens, grammar))
            tokens += len(prompts[-1].tokens)
            check_count("prompt", tokens, "tokens or more in all", total_limit(self._settings.max_model_len))
        return prompts

    def tokenize(self, serialized: bytes, add_special_tokens: bool) -> list[int]:
        request = GenerateRequest.FromString(serialized)
        check_schemas(request)
        tokens, _ = self._encode(request, check_text_to_tokenize, add_special_tokens)
        check_count("the text", len(tokens), "tokens", tokenize_limit(self._settings.max_model_len))
        return list(tokens)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        self._check_text_size(token_ids)
        return self.tokenizer.decode(token_ids)

    def echoes(self, serialized: list[bytes]) -> list[str]:
        """The text of each request's prompt."""
        requests = list(map(GenerateRequest.FromString, serialized))
        self._check_text_size(token for request in requests for token in request.token_ids)
        return [request.prompt or self.tokenizer.decode(request.token_ids) for request in requests]

    def new_parser(self, prompt: PreparedPrompt) -> Parser | None:
        """A parser for one answer to the prompt, or None if all of the answer is text. It does not block."""
        return self._format(prompt.is_chat).new_parser(prompt.style)

    def _format(self, is_chat: bool) -> ChatFormat:
        return self._chat_format if is_chat else self._completion_format

    def _check_text_size(self, token_ids: Iterable[int]) -> None:
        size_bytes = sum(len(self.tokenizer.token_label(token)) * count for token, count in Counter(token_ids).items())
        check_count("the text of the tokens", size_bytes, "bytes", MAX_REQUEST_BYTES)

    def _encode(
        self, request: GenerateRequest, check: Callable[[str, Tokenizer, int], None], add_special_tokens: bool = True
    ) -> tuple[Sequence[int], Opening]:
        """The prompt's tokens, and how its answer begins. `check` refuses a text that is too long to tokenize."""
        if request.messages:
            text = render_chat(request, self.tokenizer, self._chat_format, self._settings.chat)
            check(self.tokenizer.special.reveal(text), self.tokenizer, self._settings.max_model_len)
            return self.tokenizer.encode_chat(text), self._chat_format.opening(text)
        if request.token_ids:
            return request.token_ids, Opening.TEXT
        check(request.prompt, self.tokenizer, self._settings.max_model_len)
        return self.tokenizer.encode(request.prompt, add_special_tokens).ids, Opening.TEXT

    def _prepare(
        self, request: GenerateRequest, tenant: str, kv_tokens: int, grammar: Callable[[Opening], str]
    ) -> PreparedPrompt:
        settings = self._settings
        is_chat = bool(request.messages)
        chat_format = self._format(is_chat)
        tokens, opening = self._encode(request, check_prompt_text)
        check_length(len(tokens), request.sampling, settings.max_model_len, "the context")
        check_length(len(tokens), request.sampling, kv_tokens, "a worker's KV cache")
        tokens = list(tokens)
        check_tokens("the prompt", tokens, settings.vocab_size)

        room = min(settings.max_model_len, kv_tokens) - len(tokens)
        sampling = with_defaults(request.sampling, room, self._eos_ids, self._defaults)
        if request.json_schema or is_call_forced(request):  # a stop string or stop token would cut the JSON short
            del sampling.stop[:]
            sampling.stop_token_ids[:] = self._eos_ids
        tool_names = tuple(tool.name for tool in offered_tools(request))
        style = AnswerStyle(opening, tool_names, text_is_json=bool(request.json_schema))
        needs_grammar = request.json_schema or tool_names or chat_format.needs_grammar(request)
        return PreparedPrompt(
            tokens=tokens,
            block_keys=extend_block_keys([], tokens, tenant),
            sampling=sampling,
            grammar=grammar(opening) if needs_grammar else "",
            is_chat=is_chat,
            style=style,
            stops=scope_stops(sampling.stop, self.tokenizer, chat_format, style, settings.chat),
        )

    def _grammar(self, request: GenerateRequest, opening: Opening) -> str:
        try:
            tokenizer = grammar_tokenizer(self.vocabulary)
        except ValueError as error:
            raise InvalidRequestError(f"schemas and tools do not work with this model's tokenizer: {error}") from None
        return build_grammar(request, self._format(bool(request.messages)), opening, tokenizer)
