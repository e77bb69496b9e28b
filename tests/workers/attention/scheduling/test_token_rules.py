"""The masks of allowed tokens, bad words and a budget for thoughts, against rules that are written out plainly."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesaic.protos.inference_pb2 import Sampling, Tokens
from moesaic.protos.worker_pb2 import Job
from moesaic.protos.worker_pb2 import TokenRules as RulesMessage
from moesaic.workers.attention.scheduling.token_rules import AnswerRules, TokenRules

VOCAB = 11
ALL = set(range(VOCAB))
tokens = st.integers(0, 3)


def rules_of(allowed=(), bad_words=(), budget=0, **thoughts):
    rules = RulesMessage(vocab_size=VOCAB, bad_words=[Tokens(token_ids=word) for word in bad_words], **thoughts)
    return TokenRules(Job(sampling=Sampling(allowed_token_ids=allowed, thinking_token_budget=budget), rules=rules))


def may_follow(answer, output, grammar=None):
    grammar_mask = grammar and sum(1 << token for token in grammar).to_bytes(4, "little")
    bits = int.from_bytes(answer.mask(array("i", output), grammar_mask), "little")
    return {token for token in range(16) if bits >> token & 1}


@given(st.lists(tokens), st.lists(st.lists(tokens, min_size=1, max_size=3), max_size=6), st.lists(tokens, max_size=5))
def test_a_token_may_follow_if_it_is_allowed_and_completes_no_bad_word(allowed, words, output):
    banned = {token for token in ALL if any([*output, token][-len(word) :] == word for word in words)}
    answer = AnswerRules(rules_of(allowed, words))
    assert may_follow(answer, output) == (set(allowed) or ALL) - banned
    assert may_follow(answer, output, {1, 2, 9}) == ((set(allowed) or ALL) - banned) & {1, 2, 9}


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ([0, 0, 0, 0, 0], ALL),  # it never began to think
        ([5, 6, 0], ALL),
        ([5, 6, 0, 0], {7}),
        ([5, 6, 0, 0, 7], {8}),
        ([5, 6, 0, 0, 7, 8], {9}),
        ([5, 6, 0, 0, 7, 8, 9], ALL),
        ([5, 6, 0, 0, 7, 8, 9, 5, 6, 0, 0, 0], ALL),
        ([5, 6, 0, 7], ALL),  # it ended them by itself, and may go on in another way
        ([5, 6, 7, 0, 0, 0], ALL),
    ],
)
def test_thoughts_are_ended_when_their_budget_is_spent_also_by_a_worker_that_takes_over(output, expected):
    rules = rules_of(budget=2, thoughts_start=[5, 6], thoughts_end=[7, 8, 9], thoughts_end_marker=1)
    from_the_start = AnswerRules(rules)
    for length in range(len(output)):
        may_follow(from_the_start, output[:length])
    assert may_follow(from_the_start, output) == may_follow(AnswerRules(rules), output) == expected


def test_thoughts_that_the_prompt_began_end_as_soon_as_a_grammar_lets_them():
    answer = AnswerRules(rules_of(budget=0, thoughts_end=[7]))
    assert [may_follow(answer, [], {1, 2}), may_follow(answer, [1], {1, 7})] == [{1, 2}, {7}]
    assert may_follow(answer, [1, 7]) == ALL
