"""Carrying images through the chat template.

The router handles a message's content as one string. So each image is first a mark in that string, which no client can
guess. Just before the template runs, a mark becomes an image part, followed by the mark as a text part. The rendered
prompt then shows which of its placeholders stands for which image, even if messages were moved or joined.
"""

import re
from typing import Any, NamedTuple

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest
from moesaic.protos.wording import excerpt
from moesaic.router.text.special_tokens import secret_digits


class Shown(NamedTuple):
    """One image in a rendered prompt."""

    number: int  # among the request's images, from 0
    text_before: str  # since the last image's placeholder


class ImageMarks:
    """The marks of one request."""

    def __init__(self, request: GenerateRequest) -> None:
        self._code = secret_digits()
        self._mark = re.compile(f"{self._code}([0-9]{{4}})")
        self._roles: list[str] = []  # of each image's message
        self.request = GenerateRequest()  # with marks in place of its images
        self.request.CopyFrom(request)
        for message in (own for own in self.request.messages if own.images):
            content = message.content
            pieces = []
            start = 0
            for image in message.images:
                pieces += [content[start : image.position], f"{self._code}{len(self._roles):04}"]
                start = image.position
                self._roles.append(message.role)
            message.content = "".join(pieces) + content[start:]
            message.ClearField("images")

    def as_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message as the template takes it."""
        first, *rest = self._mark.split(message.get("content") or "")
        if not rest:
            return message
        parts = _text_parts(first)
        for number, text in zip(rest[::2], rest[1::2], strict=True):
            parts += [{"type": "image"}, *_text_parts(self._code + number), *_text_parts(text)]
        return message | {"content": parts}

    def split(self, rendered: str, placeholder: str) -> tuple[list[Shown], str]:
        """The images in the order in which the prompt has them, and the text after the last. Both are without marks."""
        *pieces, last = self._mark.split(rendered)
        shown = []
        closing = ""  # what the template has written after the last placeholder
        for text, number in zip(pieces[::2], pieces[1::2], strict=True):
            before, found, after = text.rpartition(placeholder)
            if found:
                shown.append(Shown(int(number), closing + before))
                closing = after
        numbers = [own.number for own in shown]
        for number, role in enumerate(self._roles):
            if numbers.count(number) != 1:
                raise InvalidRequestError(
                    f"the model's chat template does not show image {number + 1}, in a message with the role"
                    f" {excerpt(role)}, exactly once",
                    "messages",
                )
        return shown, closing + last


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []
