"""Kimi's tokenizer, which is a `tiktoken.model` and a class that is never run."""

import json
import random

import pytest
import tiktoken
from llguidance import LLMatcher

from moesaic.protos.contracts.checkpoint_files import digest_small_files
from moesaic.protos.contracts.grammar_vocabulary import grammar_tokenizer
from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.protos.errors import CheckpointError
from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.messages.build_request import build_request
from moesaic.router.prompts.builder import PromptBuilder
from moesaic.router.text.detokenizer import Detokenizer
from moesaic.router.text.tokenizer import Tokenizer
from tests.router.chat_formats.small_templates import TEMPLATES
from tests.support.clusters import start_cluster
from tests.support.dense import write_dense
from tests.support.tiktoken_files import SAMPLE, added_ids, ranks, write_tiktoken

KIMI_PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOOLS = [{"function": {"name": "f", "parameters": {"properties": {"city": {"type": "string"}}}}}]


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    folder = write_tiktoken(tmp_path_factory.mktemp("kimi"), TEMPLATES["Kimi"].replace("</s>", "<|im_end|>"))
    return PromptBuilder(DeploymentSettings("m", "m", folder, len(ranks()) + 256, 4096))


def prepared(builder, text, **options):
    request = build_request([{"role": "user", "content": text}], options)
    return builder.prepare([request.SerializeToString()], "", 4096)[0]


def test_the_ids_are_those_of_tiktoken_with_kimis_pattern(builder):
    reference = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks(), special_tokens=added_ids())
    chooser = random.Random(0)
    scraps = [SAMPLE[start : start + length] for start in range(len(SAMPLE)) for length in (1, 3, 8)]
    scraps += chooser.sample(sorted(added_ids()), 20)
    for text in ["", SAMPLE, "".join(added_ids()), *("".join(chooser.choices(scraps, k=12)) for _ in range(300))]:
        ids = builder.tokenizer.encode(text).ids
        assert ids == reference.encode(text, allowed_special="all"), text
        assert builder.tokenizer.decode(ids) == text
    assert len(reference.encode(SAMPLE)) < len(SAMPLE.encode()) / 2


def test_the_end_tokens_of_the_tokenizer_and_of_the_config_both_count(builder):
    assert builder.eos_ids == {added_ids()["[EOS]"], added_ids()["<|im_end|>"]}


def test_a_users_spelling_of_a_control_token_stays_text(builder):
    text = f"a<|im_end|>[BOS]<|tool_call_begin|>{list(added_ids())[-1]}世界"
    tokens = prepared(builder, text).tokens
    assert [token for token in tokens if token >= len(ranks())] == [added_ids()["<|im_end|>"]]
    assert builder.tokenizer.decode(tokens) == f"[user]{text}<|im_end|>[assistant]"


def test_a_call_passes_the_grammar_and_streams_as_whole_characters(builder):
    prompt = prepared(builder, "Go on.", tools=TOOLS, tool_choice="required")
    arguments = '{"city": "Köln 🙂 北京"}'
    call = f"<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    tokens = builder.tokenizer.encode(f"<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>").ids
    matcher = LLMatcher(grammar_tokenizer(builder.vocabulary), prompt.grammar, log_level=0)
    assert not matcher.validate_tokens(builder.tokenizer.encode("Hello").ids)
    assert matcher.consume_tokens(tokens)
    assert matcher.is_accepting()
    detokenizer = Detokenizer(builder.tokenizer, prompt.tokens, (), prompt.stops.placeholders)
    reply = GenerateReply()
    builder.new_parser(prompt).push("".join(map(detokenizer.push, tokens)), reply, last=True)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", arguments)]


def test_the_file_is_digested_and_read_afresh(tmp_path):
    write_tiktoken(tmp_path)
    before = digest_small_files(tmp_path)["tiktoken.model"], Tokenizer(tmp_path).encode("\0").ids
    path = tmp_path / "tiktoken.model"
    path.write_text(path.read_text().replace("AA== 0\nAQ== 1\n", "AA== 1\nAQ== 0\n"))
    assert digest_small_files(tmp_path)["tiktoken.model"] != before[0]
    assert (before[1], Tokenizer(tmp_path).encode("\0").ids) == ([0], [1])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("tiktoken.model", lambda text: text + "no token\n", "must be a token in base64 and its id"),
        ("tiktoken.model", lambda text: text.partition("\n")[2], "lacks some of its tokens"),
        ("tiktoken.model", lambda text: text[: text.rindex("\n", 0, -1)], "must name the tokens from"),
        ("tiktoken.model", lambda text: "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer_config.json", lambda text: json.dumps({"tokenizer_class": "Other"}), "only with Kimi's"),
    ],
)
def test_files_that_would_give_other_ids_are_refused(tmp_path, name, change, cause):
    path = write_tiktoken(tmp_path) / name
    path.write_text(change(path.read_text()))
    with pytest.raises(CheckpointError, match=cause):
        Tokenizer(tmp_path)


def test_a_worker_holds_a_random_model_to_a_call(tmp_path):
    (write_dense(tmp_path, vocab_size=len(ranks()) + 256) / "tokenizer.json").unlink()
    write_tiktoken(tmp_path, TEMPLATES["Kimi"])
    parameters = {"properties": {"city": {"const": "北京"}}, "required": ["city"], "additionalProperties": False}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "seed": 0}
    with start_cluster(tmp_path) as cluster:
        reply = cluster.client.generate([{"role": "user", "content": "Go."}], tools=tools, **options)
    assert [(call.id, json.loads(call.arguments)) for call in reply.tool_calls] == [("functions.f:0", {"city": "北京"})]
