"""vLLM's fields about single tokens: their ids, the prompt's log-probabilities, and their routed experts."""

import asyncio
import base64
import struct

from moesaic.protos.inference_pb2 import GenerateReply, RoutedExperts, TokenLogprob
from moesaic.router.api.openai.bodies import ReplyFormat
from moesaic.router.api.openai.json_pieces import Json, JsonArray, Pieces, label_text, slices
from moesaic.router.messages.routed_experts import routed_tokens
from moesaic.router.text.tokenizer import Tokenizer

_NPY_MAGIC = b"\x93NUMPY\x01\x00"
# The format wants a multiple of 64. As a multiple of 3 too, it can be put before data that is already in base64.
_NPY_HEADER_BYTES = 192


class TokenReport:
    """Those fields for one whole choice, or for one chunk of a stream. They are encoded as they grow.

    Each encoded field ends with a comma, so it can follow an object that was left open.
    """

    def __init__(self, tokenizer: Tokenizer, reply_format: ReplyFormat) -> None:
        self._tokenizer = tokenizer
        self._format = reply_format
        self._token_ids = JsonArray()
        self._prompt_arrays: dict[bytes, JsonArray] = {}  # by the name of the field, once it has entries
        self._experts = _ExpertsFile()

    async def add(self, reply: GenerateReply, with_prompt: bool = True) -> int:
        """Add what the reply holds, and return its size in bytes."""
        added_bytes = self._experts.add(reply.routed_experts)
        if self._format.token_ids and not self._format.only_echo:
            added_bytes += self._token_ids.extend(list(reply.token_ids))
        if with_prompt and reply.prompt_token_ids:
            added_bytes += self._prompt_array(b"prompt_token_ids").extend(reply.prompt_token_ids[:])
        if with_prompt and self._format.prompt_logprobs is not None:
            for entries in slices(reply.prompt_logprobs):
                added_bytes += self._prompt_array(b"prompt_logprobs").extend(list(map(self._scores, entries)))
                await asyncio.sleep(0)
        return added_bytes

    def prompt_fields(self) -> list[bytes]:
        return [piece for name, array in self._prompt_arrays.items() for piece in _field(name, array.encode())]

    def answer_fields(self) -> list[bytes]:
        pieces = _field(b"token_ids", self._token_ids.encode()) if self._format.token_ids else []
        return pieces + _field(b"routed_experts", self._experts.encode()) if self._format.routed_experts else pieces

    def _prompt_array(self, name: bytes) -> JsonArray:
        return self._prompt_arrays.setdefault(name, JsonArray())

    def _scores(self, entry: TokenLogprob) -> dict[int, Json] | None:
        """The prompt's own token and then the likeliest, by id. A token that is not among them has no known rank."""
        if not entry.HasField("logprob"):
            return None
        scores = {entry.token_id: self._score(entry.token_id, entry.logprob, None)}
        for rank, other in enumerate(entry.top[: self._format.prompt_logprobs], start=1):
            scores[other.token_id] = self._score(other.token_id, other.logprob, rank)
        return scores

    def _score(self, token_id: int, logprob: float, rank: int | None) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": label_text(self._tokenizer.token_label(token_id))}


class _ExpertsFile:
    """An array of routed experts as a file in NumPy's .npy format, in base64."""

    def __init__(self) -> None:
        self._shape = (0, 0, 0)
        self._encoded = Pieces()
        self._left_over = b""  # base64 takes three bytes at a time

    def add(self, experts: RoutedExperts) -> int:
        """Add the next tokens, and return their encoded size in bytes."""
        if not experts.layers:
            return 0
        self._shape = (self._shape[0] + routed_tokens(experts), experts.layers, experts.top_k)
        data = memoryview(self._left_over + experts.ids)
        end = len(data) - len(data) % 3
        text = base64.b64encode(data[:end])
        self._encoded.write(text)
        self._left_over = bytes(data[end:])
        return len(text)

    def encode(self) -> list[bytes]:
        """The file as a JSON string, or null if it has no tokens."""
        if not self._shape[0]:
            return [b"null"]
        length = _NPY_HEADER_BYTES - len(_NPY_MAGIC) - 2
        description = repr({"descr": "<u2", "fortran_order": False, "shape": self._shape}).ljust(length - 1) + "\n"
        header = _NPY_MAGIC + struct.pack("<H", length) + description.encode()
        return [b'"', base64.b64encode(header), *self._encoded.all(), base64.b64encode(self._left_over), b'"']


def _field(name: bytes, value: list[bytes]) -> list[bytes]:
    return [b'"%b":' % name, *value, b","]
