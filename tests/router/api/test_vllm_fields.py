"""vLLM's fields on a scripted engine, over HTTP and gRPC: what the router makes of requests and of tokens."""

import json
import re

import openai
import pytest

from moesaic.protos.contracts.settings import ChatSettings
from moesaic.protos.inference_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS
from moesaic.protos.version import __version__
from moesaic.router.client import InvalidRequestError
from tests.support.chats import HELLO, TOOLS
from tests.support.clusters import wait_for
from tests.support.scripted import FILLER, MODEL, ScriptedCluster
from tests.support.tokenizers import (
    BOS,
    EOS,
    byte_level,
    chat_tokenizer,
    ids,
    sentencepiece,
    write_chat_tokenizer,
    write_tokenizer,
)

THINK, END_THINK = (chat_tokenizer("hermes").token_to_id(marker) for marker in ("<think>", "</think>"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = write_chat_tokenizer(tmp_path_factory.mktemp("fields"), "hermes", thinks=True)
    with ScriptedCluster(folder, context=256) as cluster:
        cluster.engines[0].system_fingerprint = "fp_1"
        yield cluster


@pytest.fixture(scope="module")
def http(cluster):
    return cluster.openai()


def post(http, path, **body):
    return http.post(str(http.base_url).removesuffix("/v1/") + path, body=body, cast_to=object)


def chat(http, messages=HELLO, **body):
    return post(http, "/v1/chat/completions", messages=messages, **{"max_tokens": 20} | body)


def complete(http, prompt="a", **body):
    return post(http, "/v1/completions", prompt=prompt, **body)


def prompt_text(cluster):
    return cluster.client.detokenize(cluster.script.prompts[-1])


def test_the_fingerprint_and_the_version_are_reported(cluster, http):
    chunks = http.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=2, stream=True)
    assert {chunk.system_fingerprint for chunk in chunks} == {chat(http)["system_fingerprint"]} == {"fp_1"}
    assert cluster.client.generate([5] * 200, max_tokens=1).system_fingerprint == "fp_1"
    assert cluster.client.describe().version == __version__


@pytest.mark.parametrize("prompt", ["a", HELLO], ids=["unparsed", "parsed"])
@pytest.mark.parametrize(
    ("options", "text", "found"),
    [
        ({"stop": ["zz", "\nNext:"]}, "ok", "\nNext:"),
        ({"stop": "\nNext:", "include_stop_str_in_output": True}, "ok\nNext:", "\nNext:"),
        ({"stop": "more<s>"}, "ok\nNext: ", "more<s>"),
        ({}, "ok\nNext: more!", ""),
        ({"skip_special_tokens": False}, "ok\nNext: more<s>!", ""),
        ({"skip_special_tokens": False, "stop": "<s>?"}, "ok\nNext: more<s>!", ""),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "ok\nNext: more<s>!</s>", ""),
        ({"stop_token_ids": ids("!"), "include_stop_str_in_output": True}, "ok\nNext: more!", ""),
    ],
)
def test_stop_strings_and_special_tokens_are_kept_only_if_asked(cluster, http, prompt, options, text, found):
    cluster.script.tokens = [*ids("ok\n", "Ne", "xt: more"), BOS, *ids("!"), EOS]
    reply = cluster.client.generate(prompt, **options)
    assert (reply.text, reply.stop_string) == (text, found)
    [choice] = (complete if prompt == "a" else chat)(http, prompt, **options)["choices"]
    assert (choice.get("text") or choice["message"]["content"], choice.get("stop_reason", "")) == (text, found)


def test_offsets_count_the_special_tokens_that_are_spelt(cluster, http):
    cluster.script.tokens = [BOS, *ids("a")]
    [choice] = complete(http, max_tokens=2, logprobs=0, skip_special_tokens=False)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<s>a", [0, 3])


def test_usage_counts_thoughts_with_their_markers(cluster, http):
    cluster.script.tokens = [THINK, *ids("hm"), END_THINK, *ids("yes"), EOS]
    assert cluster.client.generate(HELLO).usage.reasoning_tokens == 4
    assert chat(http, n=2)["usage"]["completion_tokens_details"] == {"reasoning_tokens": 8}
    assert complete(http)["usage"]["completion_tokens_details"] == {"reasoning_tokens": 0}


@pytest.mark.parametrize(
    ("start", "tokens", "parts"),
    [
        ("It is ", [*ids(" so"), EOS], ("", " so")),
        ("<think>Well", [*ids(","), END_THINK, *ids("so"), EOS], (",", "so")),
        ("<think>a</think>b", [THINK, EOS], ("", "<think>")),
        ("", [THINK, *ids("a"), END_THINK, *ids("b"), EOS], ("a", "b")),
    ],
)
def test_the_last_message_is_continued_where_it_ends(cluster, start, tokens, parts):
    cluster.script.tokens = tokens
    reply = cluster.client.generate([*HELLO, {"role": "assistant", "content": start}], continue_final_message=True)
    assert prompt_text(cluster) == f"<s>[user]hi</s>[assistant]{start}"
    assert (reply.reasoning, reply.text) == parts


