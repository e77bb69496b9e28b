"""The OpenAI routes, through the real `openai` package, on a real model."""

import json

import jsonschema
import openai
import pydantic
import pytest

from tests.support.checkpoints import write_granite
from tests.support.clusters import start_cluster
from tests.support.tokenizers import EOS, write_chat_tokenizer

HELLO = [{"role": "user", "content": "hi"}]
PLAIN = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"$ref": "#/$defs/digit"},
        "tags": {"type": "array", "items": {"enum": ["a", "猫"]}, "maxItems": 3},
    },
    "required": ["n", "tags"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA, "strict": True}} for name in ("f", "g")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = write_chat_tokenizer(write_granite(tmp_path_factory.mktemp("openai")), "hermes")
    with start_cluster(folder, {"router.model_name": "tiny", "experts.workers": 2, "max_model_len": 2048}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    return cluster.openai()


def post(client, path, **body):
    return client.post(str(client.base_url).removesuffix("/v1/") + path, body=body, cast_to=object)


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len, bool(model.root)) == ("tiny", 2048, True)
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="serves 'tiny', not 'a/b'"):
        client.models.retrieve("a/b")


def test_tokenize_and_detokenize_agree_with_grpc_and_with_usage(client, cluster):
    assert post(client, "/tokenize", prompt="a猫")["tokens"] == cluster.client.tokenize("a猫")
    chat = post(client, "/tokenize", messages=HELLO, tools=TOOLS)
    usage = client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS, max_tokens=1).usage
    assert chat["count"] == len(chat["tokens"]) == usage.prompt_tokens
    text = post(client, "/detokenize", tokens=chat["tokens"])["prompt"]
    assert text == cluster.client.detokenize(chat["tokens"])
    assert text.endswith("[user]hi</s>[assistant]")
    with pytest.raises(openai.BadRequestError, match="token id -1"):
        post(client, "/detokenize", tokens=[-1])


