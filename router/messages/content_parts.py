"""A message's content as a list of parts, as in OpenAI's API: texts, and images that are sent inline."""

import binascii
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import Image
from moesaic.protos.wording import excerpt

# Some encoders break lines, leave the padding out, or use the alphabet for URLs.
_TO_PLAIN_BASE64 = bytes.maketrans(b"-_", b"+/"), b" \t\r\n"


def join_parts(parts: Iterable[Any], where: str) -> tuple[str, list[Image]]:
    """The content's text, and its images with their places in it. A line break joins two texts in a row.

    Errors name the content as `where`.
    """
    pieces = []
    images = []
    length = 0
    follows_text = False
    for index, part in enumerate(parts):
        match part:
            case {"type": "text", "text": str(text)}:
                pieces.append(f"\n{text}" if follows_text else text)
                length += len(pieces[-1])
                follows_text = True
            case _:
                images.append(Image(data=_image_bytes(part, f"{where}[{index}]"), position=length))
                follows_text = False
    return "".join(pieces), images


def image_part(data: bytes) -> dict[str, Any]:
    return {"type": "image", "image": data}


def from_data_url(url: str, where: str) -> bytes:
    """The bytes of a data: URL, whose MIME type is ignored. Errors name the field as `where`."""
    header, comma, text = url.strip().partition(",")
    if not header.lower().startswith("data:"):
        raise InvalidRequestError(
            f"{where} is {excerpt(url, 60)}, but no URL or path is fetched: send the image as data:image/png;base64,..."
        )
    if not (comma and header.strip().lower().endswith("base64")):
        raise InvalidRequestError(
            f"{where} must have the form data:image/png;base64,..., and begins {excerpt(url, 40)}"
        )
    return from_base64(unquote(text), where)


def from_base64(text: str, where: str) -> bytes:
    plain = text.encode(errors="replace").translate(*_TO_PLAIN_BASE64).rstrip(b"=")
    try:
        return binascii.a2b_base64(plain + b"=" * (-len(plain) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"{where} is not valid base64 ({error}), and begins {excerpt(text, 40)}") from None


def _image_bytes(part: Any, where: str) -> bytes:
    match part:
        case {"type": "image", "image": bytes() | bytearray() | memoryview() as data}:
            return bytes(data)
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return from_data_url(url, f"{where}.image_url")
        case {"type": "image"}:
            raise InvalidRequestError(
                f"{where} of type 'image' needs the bytes of an image file as its 'image'. In JSON, send"
                " {'type': 'image_url', 'image_url': {'url': 'data:image/png;base64,...'}}"
            )
        case {"type": "image_url"}:
            raise InvalidRequestError(f"{where} needs a data: URL as the 'url' of its 'image_url'")
        case {"type": "text"}:
            raise InvalidRequestError(f"{where} needs a string as its 'text'")
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    raise InvalidRequestError(
        "content parts must be {'type': 'text', 'text': ...} or {'type': 'image_url', 'image_url': {'url': ...}},"
        f" and {where}, of type '{kind!s:.80}', is neither"
    )
