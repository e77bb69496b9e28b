"""From a request to the tokens and the grammar that a worker needs. All the work that grows with a prompt is here."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from moesaic.protos.blocks import extend_block_keys
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.grammars import grammar_tokenizer
from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.protos.settings import RouterSettings
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.chat.conversation import offered_tools, template_inputs
from moesaic.router.chat.grammar import build_grammar, is_call_forced, needs_grammar
from moesaic.router.chat.parser import Opening
from moesaic.router.chat.style import AnswerStyle
from moesaic.router.defaults import with_defaults
from moesaic.router.limits.lengths import check_prompt_text, check_text_to_tokenize, total_limit
from moesaic.router.tokenizer import Tokenizer
from moesaic.router.validation import check_count, check_length, check_tokens


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    block_keys: list[bytes]
    sampling: Sampling  # with its defaults
    grammar: str
    style: AnswerStyle


class PromptBuilder:
    """Its methods block, and what they return is plain data."""

    def __init__(self, settings: RouterSettings) -> None:
        self.tokenizer = Tokenizer(settings.folder)
        self._settings = settings

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return self.tokenizer.vocabulary(self._settings.vocab_size)

    def prepare(self, requests: list[GenerateRequest], tenant: str, kv_tokens: int) -> list[Prompt]:
        """The requests differ only in their prompts."""
        grammar = functools.cache(functools.partial(self._grammar, requests[0]))
        prompts, tokens = [], 0
        for request in requests:
            prompts.append(self._prepare(request, tenant, kv_tokens, grammar))
            tokens += len(prompts[-1].tokens)
            check_count("prompt", tokens, "tokens or more in all", total_limit(self._settings.max_model_len))
        return prompts

    def tokenize(self, request: GenerateRequest, add_special_tokens: bool) -> list[int]:
        if request.token_ids and not request.messages:
            return list(request.token_ids)
        text = self._render(request) if request.messages else request.prompt
        check_text_to_tokenize(text, self.tokenizer.count, self._settings.max_model_len)
        return list(self.tokenizer.encode(text, add_special_tokens and not request.messages).ids)

    def _render(self, request: GenerateRequest) -> str:
        return self.tokenizer.render(*template_inputs(request, self.tokenizer.chat))

    def _prepare(
        self, request: GenerateRequest, tenant: str, kv_tokens: int, grammar: Callable[[Opening], str]
    ) -> Prompt:
        settings, tokenizer, chat = self._settings, self.tokenizer, self.tokenizer.chat
        opening, encoding = Opening.TEXT, None
        if request.messages:
            text = self._render(request)
            check_prompt_text(text, tokenizer.count, settings.max_model_len)
            opening, encoding = Opening.after(text, chat), tokenizer.encode(text, add_special_tokens=False)
        elif request.prompt:
            check_prompt_text(request.prompt, tokenizer.count, settings.max_model_len)
            encoding = tokenizer.encode(request.prompt)
        length = len(request.token_ids if encoding is None else encoding)
        check_length(length, request.sampling, settings.max_model_len, "the context")
        check_length(length, request.sampling, kv_tokens, "a worker's KV cache")
        tokens = list(request.token_ids) if encoding is None else encoding.ids
        check_tokens("the prompt", tokens, settings.vocab_size)

        sampling = with_defaults(request.sampling, min(settings.max_model_len, kv_tokens) - length, tokenizer.eos_ids)
        if request.json_schema or is_call_forced(request):  # nothing but its own end may end it
            del sampling.stop[:]
            sampling.stop_token_ids[:] = tokenizer.eos_ids
        return Prompt(
            tokens=tokens,
            block_keys=extend_block_keys([], tokens, tenant),
            sampling=sampling,
            grammar=grammar(opening) if needs_grammar(request, chat) else "",
            style=AnswerStyle(bool(request.messages), opening, bool(offered_tools(request)), bool(request.json_schema)),
        )

    def _grammar(self, request: GenerateRequest, opening: Opening) -> str:
        try:
            tokenizer = grammar_tokenizer(self.vocabulary)
        except ValueError as error:
            raise InvalidRequestError(f"schemas and tools do not work with this model's tokenizer: {error}") from None
        return build_grammar(request, self.tokenizer.chat, opening, tokenizer)
