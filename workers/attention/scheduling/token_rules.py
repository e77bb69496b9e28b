"""The rules of a request that forbid or force a token: allowed tokens, bad words, and a budget for thoughts.

They depend on the output alone, so another worker that takes a sequence over applies them in the same way. A set of
tokens is an integer with a bit for each.
"""

import copy
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence

from moesaic.protos.worker_pb2 import Job


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


class TokenRules:
    """A request's rules as tables, which all the answers to its prompt share."""

    def __init__(self, job: Job) -> None:
        rules = job.rules
        self.mask_bytes = -(-rules.vocab_size // 8)
        self.budget = job.sampling.thinking_token_budget
        self.thoughts_start = array("i", rules.thoughts_start)
        self.thoughts_end = array("i", rules.thoughts_end)
        self.thoughts_left = self.thoughts_end[: rules.thoughts_end_marker or None]
        words = [array("i", word.token_ids) for word in rules.bad_words]
        allowed = self._bits(job.sampling.allowed_token_ids) or (1 << rules.vocab_size) - 1
        self._allowed = allowed & ~self._bits(word[0] for word in words if len(word) == 1)
        self._words: defaultdict[int, list[array[int]]] = defaultdict(list)  # by their last token but one
        for word in words:
            if len(word) > 1:
                self._words[word[-2]].append(word)

    def allowed_after(self, output: "array[int]") -> int:
        words = self._words.get(output[-1], ()) if output else ()
        banned = [word[-1] for word in words if output[1 - len(word) :] == word[:-1]]
        return self._allowed & ~self._bits(banned) if banned else self._allowed

    def _bits(self, tokens: Iterable[int]) -> int:
        bits = bytearray(self.mask_bytes)
        for token in tokens:
            bits[token // 8] |= 1 << token % 8
        return int.from_bytes(bits, "little")


class AnswerRules:
    """The rules for one answer, and how far its thoughts have come."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._read = 0  # tokens of the output
        self._began_at: int | None = None if rules.thoughts_start else 0
        self._have_ended = not rules.thoughts_end

    def mask(self, output: "array[int]", grammar_mask: bytes | None) -> bytes:
        """The next token's mask, within the grammar's. Thoughts go on for as long as the grammar cannot end them."""
        possible = int.from_bytes(grammar_mask, "little") if grammar_mask else -1
        forced = self._forced(output)
        is_forced = forced is not None and possible >> forced & 1
        bits = 1 << forced if forced is not None and is_forced else self._rules.allowed_after(output) & possible
        return bits.to_bytes(self._rules.mask_bytes, "little")

    def masks_after(
        self, output: "array[int]", draft: Sequence[int], grammar_masks: Sequence[bytes]
    ) -> tuple[bytes, ...]:
        """The mask that would follow each drafted token. `grammar_masks` has one for each, or none."""
        rules = copy.copy(self)
        supposed = output[:]
        masks = []
        for index, token in enumerate(draft):
            supposed.append(token)
            masks.append(rules.mask(supposed, grammar_masks[index] if grammar_masks else None))
        return tuple(masks)

    def _forced(self, output: "array[int]") -> int | None:
        rules = self._rules
        while self._read < len(output) and not self._have_ended:
            self._read += 1
            if self._began_at is None:
                self._began_at = self._read if self._has_just_read(output, rules.thoughts_start) else None
            elif self._read - self._began_at - len(rules.thoughts_left) < rules.budget:
                self._have_ended = self._has_just_read(output, rules.thoughts_left)
            else:
                self._have_ended = self._has_just_read(output, rules.thoughts_end)
        if self._have_ended or self._began_at is None or len(output) - self._began_at < rules.budget:
            return None
        end = rules.thoughts_end
        return end[max(length for length in range(len(end)) if self._has_just_read(output, end[:length]))]

    def _has_just_read(self, output: "array[int]", tokens: "array[int]") -> bool:
        return output[max(self._read - len(tokens), 0) : self._read] == tokens
