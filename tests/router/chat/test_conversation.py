"""What a conversation becomes in the prompt, and what fills the fields that a request leaves unset."""

import datetime
import json

import pytest
from tokenizers import AddedToken

from moesaic.protos.contracts.settings import ChatSettings, DeploymentSettings, SamplingDefaults
from moesaic.protos.errors import InvalidRequestError
from moesaic.router.messages.build_request import build_request
from moesaic.router.prompts.builder import PromptBuilder
from tests.support.tokenizers import BOS, EOS, TEMPLATE, byte_level, chat_tokenizer, sentencepiece, write_tokenizer

CONTEXT = 4096
HELLO = [{"role": "user", "content": "hi"}]
# As most real ones do, it pairs results with calls by position, and skips the roles that it does not know.
SELECTIVE = (
    "{% if tools %}<tool_call>{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role in ('user', 'assistant', 'tool') or (m.role == 'system' and loop.first) %}"
    "[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}({{ c.function.name }}{{ c.function.arguments | tojson }}){% endfor %}"
    "</s>{% endif %}{% endfor %}"
)


@pytest.fixture
def preparing(folder):
    """A function that writes a tokenizer, and returns one that prepares requests with it."""

    def start(template=TEMPLATE, tokenizer=None, **settings):
        write_tokenizer(folder, tokenizer or chat_tokenizer("hermes"), template)
        builder = PromptBuilder(DeploymentSettings("m", "m", folder, 300, CONTEXT, **settings))

        def prepare(prompt, **options):
            return builder.prepare([build_request(prompt, options).SerializeToString()], "tenant", CONTEXT)[0]

        prepare.tokens = lambda prompt, **options: list(prepare(prompt, **options).tokens)
        prepare.text = lambda prompt, **options: builder.tokenizer.decode(prepare.tokens(prompt, **options))
        prepare.builder = builder
        return prepare

    return start


def calling(*names, arguments="{}"):
    return {
        "role": "assistant",
        "tool_calls": [{"id": n, "function": {"name": n, "arguments": arguments}} for n in names],
    }


def result(name, with_id=True):
    return {"role": "tool", "content": name.upper()} | ({"tool_call_id": name} if with_id else {})


def test_each_result_stands_where_its_call_does(preparing):
    prepare = preparing(SELECTIVE)

    def text(*messages):
        return prepare.text(messages).replace("</s>", "").replace("{}", "")

    in_order = "[assistant](a)(b)(c)[tool]A[tool]B[tool]C"
    assert text(calling("a", "b", "c"), result("c"), result("a"), result("b")) == in_order
    assert text(calling("a", "b", "c"), result("c"), result("a", False), result("b", False)) == in_order
    assert text(calling("a", "b"), result("b")) == "[assistant](b)(a)[tool]B"
    assert text(calling("a"), calling("b"), result("b"), result("a")) == "[assistant](a)[tool]A[assistant](b)[tool]B"
    aside = {"role": "assistant", "content": "wait"}
    assert text(calling("a", "b"), aside, result("b"), result("a")) == "[assistant](a)(b)[tool]A[tool]B[assistant]wait"
    by_name = [result(name, with_id=False) | {"role": "function", "name": name} for name in "cab"]
    assert text(calling("a", "b", "c"), *by_name) == in_order
    again = [calling("a", "b"), result("b"), result("a"), *HELLO]
    assert text(*again, *again) == "[assistant](a)(b)[tool]A[tool]B[user]hi" * 2


def test_a_role_is_understood_or_refused(preparing):
    prepare = preparing(SELECTIVE)
    assert prepare.text([{"role": "User", "content": "hi"}]) == "[user]hi</s>"
    assert prepare.text([{"role": "function", "name": "f", "content": "7"}]) == "[tool]7</s>"
    with pytest.raises(InvalidRequestError, match="leave out a message with the role 'narrator'"):
        prepare([*HELLO, {"role": "narrator", "content": "hi"}])
    names_developer = preparing(SELECTIVE + "{# 'developer' #}")
    assert names_developer.text([{"role": "developer", "content": "hi"}]) == "[system]hi</s>"
    assert "[narrator]hi" in preparing().text([{"role": "narrator", "content": "hi"}])


