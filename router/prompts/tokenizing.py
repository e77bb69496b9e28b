"""Turning a request's text, token ids or conversation into the tokens that the model sees."""

import datetime
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.worker_pb2 import PromptImage
from moesaic.router.chat.format import ChatFormat, Opening
from moesaic.router.chat.rendering import render_chat
from moesaic.router.images.expansion import ImageExpander
from moesaic.router.images.marks import ImageMarks
from moesaic.router.messages.text_limits import check_text_to_tokenize
from moesaic.router.messages.validation import image_files
from moesaic.router.prompts.continuation import answer_opening
from moesaic.router.text.tokenizer import Tokenizer

_TextCheck: TypeAlias = Callable[[str, Tokenizer, int], None]


class Encoded(NamedTuple):
    """A prompt as tokens."""

    tokens: Sequence[int]
    opening: Opening = Opening.TEXT  # how its answer begins
    images: Sequence[PromptImage] = ()


class PromptTokenizer:
    """Renders, tokenizes and truncates prompts for one checkpoint."""

    def __init__(self, settings: DeploymentSettings, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._chat_format = chat_format
        self._images = ImageExpander(settings.images, tokenizer) if settings.images else None

    def encode(self, request: GenerateRequest, check: _TextCheck, now: datetime.datetime | None = None) -> Encoded:
        """The request's prompt as tokens. `check` refuses a text that is too long to tokenize."""
        if request.truncate_prompt_tokens:
            check = check_text_to_tokenize  # only what is kept must fit the context
        if files := image_files(request):
            return self._encode_with_images(request, files, check, now)
        opening = Opening.TEXT
        tokens: Sequence[int] = request.token_ids
        if request.messages:
            text = render_chat(request, self._tokenizer, self._chat_format, self._settings.chat, now)
            tokens, opening, _ = self._encode_chat(request, text, check)
        elif not tokens:
            check(request.prompt, self._tokenizer, self._settings.max_model_len)
            add_special_tokens = request.add_special_tokens or not request.HasField("add_special_tokens")
            tokens = self._tokenizer.encode(request.prompt, add_special_tokens).ids
        if request.truncate_prompt_tokens:
            tokens = tokens[max(len(tokens) - self._kept_tokens(request), 0) :]
        return Encoded(tokens, opening)

    def kept_prompt(self, request: GenerateRequest) -> str | Sequence[int]:
        """The prompt as it was given, or the tokens that are left of it if it is truncated."""
        if request.truncate_prompt_tokens:
            tokens = self.encode(request, check_text_to_tokenize).tokens
            if len(tokens) == self._kept_tokens(request):
                return tokens
        return request.prompt or request.token_ids

    def _kept_tokens(self, request: GenerateRequest) -> int:
        if request.truncate_prompt_tokens > 0:
            return request.truncate_prompt_tokens
        answer_tokens = request.sampling.max_tokens or request.sampling.min_tokens or 1
        return max(self._settings.max_model_len - answer_tokens, 1)

    def _encode_chat(self, request: GenerateRequest, text: str, check: _TextCheck) -> Encoded:
        check(self._tokenizer.special.reveal(text), self._tokenizer, self._settings.max_model_len)
        tokens = self._tokenizer.encode_chat(text)
        if request.add_special_tokens:
            tokens = self._tokenizer.with_special_tokens(tokens)
        return Encoded(tokens, answer_opening(request, text, self._chat_format))

    def _encode_with_images(
        self, request: GenerateRequest, files: list[bytes], check: _TextCheck, now: datetime.datetime | None
    ) -> Encoded:
        if not self._images:
            raise InvalidRequestError(f"this model takes no images: {self._settings.why_no_images}", "messages")
        marks = ImageMarks(request)
        rendered = render_chat(
            marks.request, self._tokenizer, self._chat_format, self._settings.chat, now, marks.as_parts
        )
        written = self._images.write(rendered, marks, files)
        short = self._encode_chat(request, written.text, check)
        tokens, images = written.expand(short.tokens)
        return Encoded(tokens, short.opening, images)
