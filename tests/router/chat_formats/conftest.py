"""Models that consist of a template."""

import functools

import pytest

from bench.harness.template_model import TemplateModel, usual_tokens
from tests.router.chat_formats.small_templates import TEMPLATES


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """A function from a template, or the name of a small one, to its model."""

    @functools.cache
    def build(template, marker_tokens=True):
        template = TEMPLATES.get(template, template)
        markers = usual_tokens(template) if marker_tokens else []
        return TemplateModel(tmp_path_factory.mktemp("model"), template, markers)

    return build
