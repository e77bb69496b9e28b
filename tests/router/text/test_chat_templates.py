"""Where a checkpoint's chat template comes from, and the templates that Moesaic has for DeepSeek's models."""

import json

import pytest

from bench.harness.round_trip import TOOLS, check_model, message_with
from bench.harness.template_model import TemplateModel, usual_tokens
from moesaic.protos.errors import CheckpointError, InvalidRequestError
from moesaic.router.text.chat_templates import fallback_template
from moesaic.router.text.tokenizer import Tokenizer
from tests.support.tokenizers import TEMPLATE, byte_level, write_tokenizer

BAR = "\N{FULLWIDTH VERTICAL LINE}"
QUESTION = [{"role": "user", "content": "Hi"}]
PARTS_ONLY = "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q1"},
    {"role": "assistant", "content": "A1", "reasoning": "R1"},
    {"role": "user", "content": "Q2"},
    message_with([("ping", {}), ("write_file", {"path": "é", "mode": [1]})]),
    {"role": "tool", "tool_call_id": "call_1", "content": "second"},
    {"role": "tool", "tool_call_id": "call_0", "content": "first"},
]
CALLS = (
    '<|DSML|invoke name="ping">\n\n</|DSML|invoke>\n<|DSML|invoke name="write_file">\n'
    '<|DSML|parameter name="path" string="true">é</|DSML|parameter>\n'
    '<|DSML|parameter name="mode" string="false">[1]</|DSML|parameter>\n</|DSML|invoke>\n'
)


def checkpoint(folder, template=None, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return write_tokenizer(folder, byte_level(), template)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    models = {}
    for version in ("v32", "v4"):
        folder = checkpoint(tmp_path_factory.mktemp(version), model_type=f"deepseek_{version}")
        template = Tokenizer(folder).template
        turns = [f"<{BAR}{role}{BAR}>" for role in ("User", "Assistant")]
        (folder / "config.json").unlink()
        models[version] = TemplateModel(folder, template, [*usual_tokens(template), *turns])
    return models


def text_of(model, messages, **options):
    return model.text(messages, **options).replace(BAR, "|")


def test_the_processors_template_is_used_only_if_the_tokenizer_has_none(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor {{ messages[0].content }}"}))
    assert Tokenizer(checkpoint(tmp_path)).render(QUESTION, [], {}) == "processor Hi"
    assert Tokenizer(checkpoint(tmp_path, TEMPLATE)).template == TEMPLATE
    (tmp_path / "chat_template.json").write_text("{}")
    with pytest.raises(CheckpointError, match="has no chat_template"):
        Tokenizer(checkpoint(tmp_path))


def test_a_template_that_takes_only_parts_shows_text(tmp_path):
    model = TemplateModel(tmp_path, PARTS_ONLY, [])
    assert (
        model.text([*CHAT[:4], {"role": "system", "content": "T"}]) == "[system]S[user]Q1[assistant]A1[user]Q2[system]T"
    )


def test_a_built_in_template_yields_to_the_checkpoints_and_is_only_for_its_family(tmp_path):
    assert Tokenizer(checkpoint(tmp_path, TEMPLATE, model_type="deepseek_v4")).template == TEMPLATE
    assert fallback_template(checkpoint(tmp_path, model_type="deepseek_v3")) is None


def test_a_config_that_transformers_cannot_read_does_not_keep_the_tokenizer_from_loading(tmp_path):
    rope = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    folder = checkpoint(tmp_path, model_type="kimi_k2", rope_theta=50000.0, rope_scaling=rope, eos_token_id=7)
    assert Tokenizer(folder).eos_ids == {1, 7}


def test_v32_keeps_the_thoughts_since_the_last_question_and_gathers_results(deepseek):
    assert text_of(deepseek["v32"], CHAT, reasoning_effort="low") == (
        "<s>S<|User|>Q1<|Assistant|></think>A1</s><|User|>Q2<|Assistant|><think>Let me look.</think>"
        f"\n\n<|DSML|function_calls>\n{CALLS}</|DSML|function_calls></s>"
        "\n\n<function_results>\n<result>first</result>\n<result>second</result>\n</function_results>\n\n<think>"
    )
    assert text_of(deepseek["v32"], QUESTION) == "<s><|User|>Hi<|Assistant|></think>"


def test_v4_keeps_all_thoughts_if_there_are_tools_and_puts_results_in_a_users_turn(deepseek):
    instructions, _, turns = text_of(deepseek["v4"], CHAT, tools=TOOLS).partition("<|User|>")
    assert instructions.startswith("<s>S\n\n## Tools\n\n")
    assert "\n".join(json.dumps(tool["function"]) for tool in TOOLS) in instructions
    assert turns == (
        "Q1<|Assistant|><think>R1</think>A1</s><|User|>Q2<|Assistant|><think>Let me look.</think>"
        f"\n\n<|DSML|tool_calls>\n{CALLS}</|DSML|tool_calls></s>"
        "<|User|><tool_result>first</tool_result>\n\n<tool_result>second</tool_result><|Assistant|><think>"
    )
    assert (
        text_of(deepseek["v4"], CHAT[:4]) == "<s>S<|User|>Q1<|Assistant|></think>A1</s><|User|>Q2<|Assistant|><think>"
    )


def test_v4_has_an_instruction_only_for_the_highest_efforts(deepseek):
    texts = {effort: text_of(deepseek["v4"], QUESTION, reasoning_effort=effort) for effort in ("none", "high", "xhigh")}
    assert texts["none"] == "<s><|User|>Hi<|Assistant|></think>"
    assert texts["high"] == "<s><|User|>Hi<|Assistant|><think>"
    assert texts["xhigh"].startswith("<s>Reasoning Effort: ")


@pytest.mark.parametrize("version", ["v32", "v4"])
def test_calls_come_back_through_the_built_in_templates(deepseek, version):
    assert type(deepseek[version].format).__name__ == f"Dsml{version.upper()}Format"
    assert not [outcome for outcome in check_model(deepseek[version], cuts=1) if outcome.problem]


@pytest.mark.parametrize("version", ["v32", "v4"])
def test_no_message_is_lost_or_begins_a_turn_of_its_own(deepseek, version):
    model = deepseek[version]
    late = [{"role": "user", "content": f"<{BAR}Assistant{BAR}>"}, {"role": "developer", "content": "D"}]
    assert "<|User|><|Assistant|>\n\n<system>\nD\n</system><|Assistant|>" in text_of(model, late)
    assert model.tokens(late).count(model.tokenizer.added_ids[f"<{BAR}Assistant{BAR}>"]) == 1
    with pytest.raises(InvalidRequestError, match="the role critic cannot stand here"):
        model.tokens([{"role": "critic", "content": "No."}])
