"""Compiling grammars and computing their masks, away from the step and from the threads that talk to routers."""

import functools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from moesaic.protos.contracts.grammar_vocabulary import grammar_tokenizer, parser_limits
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.worker_pb2 import Vocabulary
from moesaic.workers.attention.grammars.threads import GrammarThreads
from moesaic.workers.attention.scheduling.token_rules import allows

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT = 32  # an agent sends the same tools with every request
_QUICK_S = 0.01  # a step waits briefly for the next mask of a sequence whose last one took less
_SLOW_S = 0.1  # after a mask that took more, a sequence queues with the other slow ones


class Grammars:
    """One router's compiled grammars."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._compile = functools.lru_cache(_KEPT)(functools.partial(_compile, vocabulary))

    def start(self, grammar: str) -> "LLMatcher":
        return self._compile(grammar).deep_copy()


class Constraint:
    """One sequence's state in its grammar. Its methods return at once.

    `start` and `advance` each lead to one call of `on_result`, on another thread, with an error or with masks: the
    next token's, and then the one after each drafted token, as far as the grammar allows the draft. A mask has a bit
    for each token, lowest first, that says whether the token may come next.
    """

    def __init__(
        self, threads: GrammarThreads, request: Hashable, on_result: Callable[[list[bytes] | InvalidRequestError], None]
    ) -> None:
        self._threads = threads
        self._request = request
        self._on_result: Callable[[list[bytes] | InvalidRequestError], None] | None = on_result
        self._matcher: LLMatcher
        self._last_mask_s = 0.0

    @property
    def is_quick(self) -> bool:
        return self._last_mask_s < _QUICK_S

    def start(self, grammars: Grammars, grammar: str, output: Iterable[int]) -> None:
        def compile_grammar() -> None:
            self._matcher = grammars.start(grammar)
            self.advance(output)

        self._threads.compiling.submit(grammar, lambda: self._attempt(compile_grammar))

    def advance(self, tokens: Iterable[int], draft: Sequence[int] = ()) -> None:
        pool = self._threads.slow_masks if self._last_mask_s > _SLOW_S else self._threads.usual_masks
        pool.submit(self._request, lambda: self._attempt(lambda: self._compute_mask(iter(tokens), draft)))

    def cancel(self) -> None:
        """Start no more work for this sequence. A call into llguidance that has begun runs to its end."""
        self._on_result = None

    def _compute_mask(self, tokens: Iterator[int], draft: Sequence[int]) -> None:
        started_s = time.thread_time()
        for token in tokens:
            if not self._on_result:
                return
            self._matcher.consume_token(token)
            if (spent_s := time.thread_time() - started_s) > _SLOW_S:  # a resumed output may be long, so it takes turns
                self._last_mask_s = spent_s
                self.advance(tokens)
                return
        mask = self._matcher.compute_bitmask()
        self._last_mask_s = time.thread_time() - started_s
        if self._matcher.is_error():
            self._report(unenforceable(self._matcher.get_error()))
        else:
            self._report(self._look_ahead([mask], draft, started_s))

    def _look_ahead(self, masks: list[bytes], draft: Sequence[int], started_s: float) -> list[bytes]:
        """Add the mask after each drafted token that the grammar allows, stopping in time for the next step."""
        matcher = None
        for token in draft:
            if not allows(masks[-1], token) or time.thread_time() - started_s > _QUICK_S:
                break
            matcher = matcher or self._matcher.deep_copy()
            matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            masks.append(mask)
        return masks

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            if self._on_result:
                work()
        except BaseException as error:  # a panic in Rust is no Exception
            self._report(unenforceable(str(error)))

    def _report(self, result: list[bytes] | InvalidRequestError) -> None:
        if on_result := self._on_result:
            on_result(result)


def unenforceable(reason: str) -> InvalidRequestError:
    first_line = reason.partition("\n")[0]
    return InvalidRequestError(f"the schema could not be enforced: {first_line:.200}")


def _compile(vocabulary: Vocabulary, grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher

    return LLMatcher(grammar_tokenizer(vocabulary), grammar, log_level=0, limits=parser_limits())
