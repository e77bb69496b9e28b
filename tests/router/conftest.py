import contextlib

import pytest

from tests.support.scripted import ScriptedCluster
from tests.support.tokenizers import byte_level, write_tokenizer


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(tmp_path, byte_level())


@pytest.fixture
def scripted(folder):
    """A function that starts a scripted cluster on whatever `folder` holds by then."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(ScriptedCluster(folder, **options))
