"""Deciding where each of a request's stop strings is looked for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moesaic.router.chat.formats import ChatFormat
from moesaic.router.text.tokenizer import Tokenizer

_FREE_SIGNS = range(0xD900, 0xE000)  # lone surrogates, as are the signs of a chat format's markers


@dataclass(frozen=True)
class StopStrings:
    """A stop string that spells a special token or a marker counts in all of the output. Any other counts only in the
    answer, which is the output without its thoughts and calls.
    """

    in_output: tuple[str, ...]  # with signs in place of such tokens
    in_answer: tuple[str, ...]  # empty if the output is not parsed, and so is all answer
    signs: Mapping[int, str]  # by token: what stands for it in the output
    unprinted: Mapping[int, None]  # for str.translate: the signs that only stop strings need


def plain_text_stops(stops: Sequence[str], chat: ChatFormat, is_parsed: bool) -> StopStrings:
    """They count in thoughts too, and match no special token."""
    return StopStrings(tuple(stops), (), chat.signs_by_token if is_parsed else {}, {})


def answer_stops(stops: Sequence[str], tokenizer: Tokenizer, is_parsed: bool) -> StopStrings:
    chat = tokenizer.chat
    signs = dict(chat.signs_by_token) if is_parsed else {}
    unprinted: dict[int, None] = {}

    def sign_of(match: re.Match[str]) -> str:
        token = tokenizer.added_ids[match[0]]
        if token not in signs and not tokenizer.token_bytes(token) and len(unprinted) < len(_FREE_SIGNS):
            signs[token] = chr(_FREE_SIGNS[len(unprinted)])
            unprinted[ord(signs[token])] = None
        return signs.get(token, match[0])

    signed = {stop: tokenizer.added_spelling.sub(sign_of, stop) for stop in stops}
    if not is_parsed:
        return StopStrings(tuple({*stops, *signed.values()}), (), signs, unprinted)
    marked = [own for stop, own in signed.items() if own != stop or any(marker in stop for marker in chat.markers)]
    return StopStrings(tuple(marked), tuple(stops), signs, unprinted)
