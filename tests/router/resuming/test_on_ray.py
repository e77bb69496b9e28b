import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import write_granite
from tests.support.tokenizers import write_chat_tokenizer


@pytest.mark.slow
def test_streams_with_tools_and_schemas_survive_killed_routers_with_two_addresses_and_with_one(tmp_path):
    folder = write_chat_tokenizer(write_granite(tmp_path), "hermes")
    command = [sys.executable, "-m", "bench.router_loss", "--model", folder, "--kills=1", "--no-targets"]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "; 0 failed or changed" in result.stdout