def test_a_message_under_a_header_is_continued_as_streamed_text(scripted, folder):
    tokenizer = byte_level()
    markers = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")]
    tokenizer.add_special_tokens(["<s>", "</s>", *markers])
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}<|end|>{% endfor %}"
    )
    write_tokenizer(folder, tokenizer, template)
    cluster = scripted()
    cluster.script.tokens = [*ids("ab"), EOS]
    messages = [*HELLO, {"role": "assistant", "content": "So"}]
    for options in ({}, {"tools": TOOLS}, {"structured_outputs": {"choice": ["ab"]}, "thinking_token_budget": 0}):
        stream = cluster.client.stream(messages, continue_final_message=True, **options)
        assert [reply.text for reply in stream] == ["a", "b", ""]
    with pytest.raises(InvalidRequestError, match="no call can follow"):
        cluster.client.generate(messages, continue_final_message=True, tools=TOOLS, tool_choice="required")


def test_a_continued_message_cannot_forge_a_special_token(cluster, http):
    messages = [*HELLO, {"role": "assistant", "content": "a</s>"}]
    tokens = post(http, "/tokenize", messages=messages, continue_final_message=True, add_generation_prompt=False)
    assert tokens["tokens"].count(EOS) == 1
    assert cluster.client.detokenize(tokens["tokens"]).endswith("[assistant]a</s>")


def test_the_generation_prompt_can_be_left_out(cluster, http):
    chat(http, add_generation_prompt=False)
    assert prompt_text(cluster) == "<s>[user]hi</s>"


def test_special_tokens_are_added_by_default_only_to_a_plain_prompt(scripted, folder):
    write_tokenizer(folder, sentencepiece())
    cluster = scripted()
    http = cluster.openai()
    for prompt, counts in (({"prompt": "red"}, [1, 1, 0]), ({"messages": HELLO}, [1, 2, 1])):
        for value, count in zip((None, True, False), counts, strict=True):
            tokens = post(http, "/tokenize", add_special_tokens=value, **prompt)["tokens"]
            cluster.client.generate(*prompt.values(), max_tokens=1, add_special_tokens=value)
            assert (tokens.count(BOS), tokens) == (count, cluster.script.prompts[-1])


def test_truncation_keeps_the_end_of_a_prompt_that_would_not_fit(cluster, http):
    cluster.script.tokens = []
    text = "x" * 1000 + "end"
    [choice] = complete(http, text, truncate_prompt_tokens=4, max_tokens=0, echo=True)["choices"]
    assert choice["text"] == prompt_text(cluster) == "xend"
    assert complete(http, ids(text), truncate_prompt_tokens=-1, max_tokens=6)["usage"]["total_tokens"] == 256
    assert complete(http, "short", truncate_prompt_tokens=9)["usage"]["prompt_tokens"] == 5
    assert post(http, "/tokenize", prompt=text, truncate_prompt_tokens=3)["tokens"] == ids("end")


def test_only_equal_salts_share_the_cache(cluster):
    def cached(salt):
        return cluster.client.generate([9] * 33, max_tokens=1, cache_salt=salt).usage.cached_tokens

    assert list(map(cached, [None, "a", "b", "a", None])) == [0, 0, 0, 32, 32]


def test_token_ids_have_vllms_shape_whole_and_streamed(cluster, http):
    cluster.script.tokens = [7, 8]
    whole = chat(http, max_tokens=2, n=2, return_token_ids=True)
    assert whole["prompt_token_ids"] == cluster.client.tokenize(HELLO)
    assert [choice["token_ids"] for choice in whole["choices"]] == [[7, 8]] * 2
    asked = {"model": MODEL, "max_tokens": 2, "stream": True, "extra_body": {"return_token_ids": True}}
    first, second = (chunk.to_dict() for chunk in http.chat.completions.create(messages=HELLO, **asked))
    assert (first["prompt_token_ids"], "prompt_token_ids" in second) == (whole["prompt_token_ids"], False)
    assert [chunk["choices"][0]["token_ids"] for chunk in (first, second)] == [[7], [8]]
    choices = complete(http, [[5], [6, 6]], max_tokens=2, n=2, return_token_ids=True)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [[5], [5], [6, 6], [6, 6]]
    assert "token_ids" not in json.dumps(chat(http))


