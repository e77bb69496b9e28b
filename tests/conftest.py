import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # tests start processes while gRPC runs, and those exec at once
# What the tests cache goes to a folder of their own. Models stay in the user's cache.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
CACHE_HOME = tempfile.TemporaryDirectory(prefix="moesaic-tests-")
os.environ["XDG_CACHE_HOME"] = CACHE_HOME.name
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")

SLOWEST_FILES = (
    "test_real_model.py",
    "test_resilience.py",
    "test_serve.py",
    "test_head_returns.py",
    "test_upgrade.py",
    "test_monitoring.py",
    "test_families.py",
    "test_install.py",
    "test_triton_compiles.py",
    "test_exactness.py",
    "test_accuracy.py",
    "test_invariance.py",
    "test_failover.py",
    "test_faults_at_every_step.py",
    "test_links.py",
    "test_with_a_cluster.py",
)


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="also emulate the kernel sets that this processor has")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)  # or one core would run the last alone
    gc.freeze()  # a collection over torch and transformers is a pause that short deadlines would notice


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    """For tests of tiers, which remember their hot experts there."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny float32 Granite with a byte-level tokenizer. Do not change it."""
    from tests.support.checkpoints import write_granite

    return write_granite(tmp_path_factory.mktemp("tiny"))
