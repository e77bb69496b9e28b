"""vLLM's fields that reach the workers, on a tiny real model."""

import base64
import io
import json
import re

import numpy as np
import openai
import pytest

from moesaic.router.client import InvalidRequestError
from moesaic.router.messages.join_replies import join_replies
from tests.support.chats import HELLO, TOOLS
from tests.support.checkpoints import write_granite
from tests.support.clusters import start_cluster, wait_for
from tests.support.tokenizers import EOS, ids, write_chat_tokenizer

SETTINGS = {"router.model_name": "tiny", "max_model_len": 2048, "attention.routed_experts": True}
PLAIN = {"seed": 1, "max_tokens": 12, "ignore_eos": True}
THINKING = {"force": True}
GBNF = """
    root ::= "SELECT " column " FROM t"

    column ::= "a" | "猫"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_tokenizer(write_granite(tmp_path_factory.mktemp("fields")), "hermes", thinks=True)


@pytest.fixture(scope="module")
def cluster(folder):
    with start_cluster(folder, SETTINGS) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def http(cluster):
    return cluster.openai()


def complete(http, prompt, stream=False, **body):
    return http.completions.create(model="tiny", prompt=prompt, stream=stream, extra_body=body)


def chat(http, **body):
    return http.chat.completions.create(model="tiny", messages=HELLO, extra_body=body)


def experts_of(reply):
    experts = reply.routed_experts
    return np.frombuffer(experts.ids, "<u2").reshape(-1, experts.layers, experts.top_k)


def npy(text):
    return np.load(io.BytesIO(base64.b64decode(text, validate=True)))


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ["yes", 'a "b"\n', "🦊"], 'yes|a "b"\n|🦊'),
        ("regex", r"^\d{3}/[a-c]$", "[0-9]{3}/[a-c]"),
        ("grammar", GBNF, "SELECT (a|猫) FROM t"),
        ("grammar", '?start: DIGIT "+" DIGIT\n%import common.DIGIT', r"\d\+\d"),
        ("json", json.dumps({"enum": [1, None]}), "1|null"),
    ],
)
def test_every_spelling_of_a_structure_gives_the_same_valid_text(cluster, http, kind, value, pattern):
    options = {"seed": 3, "max_tokens": 64}
    text = cluster.client.generate("a", structured_outputs={kind: value}, **options).text
    assert re.fullmatch(pattern, text)
    padded = {"json_object": None, "disable_any_whitespace": False, kind: value}
    for field in ({"structured_outputs": padded}, {f"guided_{kind}": value}):
        assert complete(http, "a", **field, **options).choices[0].text == text
        assert cluster.client.generate("a", **field, **options).text == text


def test_a_structure_applies_after_thoughts_that_a_budget_has_ended(cluster, http):
    options = {"seed": 1, "thinking_token_budget": 5, "structured_outputs": {"choice": ["yes", "no"]}}
    native = cluster.client.generate(HELLO, template_options=THINKING, **options)
    reply = chat(http, chat_template_kwargs=THINKING, **options)
    assert reply.choices[0].message.content == native.text in ("yes", "no")
    assert reply.usage.completion_tokens_details.reasoning_tokens == native.usage.reasoning_tokens == 6
    options |= {"tools": TOOLS, "logit_bias": dict.fromkeys(ids("n"), 100)}
    assert cluster.client.generate(HELLO, template_options=THINKING, **options).text == "no"


def test_bad_words_and_allowed_tokens_hold_for_every_answer(http):
    options = PLAIN | {"allowed_token_ids": ids("abc"), "bad_words": ["ab", " c"], "n": 3}
    for choice in complete(http, ["x", "y"], **options).choices:
        assert re.fullmatch("b*a*", choice.text)
    with pytest.raises(openai.BadRequestError, match="leave no token"):
        complete(http, "x", allowed_token_ids=ids("a"), guided_choice=["b"])


@pytest.mark.parametrize(
    "options",
    [
        {"return_token_ids": True, "return_routed_experts": True, "prompt_logprobs": 2, "cache_salt": "s"},
        {"skip_special_tokens": False, "include_stop_str_in_output": True, "truncate_prompt_tokens": -1},
        {"thinking_token_budget": 0},  # where the answer cannot think
        {"bad_words": ["never said"], "allowed_token_ids": range(271)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_forbid_nothing_change_no_bit(cluster, options):
    off, on = (cluster.client.generate("the cat " * 5, logprobs=2, **PLAIN, **more) for more in ({}, options))
    assert on.logprobs == off.logprobs
    assert on.system_fingerprint == off.system_fingerprint != ""


def test_prompt_logprobs_have_vllms_shape(cluster, http):
    native = cluster.client.generate(HELLO, prompt_logprobs=2, max_tokens=1).prompt_logprobs
    first, *scores = whole = chat(http, prompt_logprobs=2, max_tokens=1, n=2).prompt_logprobs
    assert first is None
    for entry, score in zip(native[1:], scores, strict=True):
        assert next(iter(score)) == str(entry.token_id)
        assert score[str(entry.token_id)]["logprob"] == entry.logprob
        assert [score[str(other.token_id)]["rank"] for other in entry.top] == [1, 2]
    prompt = [entry.token_id for entry in native]
    for choice in complete(http, prompt, prompt_logprobs=2, max_tokens=1, n=2, logprobs=0).choices:
        assert (choice.prompt_logprobs, len(choice.logprobs.tokens)) == (whole, 1)
    [streamed] = complete(http, prompt, stream=True, prompt_logprobs=2, max_tokens=1)
    assert streamed.choices[0].prompt_logprobs == whole
    echo = {"echo": True, "logprobs": 1, "max_tokens": 0}
    alone, both = (complete(http, prompt, **echo, **more).choices[0] for more in ({}, {"prompt_logprobs": 2}))
    assert (both.logprobs, both.prompt_logprobs) == (alone.logprobs, whole)


def test_routed_experts_are_the_same_cached_streamed_and_in_pieces(cluster, http, monkeypatch):
    prompt = [7, 8, 9] * 30
    options = PLAIN | {"return_routed_experts": True}
    native = experts_of(cluster.client.generate(prompt, **options))
    assert len(native) == 90 + 12 - 1
    monkeypatch.setattr("moesaic.router.messages.routed_experts._PIECE_BYTES", 100)
    monkeypatch.setattr("moesaic.router.dispatch.backlog.MAX_BACKLOG_BYTES", 1 << 16)
    whole = complete(http, prompt, n=2, **options)
    assert whole.usage.prompt_tokens_details.cached_tokens == 80
    assert np.array_equal(npy(whole.choices[0].routed_experts), native)
    assert np.array_equal(npy(whole.choices[1].routed_experts)[:90], native[:90])
    pieces = [npy(chunk.choices[0].routed_experts) for chunk in complete(http, prompt, stream=True, **options)]
    assert len(pieces) > 12
    assert np.array_equal(np.concatenate(pieces), native)


def test_routed_experts_have_limits(cluster, http, monkeypatch):
    monkeypatch.setattr("moesaic.router.dispatch.generation.MAX_PROMPT_EXPERTS_BYTES", 1000)
    with pytest.raises(InvalidRequestError, match=r"routed experts of the prompt.* limit is 1,000"):
        cluster.client.generate([5] * 1000, return_routed_experts=True)
    monkeypatch.setattr("moesaic.router.api.openai.responses.MAX_WHOLE_REPLY_BYTES", 1000)
    with pytest.raises(openai.BadRequestError, match="stream it"):
        complete(http, [5], return_routed_experts=True, **PLAIN | {"max_tokens": 500})
    cluster.wait_until_idle()


def test_a_lost_worker_changes_neither_the_tokens_nor_their_experts(folder):
    options = {
        "seed": 2,
        "max_tokens": 300,
        "template_options": THINKING,
        "thinking_token_budget": 250,
        "structured_outputs": {"regex": "[a-c]{20}"},
        "allowed_token_ids": [EOS, *ids("abcxyz")],
        "bad_words": ["ab"],
        "cache_salt": "s",
        "return_routed_experts": True,
        "return_token_ids": True,
    }
    with start_cluster(folder, SETTINGS | {"attention.workers": 2}) as cluster:
        stream = cluster.client.stream(HELLO, **options)
        first = next(stream)
        [busy] = wait_for(lambda: [name for name, jobs in cluster.router.poll().open_jobs.items() if jobs])
        cluster.workers[busy].close()
        resumed = join_replies([first, *stream])
        assert cluster.metric("interruptions_total") == 1
        undisturbed = cluster.client.generate(HELLO, **options)
    for reply in (resumed, undisturbed):
        reply.usage.ClearField("cached_tokens")
    assert resumed == undisturbed
    assert len(experts_of(resumed)) == len(resumed.prompt_token_ids) + len(resumed.token_ids) - 1
