"""Deciding where each of a request's stop strings is looked for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moesaic.protos.contracts.settings import ChatSettings
from moesaic.router.chat.format import AnswerStyle, ChatFormat
from moesaic.router.text.tokenizer import Tokenizer

_FREE_PLACEHOLDERS = range(0xD900, 0xE000)  # lone surrogates, above those that stand for a chat format's markers


@dataclass(frozen=True)
class StopStrings:
    """A request's stop strings, sorted by where they count.

    One that spells a special token or a marker counts in all of the model's output. Any other counts only in the
    answer, which is the output without its thoughts and calls.
    """

    in_output: tuple[str, ...]  # with placeholders for such tokens
    in_answer: tuple[str, ...]  # empty if the output is not parsed, because all of it is then the answer
    placeholders: Mapping[int, str]  # by token id: the character that stands for that token in the output
    unprinted: Mapping[int, None]  # for str.translate, to remove the placeholders that only stop strings need


def scope_stops(
    stops: Sequence[str], tokenizer: Tokenizer, chat_format: ChatFormat, style: AnswerStyle, settings: ChatSettings
) -> StopStrings:
    is_parsed = chat_format.new_parser(style) is not None
    placeholders = dict(chat_format.markers.placeholders_by_token) if is_parsed else {}
    if settings.stop_strings == "plain_text":  # they count in thoughts too, and match no special token
        return StopStrings(tuple(stops), (), placeholders, {})
    unprinted: dict[int, None] = {}

    def placeholder_of(match: re.Match[str]) -> str:
        token = tokenizer.added_ids[match[0]]
        if token not in placeholders and not tokenizer.token_bytes(token) and len(unprinted) < len(_FREE_PLACEHOLDERS):
            placeholders[token] = chr(_FREE_PLACEHOLDERS[len(unprinted)])
            unprinted[ord(placeholders[token])] = None
        return placeholders.get(token, match[0])

    as_output = {stop: tokenizer.added_spelling.sub(placeholder_of, stop) for stop in stops}
    if not is_parsed:
        return StopStrings(tuple({*stops, *as_output.values()}), (), placeholders, unprinted)
    anywhere = [text for stop, text in as_output.items() if text != stop or chat_format.stops_anywhere(stop)]
    return StopStrings(tuple(anywhere), tuple(stops), placeholders, unprinted)
