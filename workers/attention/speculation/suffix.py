"""Drafts from a sequence's own text: if its last tokens have come before, what followed them may follow again."""

import bisect
import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import StepOutput, StepPlan

_TOKEN_BYTES = 4
# Matches are told apart by these least lengths. Each kind begins with this chance that the next token repeats too.
_MATCH_LENGTHS = (2, 3, 4, 6, 10, 20)
_FIRST_CHANCES = (0.25, 0.4, 0.55, 0.7, 0.82, 0.92)
_FIRST_WEIGHT = 4  # a first chance counts as this many guesses
_DECAY = 0.95  # of a sequence's record with each further guess, since an answer may turn from quoting to prose
_LEAST_CHANCE = 0.05
_SEARCHED_TOKENS = 1 << 17
_SEARCH_SHARE = 0.01  # of the steps' time, at most. A search reads the whole text, and a match that holds needs none.
_MOST_SAVED_S = 0.002


class _Text:
    """One sequence's tokens, the earlier place that their end repeats, and how often such guesses were right."""

    def __init__(self, sequence: Sequence) -> None:
        self.octets = bytearray(sequence.tokens(0, sequence.length))
        self.source = 0  # the position of the token that is guessed to come next
        self.matched = 0  # how many tokens before it are equal to the last ones
        self._right = [0.0] * len(_MATCH_LENGTHS)
        self._guesses = [0.0] * len(_MATCH_LENGTHS)

    def catch_up(self, sequence: Sequence) -> None:
        """Append the sequence's new tokens, and check the guess for each, whether or not it was drafted."""
        new = sequence.tokens(len(self.octets) // _TOKEN_BYTES, sequence.length).tobytes()
        for start in range(0, len(new), _TOKEN_BYTES):
            token = new[start : start + _TOKEN_BYTES]
            if self.matched:
                is_right = self.octets.startswith(token, self.source * _TOKEN_BYTES)
                kind = _kind_of(self.matched)
                self._right[kind] = _DECAY * self._right[kind] + (1 if is_right else 0)
                self._guesses[kind] = _DECAY * self._guesses[kind] + 1
                self.source += 1
                self.matched = self.matched + 1 if is_right else 0
            self.octets += token

    def search(self) -> None:
        """Find the longest match, and of those the latest."""
        octets = self.octets
        first = max(len(octets) - _SEARCHED_TOKENS * _TOKEN_BYTES, 0)
        end = len(octets) - _TOKEN_BYTES
        while self.matched < _MATCH_LENGTHS[-1]:
            length = max(self.matched + 1, _MATCH_LENGTHS[0])
            found = octets.rfind(octets[-length * _TOKEN_BYTES :], first, end)
            if found < 0:
                return
            end = found + length * _TOKEN_BYTES
            if found % _TOKEN_BYTES:
                end -= 1
            else:
                self.source = end // _TOKEN_BYTES
                self.matched = length

    def chance(self, matched: int) -> float:
        kind = _kind_of(matched)
        return (self._right[kind] + _FIRST_WEIGHT * _FIRST_CHANCES[kind]) / (self._guesses[kind] + _FIRST_WEIGHT)


def _kind_of(matched: int) -> int:
    return bisect.bisect_right(_MATCH_LENGTHS, matched) - 1


class SuffixDrafter:
    """A `Drafter` that needs no weights. It never reads another sequence's text."""

    name = "suffix"
    runs_model = False
    pass_s = 0.0

    def __init__(self, limits_searches: bool = True) -> None:
        self._texts: WeakKeyDictionary[Sequence, _Text] = WeakKeyDictionary()
        self._limits_searches = limits_searches
        self._search_s = _MOST_SAVED_S  # what searches may still take

    def follow(self, plan: StepPlan, outputs: StepOutput, step_s: float) -> None:
        self._search_s = min(self._search_s, _MOST_SAVED_S) + _SEARCH_SHARE * step_s

    def chances(self, sequence: Sequence, most_tokens: int) -> list[float]:
        text = self._texts.get(sequence) or self._texts.setdefault(sequence, _Text(sequence))
        text.catch_up(sequence)
        if text.matched < _MATCH_LENGTHS[-1] and (self._search_s > 0 or not self._limits_searches):
            started_s = time.thread_time()
            text.search()
            self._search_s -= time.thread_time() - started_s
        chances: list[float] = []
        chance = 1.0
        for matched in range(text.matched, text.matched + most_tokens) if text.matched else ():
            if (chance := chance * text.chance(matched)) < _LEAST_CHANCE:
                break
            chances.append(chance)
        return chances

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, length in lengths.items():
            source = self._texts[sequence].source
            tokens = sequence.tokens(source, min(source + length, sequence.length))
            drafts[sequence] = [tokens[index % len(tokens)] for index in range(length)]  # a loop goes on
        return drafts
