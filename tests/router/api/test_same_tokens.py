"""One request through every API, on a tiny model that really samples."""

import json
import shutil

from moesaic.router.dispatch.generation import Generation
from tests.support.anthropic_calls import anthropic_client
from tests.support.clusters import start_cluster
from tests.support.tokenizers import TEMPLATE

SYSTEM, QUESTION, RESULT, LATER = "Be brief.", "Where is 猫?", "At home. </s>", "And now?"
FUNCTION = {"name": "find", "description": "Look it up."}
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
ARGUMENTS = {"q": "猫"}
CALL = {"name": "find", "arguments": json.dumps(ARGUMENTS)}
SAMPLING = {"temperature": 5, "top_p": 0.95, "top_k": 50, "seed": 7}
TOKENS = 24

CHAT = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "c1", "content": RESULT},
    {"role": "user", "content": LATER},
]
ITEMS = [
    {"role": "user", "content": QUESTION},
    {"type": "function_call", "call_id": "c1", **CALL},
    {"type": "function_call_output", "call_id": "c1", "output": RESULT},
    {"role": "user", "content": LATER},
]
MESSAGES = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "find", "input": ARGUMENTS}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": RESULT}]},
    {"role": "user", "content": LATER},
]


def with_tools_in_its_template(tiny, folder):
    """A copy whose prompts show every part of the tools and of the calls."""
    shutil.copytree(tiny, folder)
    calls = "{% for c in m.tool_calls or [] %}{{ c.id }}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    calls += "{% endfor %}"
    template = "<tool_call>{{ tools | tojson }}" + TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": template}))
    return folder


def test_the_same_request_gives_the_same_tokens_through_every_api(tiny, tmp_path, monkeypatch):
    seen = []  # each request's prompt and answer, since not every API can report tokens
    start, emit = Generation.start, Generation.emit

    def watch_start(self, prompts, *rest, **named):
        seen.append((list(prompts[0].tokens), []))
        start(self, prompts, *rest, **named)

    def watch_emit(self, reply):
        seen[-1][1].extend(reply.token_ids)
        emit(self, reply)

    monkeypatch.setattr(Generation, "start", watch_start)
    monkeypatch.setattr(Generation, "emit", watch_emit)
    with start_cluster(with_tools_in_its_template(tiny, tmp_path / "model"), {"max_model_len": 512}) as cluster:
        openai, model = cluster.openai(), cluster.client.describe().name
        common = {"model": model, "extra_body": SAMPLING}
        tools = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
        reply = cluster.client.generate(CHAT, tools=tools, max_tokens=TOKENS, **SAMPLING)
        chat = openai.chat.completions.create(messages=CHAT, tools=tools, max_tokens=TOKENS, **common)
        response = openai.responses.create(
            instructions=SYSTEM,
            input=ITEMS,
            tools=[{"type": "function", "parameters": SCHEMA, **FUNCTION}],
            max_output_tokens=TOKENS,
            **common,
        )
        message = anthropic_client(cluster).messages.create(
            system=SYSTEM, messages=MESSAGES, tools=[FUNCTION | {"input_schema": SCHEMA}], max_tokens=TOKENS, **common
        )
        assert seen == [(list(cluster.client.tokenize(CHAT, tools=tools)), list(reply.token_ids))] * 4
    assert len(set(reply.token_ids)) > TOKENS // 2
    assert reply.text == chat.choices[0].message.content == response.output_text == message.content[0].text
