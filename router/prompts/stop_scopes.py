"""Deciding where each of a request's stop strings is looked for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from moesaic.protos.contracts.settings import ChatSettings
from moesaic.protos.inference_pb2 import Sampling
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
    printed_as: Mapping[int, str]  # for str.translate, to replace the placeholders that only stop strings need
    as_given: Mapping[str, str]  # each of `in_output` that has a placeholder, as the request spells it


def spells_special_tokens(sampling: Sampling) -> bool:
    return sampling.HasField("skip_special_tokens") and not sampling.skip_special_tokens


def scope_stops(
    sampling: Sampling, tokenizer: Tokenizer, chat_format: ChatFormat, style: AnswerStyle, settings: ChatSettings
) -> StopStrings:
    stops = sampling.stop
    is_parsed = chat_format.new_parser(style) is not None
    placeholders = dict(chat_format.markers.placeholders_by_token) if is_parsed else {}
    if settings.stop_strings == "plain_text":  # they count in thoughts too, and match no special token
        return StopStrings(tuple(stops), (), placeholders, {}, {})
    printed_as: dict[int, str] = {}

    def placeholder_of(match: re.Match[str]) -> str:
        token = tokenizer.added_ids[match[0]]
        if token not in placeholders and not tokenizer.token_bytes(token) and len(printed_as) < len(_FREE_PLACEHOLDERS):
            placeholders[token] = chr(_FREE_PLACEHOLDERS[len(printed_as)])
            printed_as[ord(placeholders[token])] = match[0] if spells_special_tokens(sampling) else ""
        return placeholders.get(token, match[0])

    as_output = {stop: tokenizer.added_spelling.sub(placeholder_of, stop) for stop in stops}
    as_given = {text: stop for stop, text in as_output.items() if text != stop}
    if not is_parsed:
        return StopStrings(tuple({*stops, *as_output.values()}), (), placeholders, printed_as, as_given)
    anywhere = [text for stop, text in as_output.items() if text != stop or chat_format.stops_anywhere(stop)]
    return StopStrings(tuple(anywhere), tuple(stops), placeholders, printed_as, as_given)
