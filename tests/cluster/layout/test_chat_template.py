"""The setting `chat.template`."""

import pytest

from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.config_to_settings import deployment_settings
from moesaic.protos.errors import ConfigError
from moesaic.workers.models.model import open_model

TEMPLATE = "{% for m in messages %}猫\n{{ m | tojson }}{% break %}{% endfor %}"


def template_from(path, folder):
    return deployment_settings(load_config(None, [f"chat.template={path}"]), open_model(folder), 1).chat.template


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_is_read_however_an_editor_saved_it(tiny, tmp_path, encoding):
    path = tmp_path / "own.jinja"
    path.write_text(TEMPLATE, encoding, newline="\r\n")
    assert template_from(path, tiny) == TEMPLATE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "does not use `messages`"),
        ("{{ messages }}\n{% endfor %}", "line 2: .*endfor"),
        ('{"chat_template": "{{ messages }}"}', "it is JSON"),
    ],
)
def test_a_missing_or_broken_file_is_refused_by_name(tiny, tmp_path, text, cause):
    path = tmp_path / "own.jinja"
    if text is not None:
        path.write_text(text)
    with pytest.raises(ConfigError, match=f"own.jinja.*{cause}"):
        template_from(path, tiny)
