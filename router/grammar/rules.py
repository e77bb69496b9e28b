"""A grammar in llguidance's Lark syntax, while it is being written."""

import functools
import random
from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from moesaic.protos.contracts.grammar_vocabulary import parser_limits

_TRIAL_TOKENS = 8


class RuleSet:
    """The rules of one grammar. It gives each definition a name, and equal definitions the same name."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._terminals: dict[str, str] = {}
        self._count = 0

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._names[body, options] = name = self.new_name()
            self.define(name + options, body)
        return self._names[body, options]

    def choice(self, options: list[str]) -> str:
        """A rule for any one of the options. A single name needs no rule of its own."""
        is_name = len(options) == 1 and options[0].isalnum()
        return options[0] if is_name else self.rule(" | ".join(dict.fromkeys(options)))

    def terminal(self, body: str) -> str:
        """A terminal is matched as one regular expression, so it can name only other terminals."""
        if body not in self._terminals:
            self._terminals[body] = name = self.new_name().upper()
            self.define(name, body)
        return self._terminals[body]

    def new_name(self) -> str:
        """A name for a rule that is used before it is defined."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def scratch(self) -> "RuleSet":
        """An empty grammar, in which a part can be tried alone."""
        return RuleSet(self._tokenizer)

    def compile_error(self, start: str) -> str:
        message = LLMatcher.validate_grammar(self.grammar(start), self._tokenizer, limits=parser_limits())
        return message.splitlines()[0].rpartition("): ")[2] if message else ""

    def trial_error(self, start: str) -> str:
        """Why the grammar fails to compile or to give a few tokens, or "". Some faults show only in a mask."""
        return _trial_error(self.grammar(start), self._tokenizer)


@functools.lru_cache(maxsize=64)  # an agent sends the same tools with every request
def _trial_error(grammar: str, tokenizer: LLTokenizer) -> str:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=parser_limits())
    chooser = random.Random(0)
    for _ in range(_TRIAL_TOKENS):
        if matcher.is_stopped():
            break
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        if matcher.is_stopped() or not len(allowed):
            break
        matcher.consume_token(int(allowed[chooser.randrange(len(allowed))]))
    reason = matcher.get_error().partition("\n")[0].rpartition("): ")[2]
    return "it leaves no way to go on, so no text matches it" if "NoExtension" in reason else reason


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def repeated(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    return f"({item})*" if not least and most is None else f"({item}){{{least},{'' if most is None else most}}}"


def digits_between(low: str, high: str, digits: str) -> str:
    """A regular expression for the numerals from `low` to `high`, which are equally long. Letters take either case."""

    def one_of(chosen: str) -> str:
        return f"[{chosen}{chosen.upper().strip('0123456789')}]"

    if not low:
        return ""
    first = digits.index(low[0])
    last = digits.index(high[0])
    width = len(low) - 1
    if first == last:
        return one_of(low[0]) + digits_between(low[1:], high[1:], digits)
    lowest = digits[0] * width
    highest = digits[-1] * width
    options = []
    if low[1:] != lowest:
        options.append(digits_between(low, low[0] + highest, digits))
        first += 1
    if high[1:] != highest:
        options.append(digits_between(high[0] + lowest, high, digits))
        last -= 1
    if first <= last:
        options.append(one_of(digits[first : last + 1]) + one_of(digits) * width)
    return f"({'|'.join(options)})"
