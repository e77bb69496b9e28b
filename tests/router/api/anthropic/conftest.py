import pytest

from tests.support.scripted import ScriptedCluster
from tests.support.tokenizers import EOS, chat_tokenizer, write_chat_tokenizer


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """A scripted cluster with thoughts and tools. `says` sets its answer, and `prompt` is the last that it read."""
    tokenizer = chat_tokenizer("hermes")
    folder = write_chat_tokenizer(tmp_path_factory.mktemp("chat"), "hermes", thinks=True)
    config = folder / "tokenizer_config.json"
    config.write_text(config.read_text().replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}"))
    with ScriptedCluster(folder, context=1 << 15) as cluster:
        cluster.says = lambda text: setattr(cluster.script, "tokens", [*tokenizer.encode(text).ids, EOS])
        cluster.prompt = lambda: tokenizer.decode(cluster.script.prompts[-1], skip_special_tokens=False)
        yield cluster
