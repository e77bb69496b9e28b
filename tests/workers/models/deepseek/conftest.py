import functools

import pytest

from tests.workers.models.deepseek.checkpoints import write_sparse


@pytest.fixture(scope="package")
def published(tmp_path_factory):
    """A function from a family with sparse attention to its tiny checkpoint."""
    return functools.cache(lambda family: write_sparse(tmp_path_factory.mktemp(family), family))