def test_chat_is_the_same_whole_streamed_and_over_grpc(client, cluster):
    request = PLAIN | {"messages": HELLO * 4, "max_completion_tokens": 9, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    [choice], native = (
        whole.choices,
        cluster.client.generate(HELLO * 4, max_tokens=9, temperature=0, ignore_eos=True, logprobs=3),
    )

    assert (whole.object, whole.model, {chunk.object for chunk in chunks}) == (
        "chat.completion",
        "tiny",
        {"chat.completion.chunk"},
    )
    assert choice.message.content == "".join(chunk.choices[0].delta.content for chunk in chunks) == native.text
    assert choice.logprobs.content == [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [[top.logprob for top in e.top_logprobs] for e in choice.logprobs.content] == [
        [top.logprob for top in e.top] for e in native.logprobs
    ]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 8
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 8 + ["length"]
    assert (last.choices, last.usage.completion_tokens, last.usage.total_tokens) == ([], 9, whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


@pytest.mark.parametrize("prompts", [["ab", "cde"], [[5, 6], [7, 8, 9]]])
def test_two_prompts_with_three_answers_give_six_choices(client, prompts):
    request = PLAIN | {"temperature": 1, "seed": 0, "n": 3, "max_tokens": 4}
    both = client.completions.create(prompt=prompts, **request)
    apart = [
        choice.text for prompt in prompts for choice in client.completions.create(prompt=prompt, **request).choices
    ]
    assert [(choice.index, choice.text) for choice in both.choices] == list(enumerate(apart))
    assert (both.object, both.usage.prompt_tokens, both.usage.completion_tokens) == ("text_completion", 5, 24)

    streamed = [""] * 6
    for chunk in client.completions.create(prompt=prompts, stream=True, **request):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == apart


@pytest.mark.parametrize("length", [6, 40])
def test_echo_scores_every_token_even_if_cached_or_followed_by_eos(client, cluster, length):
    prompt = cluster.client.tokenize("abcdefghij" * 4)[:length]
    request = {"model": "tiny", "prompt": [prompt], "echo": True, "logprobs": 1, "logit_bias": {EOS: 100}, "n": 2}
    first, again = (client.completions.create(**request, max_tokens=1) for _ in range(2))
    assert first.choices[0].logprobs == first.choices[1].logprobs == again.choices[1].logprobs
    choice, scores = first.choices[0], first.choices[0].logprobs
    assert (choice.finish_reason, "".join(scores.tokens)) == ("stop", choice.text + "</s>")
    assert scores.text_offset == list(range(length + 1))
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    for token, logprob, top in list(zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True))[1:]:
        assert top[token] == logprob <= max(top.values()) < 0

    scored = client.completions.create(**request, max_tokens=0)
    assert (scored.choices[0].logprobs.token_logprobs, scored.usage.completion_tokens) == (
        scores.token_logprobs[:-1],
        0,
    )


def test_min_tokens_holds_off_eos_and_stop_strings(client, cluster):
    [letter] = cluster.client.tokenize("a")
    request = {"model": "tiny", "prompt": "x", "temperature": 0, "logit_bias": {EOS: 100, letter: 60}, "stop": "a"}
    assert client.completions.create(**request).usage.completion_tokens == 1
    held = client.completions.create(**request, extra_body={"min_tokens": 5})
    assert (held.choices[0].text, held.usage.completion_tokens) == ("aaaaa", 6)


def test_what_load_tools_send_is_accepted(client):
    neutral = {
        "repetition_penalty": 1.0,
        "logprobs": None,
        "best_of": 1,
        "top_k": -1,
        "stop": [],
        "user": "u",
        "suffix": None,
    }
    messages = [{"role": "developer", "name": "", "content": [{"type": "text", "text": "hi"}]}]
    options = {"include_usage": True, "continuous_usage_stats": True}
    stream = client.chat.completions.create(
        model="tiny",
        messages=messages,
        max_tokens=3,
        stream=True,
        stream_options=options,
        extra_body=neutral | {"ignore_eos": True},
    )
    assert [chunk.usage.completion_tokens for chunk in stream] == [1, 2, 3, 3]
    assert client.completions.create(prompt="a", stop=list("猫犬鳥魚馬牛"), **PLAIN).usage.completion_tokens == 16


def test_even_a_random_model_keeps_to_a_schema(client):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    reply = client.chat.completions.create(model="tiny", messages=HELLO, response_format=response_format, n=12, seed=1)
    assert {choice.finish_reason for choice in reply.choices} == {"stop"}
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert len({choice.message.content for choice in reply.choices}) > 3

    class Verdict(pydantic.BaseModel):
        guilty: bool

    parsed = client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Verdict, extra_body={"min_tokens": 50}
    )
    assert isinstance(parsed.choices[0].message.parsed, Verdict)


def test_json_object_mode_gives_an_object(client, cluster):
    bias = dict.fromkeys(cluster.client.tokenize('"}'), 8)
    reply = client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        response_format={"type": "json_object"},
        logit_bias=bias,
        n=4,
        seed=0,
        max_tokens=300,
    )
    assert {type(json.loads(choice.message.content)) for choice in reply.choices} == {dict}


@pytest.mark.parametrize(
    ("tool_choice", "names"), [("required", {"f", "g"}), ({"type": "function", "function": {"name": "g"}}, {"g"})]
)
def test_a_forced_call_is_valid_and_the_same_streamed(client, cluster, tool_choice, names):
    request = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "tool_choice": tool_choice, "n": 8, "seed": 2}
    # A random model would spend most of its tokens on white space and escapes.
    request["logit_bias"] = dict.fromkeys(cluster.client.tokenize(" \t\r\n\\"), -100)
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()

    def calls(reply):
        return [
            [(c.function.name, c.function.arguments) for c in choice.message.tool_calls] for choice in reply.choices
        ]

    assert calls(whole) == calls(streamed)
    assert {(choice.finish_reason, choice.message.content) for choice in whole.choices} == {("tool_calls", None)}
    assert {name for answer in calls(whole) for name, _ in answer} == names
    for _, arguments in (call for answer in calls(whole) for call in answer):
        jsonschema.validate(json.loads(arguments), SCHEMA)

    message = streamed.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "42"}
    assert client.chat.completions.create(model="tiny", messages=[*HELLO, message, result], tools=TOOLS, max_tokens=1)