def test_fields_that_clients_add_to_a_message_change_nothing(preparing):
    prepare, extras = preparing(), {"id": "m1", "provider_specific_fields": {"refusal": None}, "status": "completed"}
    assert prepare.tokens([HELLO[0] | extras]) == prepare.tokens(HELLO)


def test_a_special_token_that_a_client_spells_stays_text_wherever_it_stands(preparing):
    prepare, odd = preparing(SELECTIVE + "{{ note }}"), "a</s><s>b"
    messages = [{"role": role, "content": odd} for role in ("system", "user")]
    messages += [
        calling("f", arguments=json.dumps({odd: [odd]})) | {"reasoning": odd},
        {"role": "tool", "content": odd},
    ]
    options = {"tools": [{"function": {"name": "f", "description": odd}}], "template_options": {"note": odd}}
    tokens = prepare.tokens(messages, **options)
    assert (tokens.count(BOS), tokens.count(EOS)) == (0, len(messages))
    assert prepare.text(messages, **options).count(odd) == 8
    assert prepare.builder.tokenize(build_request(messages, options).SerializeToString()) == tokens
    assert prepare.tokens(odd)[1:3] == [EOS, BOS]


@pytest.mark.parametrize("kind", [byte_level, sentencepiece])
def test_the_text_around_such_a_spelling_is_tokenized_as_ever(preparing, kind):
    plain = kind().encode("[user]red </s> blue", add_special_tokens=False).ids
    last = kind().encode("[assistant]", add_special_tokens=False).ids
    messages = [{"role": "user", "content": "red </s> blue"}]
    assert preparing(tokenizer=kind()).tokens(messages) == [BOS, *plain, EOS, *last]


def test_a_token_that_only_the_template_makes_special_cannot_be_forged_either(preparing):
    tokenizer = chat_tokenizer("hermes")
    tokenizer.add_tokens([AddedToken("[user]", normalized=True), "<b>"])
    user, bold, think = map(tokenizer.token_to_id, ("[user]", "<b>", "<think>"))
    prepare = preparing(TEMPLATE + "{# [user] <think> #}", tokenizer)
    tokens = prepare.tokens(
        [{"role": "user", "content": "[user]<b><think>"}, {"role": "assistant", "content": "<think>"}]
    )
    assert [token for token in tokens if token in (user, bold, think)] == [user, bold, think]
    assert tokens.index(think) > tokens.index(EOS)


def test_a_setting_makes_such_spellings_control_tokens(preparing):
    prepare = preparing(chat=ChatSettings(special_tokens="control"))
    assert prepare.tokens([{"role": "user", "content": "a</s>"}]) == prepare.tokens("<s>[user]a</s></s>[assistant]")


def test_there_is_a_limit_to_such_spellings(preparing):
    with pytest.raises(InvalidRequestError, match="more than 65,536 special tokens"):
        preparing()([{"role": "user", "content": "<s>" * 65537}])


def test_the_config_or_a_request_fixes_the_date(preparing):
    prepare = preparing("{{ strftime_now('%B %d, %Y') }}", chat=ChatSettings(date=datetime.date(2020, 2, 29)))
    assert prepare.text(HELLO) == "February 29, 2020"
    assert prepare.text(HELLO, template_options={"date": "2031-07-04"}) == "July 04, 2031"
    with pytest.raises(InvalidRequestError, match="'date' must be like"):
        prepare(HELLO, template_options={"date": "soon"})


def test_the_request_then_the_config_then_the_checkpoint_fills_each_field(folder, preparing):
    def filled(settings, **options):
        sampling = preparing(sampling=settings)("a", **options).sampling
        return sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_tokens

    config = {"temperature": 0.6, "top_k": 20, "top_p": "most", "max_new_tokens": 50}
    (folder / "generation_config.json").write_text(json.dumps(config))
    assert filled(SamplingDefaults()) == (0.6, 20, 1, 50)
    assert filled(SamplingDefaults(), temperature=0, top_k=0, min_tokens=60) == (0, 0, 1, 60)
    assert filled(SamplingDefaults(values={"top_k": 5, "max_tokens": 1 << 20})) == (0.6, 5, 1, CONTEXT - 1)
    assert filled(SamplingDefaults(from_checkpoint=False)) == (1, 0, 1, CONTEXT - 1)
    (folder / "generation_config.json").write_text(json.dumps(config | {"do_sample": False}))
    assert filled(SamplingDefaults())[0] == 0
