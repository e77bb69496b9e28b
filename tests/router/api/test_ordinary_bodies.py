"""Fields that real clients send, and what they expect to find in replies."""

import itertools
import json

import openai
import pytest

from moesaic.router.client import InvalidRequestError
from tests.support.scripted import MODEL, ScriptedCluster
from tests.support.tokenizers import BOS, byte_level, ids, sentencepiece, write_tokenizer

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ScriptedCluster(write_tokenizer(tmp_path_factory.mktemp("bodies"), byte_level()), context=64) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    cluster.script.tokens = []
    return cluster.openai()


@pytest.mark.parametrize(
    "field", [{"top_p": 0}, {"prompt_cache_options": {"ttl": "30m"}}, {"bad_words": []}, {"vllm_xargs": {}}], ids=str
)
def test_a_field_that_asks_for_nothing_unusual_is_accepted(client, field):
    reply = client.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=2, extra_body=field)
    assert reply.usage.completion_tokens == 2


@pytest.mark.parametrize(("name", "value"), [("documents", [{"text": "a"}]), ("web_search_options", {})])
def test_an_unsupported_field_that_asks_for_something_is_refused(client, name, value):
    with pytest.raises(openai.BadRequestError, match=f"'{name}' is not supported"):
        client.chat.completions.create(model=MODEL, messages=HELLO, extra_body={name: value})


@pytest.mark.parametrize("content", ["a" * 100, "a" * 1_000_000], ids=["just", "far"])
def test_an_overflow_of_the_context_has_the_code_and_the_words_that_libraries_look_for(cluster, client, content):
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 64 tokens") as refusal:
        client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": content}])
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(InvalidRequestError, match="This model's maximum context length is 64 tokens"):
        cluster.client.generate(content)


def test_a_message_has_a_refusal_field(client):
    reply = client.chat.completions.with_raw_response.create(model=MODEL, messages=HELLO, max_tokens=1)
    assert json.loads(reply.text)["choices"][0]["message"]["refusal"] is None


def test_a_special_token_takes_no_room_in_text_offset(cluster, client):
    cluster.script.tokens = [*ids("a"), BOS, *ids("bc")]
    options = {"model": MODEL, "prompt": "x", "max_tokens": 4, "logprobs": 0}
    [choice] = client.completions.create(**options).choices
    assert (choice.text, choice.logprobs.text_offset) == ("abc", [0, 1, 1, 2])
    chunks = client.completions.create(**options, stream=True)
    assert [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset] == [0, 1, 1, 2]


def test_text_offset_stays_within_a_text_that_a_stop_string_ends(cluster, client):
    cluster.script.tokens = ids("abcde")
    [choice] = client.completions.create(model=MODEL, prompt="x", logprobs=0, stop="cde").choices
    assert (choice.text, choice.logprobs.text_offset) == ("ab", [0, 1, 2, 2, 2])
    chunks = client.completions.create(model=MODEL, prompt="x", logprobs=0, stop="cde", stream=True)
    scores = [chunk.choices[0].logprobs for chunk in chunks]
    pairs = [pair for one in scores for pair in zip(one.tokens, one.text_offset, strict=True)]
    assert pairs == list(zip("abcde", [0, 1, 2, 2, 2], strict=True))


def test_offsets_in_an_echo_skip_what_the_tokenizer_added(tmp_path):
    from moesaic.router.api.openai.offsets import TextOffsets
    from moesaic.router.text.tokenizer import Tokenizer

    tokenizer, text = Tokenizer(write_tokenizer(tmp_path, sentencepiece())), "é b"
    offsets = TextOffsets(tokenizer, text.encode(), len(text))
    offsets.add_prompt(tokenizer.encode(text).ids)  # BOS, a space that is not in the text, and é in two bytes
    assert offsets.take(is_last=True) == [0, 0, 0, 1, 1, 2]


def test_a_whole_reply_and_a_stream_carry_the_same_scores(client):
    options = {"model": MODEL, "messages": HELLO, "max_tokens": 30, "logprobs": True, "top_logprobs": 3, "n": 2}
    whole = client.chat.completions.create(**options).choices
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]
    for choice in whole:
        streamed = itertools.chain.from_iterable(one.logprobs.content for one in chunks if one.index == choice.index)
        assert len(choice.logprobs.content) == 30
        assert choice.logprobs.content == list(streamed)
