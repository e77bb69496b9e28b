import pytest

from moesaic.protos.contracts.tenants import Tenant
from tests.support.scripted import ScriptedCluster
from tests.support.tokenizers import TEMPLATE, chat_tokenizer, write_tokenizer

# It shows everything that a template is given, so that equal prompts mean equal conversations.
FULL_TEMPLATE = "{% if tools %}{{ tools | tojson }} in <tool_call>{% endif %}" + TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}",
).replace("[assistant]", "{{ reasoning_effort or '' }}[assistant]")


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("responses"), chat_tokenizer("hermes"), FULL_TEMPLATE)


@pytest.fixture(scope="package")
def cluster(folder):
    router = {"tenants": (Tenant("ann", "ann-key"), Tenant("bob", "bob-key")), "stored_responses_bytes": 200_000}
    with ScriptedCluster(folder, router=router, batch_tokens=8192) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def client(cluster):
    return cluster.openai("ann-key")
