"""Turning a rendered prompt with images into tokens. It decodes the images, so it runs in the sandbox."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from moesaic.protos.contracts.image_files import checked_size, count_pixels
from moesaic.protos.contracts.images import MAX_IMAGE_TOKENS, ImageSettings
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.worker_pb2 import PromptImage
from moesaic.router.images.marks import ImageMarks
from moesaic.router.images.placeholders import Placeholders, placeholders_for
from moesaic.router.messages.validation import check_count
from moesaic.router.text.tokenizer import Tokenizer

MAX_REQUEST_PIXELS = 200_000_000


@dataclass(frozen=True)
class _Placed:
    """One image in a prompt's text."""

    data: bytes
    placeholders: Placeholders
    skipped: int  # placeholders since the last image that stand for none, as a client may write with `control`


@dataclass(frozen=True)
class ImageText:
    """A prompt's text with one placeholder for each run of them."""

    text: str
    token_id: int
    images: list[_Placed]

    def expand(self, tokens: Sequence[int]) -> tuple[list[int], list[PromptImage]]:
        """From the text's tokens, those of the whole prompt, and where its images are among them."""
        places = (place for place, token in enumerate(tokens) if token == self.token_id)
        expanded: list[int] = []
        images = []
        taken = 0  # of `tokens`
        for own in self.images:
            _, runs, run_tokens, columns = own.placeholders
            digest = hashlib.sha256(own.data).digest()
            images.append(PromptImage(data=own.data, digest=digest, run_tokens=run_tokens, columns=columns))
            for place in [next(places) for _ in range(own.skipped + runs)][own.skipped :]:
                expanded += tokens[taken:place]
                images[-1].run_starts.append(len(expanded))
                expanded += [self.token_id] * run_tokens
                taken = place + 1
        return [*expanded, *tokens[taken:]], images


class ImageExpander:
    """Gives images their placeholders, for one checkpoint."""

    def __init__(self, settings: ImageSettings, tokenizer: Tokenizer) -> None:
        self._token_id = settings.token_id
        spellings = {token_id: spelling for spelling, token_id in tokenizer.added_ids.items()}
        self._placeholder = spellings.get(settings.token_id, "")
        self._placeholders_for = placeholders_for(settings, self._placeholder)

    def write(self, rendered: str, marks: ImageMarks, files: Sequence[bytes]) -> ImageText:
        """Check the request's image `files`, and put their placeholders into the text that has their marks."""
        if not self._placeholder:
            raise InvalidRequestError(f"this model takes no images: its tokenizer lacks token {self._token_id}")
        shown, rest = marks.split(rendered, self._placeholder)
        placeholders = self._measure(files)
        text = "".join(own.text_before + placeholders[own.number].text for own in shown) + rest
        images = [
            _Placed(files[own.number], placeholders[own.number], own.text_before.count(self._placeholder))
            for own in shown
        ]
        return ImageText(text, self._token_id, images)

    def _measure(self, files: Sequence[bytes]) -> list[Placeholders]:
        """Each image's placeholders. All headers are checked before any image is decoded."""
        names = [f"image {number + 1}" for number in range(len(files))]
        check_count("messages", sum(map(count_pixels, files, names)), "pixels in its images", MAX_REQUEST_PIXELS)
        placeholders = [self._placeholders_for(*size) for size in map(checked_size, files, names)]
        tokens = sum(own.runs * own.run_tokens for own in placeholders)
        check_count("messages", tokens, "tokens for its images", MAX_IMAGE_TOKENS)
        return placeholders
