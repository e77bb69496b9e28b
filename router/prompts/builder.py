"""From a request to the tokens and the grammar that a worker needs. All the work that grows with a prompt is here."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from moesaic.protos.contracts.grammar_vocabulary import grammar_tokenizer
from moesaic.protos.contracts.kv_blocks import extend_block_keys
from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, Sampling
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.router.chat.answer_grammar import build_grammar, is_call_forced, needs_grammar
from moesaic.router.chat.conversation import offered_tools
from moesaic.router.chat.parser import Opening
from moesaic.router.chat.rendering import render_chat
from moesaic.router.chat.style import AnswerStyle
from moesaic.router.messages.text_limits import check_prompt_text, check_text_to_tokenize, total_limit
from moesaic.router.messages.validation import check_count, check_length, check_tokens
from moesaic.router.prompts.sampling_defaults import default_values, with_defaults
from moesaic.router.prompts.stop_scopes import StopStrings, answer_stops, plain_text_stops
from moesaic.router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    block_keys: list[bytes]
    sampling: Sampling  # with its defaults
    grammar: str
    style: AnswerStyle
    stops: StopStrings


class PromptBuilder:
    """Its methods block, and what they return is plain data."""

    def __init__(self, settings: DeploymentSettings) -> None:
        self.tokenizer = Tokenizer(settings.folder)
        self._settings = settings
        self._defaults = default_values(settings.folder, settings.sampling)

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
        if request.messages:
            return self.tokenizer.encode_chat(self._render(request, check_text_to_tokenize))
        if request.token_ids:
            return list(request.token_ids)
        check_text_to_tokenize(request.prompt, self.tokenizer.count, self._settings.max_model_len)
        return list(self.tokenizer.encode(request.prompt, add_special_tokens).ids)

    def _render(self, request: GenerateRequest, check: Callable[[str, Callable[[str], int], int], None]) -> str:
        text = render_chat(request, self.tokenizer, self._settings.chat)
        check(self.tokenizer.special.reveal(text), self.tokenizer.count, self._settings.max_model_len)
        return text

    def _prepare(
        self, request: GenerateRequest, tenant: str, kv_tokens: int, grammar: Callable[[Opening], str]
    ) -> Prompt:
        settings, tokenizer, chat = self._settings, self.tokenizer, self.tokenizer.chat
        opening = Opening.TEXT
        tokens: Sequence[int] = request.token_ids
        if request.messages:
            text = self._render(request, check_prompt_text)
            opening = Opening.after(text, chat)
            tokens = tokenizer.encode_chat(text)
        elif request.prompt:
            check_prompt_text(request.prompt, tokenizer.count, settings.max_model_len)
            tokens = tokenizer.encode(request.prompt).ids
        check_length(len(tokens), request.sampling, settings.max_model_len, "the context")
        check_length(len(tokens), request.sampling, kv_tokens, "a worker's KV cache")
        tokens = list(tokens)
        check_tokens("the prompt", tokens, settings.vocab_size)

        room = min(settings.max_model_len, kv_tokens) - len(tokens)
        sampling = with_defaults(request.sampling, room, tokenizer.eos_ids, self._defaults)
        if request.json_schema or is_call_forced(request):  # nothing but its own end may end it
            del sampling.stop[:]
            sampling.stop_token_ids[:] = tokenizer.eos_ids
        tool_names = tuple(tool.name for tool in offered_tools(request))
        style = AnswerStyle(bool(request.messages), opening, tool_names, bool(request.json_schema))
        return Prompt(
            tokens=tokens,
            block_keys=extend_block_keys([], tokens, tenant),
            sampling=sampling,
            grammar=grammar(opening) if needs_grammar(request, chat) else "",
            style=style,
            stops=self._stops(sampling.stop, style),
        )

    def _stops(self, stops: Sequence[str], style: AnswerStyle) -> StopStrings:
        is_parsed = style.new_parser(self.tokenizer.chat) is not None
        if self._settings.chat.stop_strings == "plain_text":
            return plain_text_stops(stops, self.tokenizer.chat, is_parsed)
        return answer_stops(stops, self.tokenizer, is_parsed)

    def _grammar(self, request: GenerateRequest, opening: Opening) -> str:
        try:
            tokenizer = grammar_tokenizer(self.vocabulary)
        except ValueError as error:
            raise InvalidRequestError(f"schemas and tools do not work with this model's tokenizer: {error}") from None
        return build_grammar(request, self.tokenizer.chat, opening, tokenizer)