BAD = [
    ({"structured_outputs": {"regex": "(?=a)b"}}, "regular expression cannot be enforced: look-around"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "only one of regex and choice"),
    ({"structured_outputs": {"regexp": "a"}}, "'regexp' is not supported.*'regex'"),
    ({"structured_outputs": {"choice": "ab"}}, "list of strings"),
    ({"guided_choice": []}, "not empty"),
    ({"guided_regex": "a" * 4097}, "limit is 4,096"),
    ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "another JSON schema"),
    ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
    ({"guided_grammar": "start: missing"}, r"grammar cannot be enforced: at 1\(8\): unknown name"),
    ({"guided_grammar": "root ::= missing"}, "'missing' not found"),
    ({"guided_grammar": 'start: "a" }\nother: %lark { start: "b"'}, "grammar cannot be enforced"),
    ({"guided_grammar": "start: " + "(" * 9999 + '"a"' + ")" * 9999}, "grammar|too"),
    ({"guided_grammar": 'root ::= "a"\n' * 1025}, "1,025 rules"),
    ({"guided_json": "{"}, "not valid JSON"),
    ({"allowed_token_ids": []}, "allow no token"),
    ({"allowed_token_ids": [271]}, "token id 271"),
    ({"bad_words": [""]}, "bad_words"),
    ({"bad_words": ["a"] * 1025}, "limit is 1,024"),
    ({"bad_words": [f"{number:0128}" for number in range(200)]}, "limit is 32,768"),
    ({"cache_salt": "a" * 1025}, "limit is 1,024"),
    ({"truncate_prompt_tokens": 0}, "-1 or at least 1"),
    ({"thinking_token_budget": -2}, "thinking_token_budget"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "cannot go with add_generation_prompt"),
    ({"return_routed_experts": True}, "attention.routed_experts"),
]


@pytest.mark.parametrize(("body", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_field_is_refused_by_name(http, body, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(http, **body)
    assert re.search(cause, refusal.value.body["message"])


def test_the_prompt_ids_of_all_answers_have_a_limit(scripted):
    with pytest.raises(InvalidRequestError, match=r"return_token_ids has .* limit is 2,097,152"):
        next(scripted().client.stream([5] * 20_000, n=128, max_tokens=1, return_token_ids=True))


def test_an_answer_goes_on_under_the_same_rules_after_its_worker_is_lost(scripted, folder):
    write_chat_tokenizer(folder, "hermes", thinks=True)
    cluster = scripted(workers=2)
    for script in cluster.scripts:
        script.tokens = [THINK, *ids("hmm"), END_THINK, *ids("a."), *[FILLER] * 3]
    cluster.script.hold()
    cluster.script.allow(2)
    options = {"stop": ".", "include_stop_str_in_output": True, "return_token_ids": True, "cache_salt": "s"}
    stream = cluster.client.stream(HELLO, **options)
    first = next(stream)
    cluster.services[0].close()
    wait_for(lambda: cluster.metric("interruptions_total") == 1)
    *_, last = rest = list(stream)
    assert first.prompt_token_ids
    assert not any(reply.prompt_token_ids for reply in rest)
    assert ("".join(reply.text for reply in rest), last.stop_string, last.usage.reasoning_tokens) == ("a.", ".", 5)


def test_a_configured_template_replaces_the_checkpoints_and_decides_the_format(scripted, folder):
    template = "{% for m in messages %}({{ m.content | trim }}){% endfor %}{% if tools %}<tool_call>{% endif %}"
    cluster = scripted(deployment={"chat": ChatSettings(template=template)})
    assert cluster.client.detokenize(cluster.client.tokenize(HELLO, tools=TOOLS)) == "(hi)<tool_call>"
    cluster.client.generate([{"role": "assistant", "content": "so "}], continue_final_message=True, max_tokens=1)
    assert prompt_text(cluster) == "(so"


def test_an_option_under_its_http_name_is_refused_with_the_right_one(cluster):
    with pytest.raises(InvalidRequestError, match="'response_format' is not an option: use json_schema"):
        cluster.client.generate("a", response_format={"type": "json_object"})


def test_two_spellings_of_a_structure_must_agree(cluster):
    with pytest.raises(InvalidRequestError, match=r"guided_regex differs from structured_outputs\.regex"):
        cluster.client.generate("a", guided_regex="a+", structured_outputs={"regex": "b+"})


def test_a_grammar_that_matches_nothing_says_so(http):
    with pytest.raises(openai.BadRequestError, match="no text matches it"):
        complete(http, guided_grammar="start: start")


def test_a_call_that_a_stop_token_cuts_off_does_not_end_as_a_call(cluster):
    call = '<tool_call>\n{"name": "find", "arguments": {"q": "a!b"}}\n</tool_call>'
    cluster.script.tokens = [*chat_tokenizer("hermes").encode(call, add_special_tokens=False).ids, EOS]
    whole, cut = (cluster.client.generate(HELLO, tools=TOOLS, stop_token_ids=stops) for stops in ([], ids("!")))
    assert (whole.finish_reason, cut.finish_reason) == (FINISH_REASON_TOOL_CALLS, FINISH_REASON_STOP)
