import json
import subprocess
import sys
from pathlib import Path

import pytest

from moesaic.workers.models.config.model_config import ModelConfig
from moesaic.workers.models.model import describe_model
from moesaic.workers.models.old_popularity_name import old_popularity_name

# Configs, each with the name that it had while the name came from a flat description of the model.
OLD_NAMES = json.loads(Path(__file__).with_name("old_popularity_names.json").read_text())


@pytest.mark.parametrize("case", OLD_NAMES, ids=lambda case: case["config"]["model_type"])
def test_every_familys_stored_hot_experts_are_still_found(tmp_path, case):
    (tmp_path / "config.json").write_text(json.dumps(case["config"]))
    assert old_popularity_name(ModelConfig.read(tmp_path), describe_model(tmp_path), "digest") == case["name"]


def test_opening_a_model_does_not_import_torch(tiny):
    program = (
        "import pathlib, sys; from moesaic.workers.models.model import open_model;"
        "open_model(pathlib.Path(sys.argv[1])); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tiny], text=True) == "False\n"
