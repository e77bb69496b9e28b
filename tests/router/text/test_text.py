"""From prompts to tokens, and from tokens to text, through the real client."""

import datetime
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesaic.protos.errors import CheckpointError
from moesaic.router.client import FINISH_REASON_LENGTH, FINISH_REASON_STOP, InvalidRequestError
from moesaic.router.text.detokenizer import Detokenizer
from moesaic.router.text.tokenizer import Tokenizer
from tests.support.checkpoints import edit_json
from tests.support.tokenizers import BOS, EOS, byte_level, ids, sentencepiece, write_tokenizer

HELLO = [{"role": "user", "content": "hi"}]


def fallback_ids(text):
    return [sentencepiece().token_to_id(f"<0x{byte:02X}>") for byte in text.encode()]


def rendered(cluster, messages):
    cluster.client.generate(messages, max_tokens=1)
    return byte_level().decode(cluster.script.prompts[-1], skip_special_tokens=False)


@pytest.mark.parametrize(("tokenizer", "encode"), [(byte_level, ids), (sentencepiece, fallback_ids)])
def test_characters_split_over_tokens_arrive_whole(folder, scripted, tokenizer, encode):
    write_tokenizer(folder, tokenizer())
    cluster, text = scripted(), "x 猫b🦊c猫🦊"
    cluster.script.tokens = tokens = encode(text)
    assert len(tokens) == len(text.encode())
    assert [reply.text for reply in cluster.client.stream("a", max_tokens=len(tokens)) if reply.text] == list(text)
    assert cluster.client.generate("a", max_tokens=len(tokens)).text == text
    assert cluster.client.generate("a", max_tokens=4).text == "x \ufffd"


def test_an_answer_completes_a_character_that_the_prompt_began(scripted):
    cluster, tokens = scripted(), ids("a猫b")
    cluster.script.tokens = tokens[2:]
    assert cluster.client.generate(tokens[:2], max_tokens=3).text == "猫b"


def test_a_completion_keeps_its_first_space(folder, scripted):
    write_tokenizer(folder, sentencepiece())
    cluster = scripted()
    cluster.script.tokens = [sentencepiece().token_to_id(piece) for piece in ("▁green", "▁blue")]
    assert cluster.client.generate("red", max_tokens=2).text == " green blue"


def test_any_tokens_spell_what_the_tokenizer_itself_decodes(folder):
    tokenizer, reference = Tokenizer(folder), byte_level()
    reference.add_special_tokens(["<s>", "</s>"])

    @given(st.lists(st.integers(0, 270)))
    def check(tokens):
        detokenizer = Detokenizer(tokenizer, [], [], {})
        assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == reference.decode(tokens)

    check()


def test_a_stop_string_across_tokens_ends_the_text_and_the_job(scripted):
    cluster = scripted()
    cluster.script.tokens = ids("ok\n", "Ne", "xt: more")
    assert [reply.text for reply in cluster.client.stream("a", stop="\nNext:")] == ["ok", "", ""]
    reply = cluster.client.generate("a", stop=["\nNext:"])
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("ok", FINISH_REASON_STOP, 3)
    cluster.wait_until_idle()
    assert cluster.script.steps < 200  # of a million that the jobs were allowed


@pytest.mark.parametrize(("max_tokens", "reason"), [(2, FINISH_REASON_LENGTH), (9, FINISH_REASON_STOP)])
def test_the_start_of_a_stop_string_is_released_at_the_end(scripted, max_tokens, reason):
    cluster = scripted()
    cluster.script.tokens = [*ids("my ", "cat"), EOS]
    reply = cluster.client.generate("a", stop="catalog", max_tokens=max_tokens)
    assert (reply.text, reply.finish_reason) == ("my cat", reason)


def test_a_stop_token_is_in_the_ids_but_not_in_the_text(scripted):
    cluster = scripted()
    cluster.script.tokens = tokens = ids("my ", "cat", "Ne")
    reply = cluster.client.generate("a", stop_token_ids=[tokens[1]], ignore_eos=True)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("my ", tokens[:2], FINISH_REASON_STOP)


@pytest.mark.parametrize(("in_config", "in_generation_config"), [(10, [11, 12]), ([10, 11], 12)])
def test_eos_is_the_union_of_the_tokenizer_and_both_configs(folder, scripted, in_config, in_generation_config):
    (folder / "config.json").write_text(json.dumps({"model_type": "granitemoe", "eos_token_id": in_config}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": in_generation_config}))
    cluster = scripted()
    for eos in (EOS, 10, 11, 12):
        cluster.script.tokens = [13, eos, 14]
        assert cluster.client.generate([eos], max_tokens=3).token_ids == [13, eos]
        assert cluster.client.generate([eos], max_tokens=3, ignore_eos=True).token_ids == [13, eos, 14]


def test_only_a_text_prompt_gets_a_bos_added(folder, scripted):
    write_tokenizer(folder, sentencepiece())
    cluster = scripted()
    for prompt in ("red", HELLO, [7, 8]):
        cluster.client.generate(prompt, max_tokens=1)
    text, chat, token_ids = cluster.script.prompts
    assert text == [BOS, sentencepiece().token_to_id("▁red")]
    assert (chat[0], chat.count(BOS)) == (BOS, 1)
    assert token_ids == [7, 8]


@pytest.mark.parametrize("kind", [byte_level, sentencepiece])
def test_a_bos_that_the_tokenizer_config_asks_for_is_added_once(tmp_path, kind):
    edit_json(write_tokenizer(tmp_path, kind()) / "tokenizer_config.json", add_bos_token=True)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("red").ids == [BOS, *tokenizer.encode("red", add_special_tokens=False).ids]


def test_content_may_be_text_parts_or_null_but_not_an_image_s_url(scripted):
    cluster, parts = scripted(), [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None}]
    assert rendered(cluster, messages) == "<s>[user]one\ntwo</s>[assistant]</s>[assistant]"
    with pytest.raises(InvalidRequestError, match="image_url"):
        cluster.client.generate([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}])


def test_a_template_in_its_own_file_may_ask_for_the_date(folder, scripted):
    write_tokenizer(folder, byte_level(), template=None)
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y') }} {{ messages[0].content }}")
    assert rendered(scripted(), HELLO) == f"{datetime.date.today().year} hi"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ raise_exception('猫' * 100000) }}", "猫猫"),
        ("{{ '' }}", "empty once tokenized"),
    ],
)
def test_a_missing_or_unwilling_template_is_a_refusal(folder, scripted, template, cause):
    write_tokenizer(folder, byte_level(), template)
    cluster = scripted()
    with pytest.raises(InvalidRequestError, match=cause):
        cluster.client.generate(HELLO)
    assert cluster.client.generate("a", max_tokens=1).token_ids


@pytest.mark.parametrize("config", [None, {"model_type": "granitemoe"}])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, config):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="tokenizer"):
        Tokenizer(tmp_path)
