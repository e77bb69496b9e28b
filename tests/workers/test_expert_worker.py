import dataclasses
import shutil

import pytest

from moesaic.protos.errors import CheckpointError
from moesaic.workers.experts.worker import ExpertWorker
from moesaic.workers.models import tensors
from moesaic.workers.models.families import open_model
from moesaic.workers.models.tensors import read_tensor
from tests.support.clusters import local_layout


def test_a_worker_reads_only_its_own_experts(tiny, monkeypatch):
    read = []
    monkeypatch.setattr(tensors, "read_tensor", lambda extent, dtype: read.append(extent) or read_tensor(extent, dtype))
    ExpertWorker(local_layout(tiny).workers[-1].settings, [(0, 3), (2, 7)]).close()
    layers = open_model(tiny).weights.layers
    assert read == [part for e in (layers[0].experts[3], layers[2].experts[7]) for part in (e.gate, e.up, e.down)]


def test_a_worker_refuses_another_checkpoint(tiny):
    settings = dataclasses.replace(local_layout(tiny).workers[-1].settings, fingerprint="other")
    with pytest.raises(CheckpointError, match="not the checkpoint that the cluster serves"):
        ExpertWorker(settings, [])


def test_a_shard_cut_short_after_it_was_checked_is_named(tiny, tmp_path):
    model = open_model(shutil.copytree(tiny, tmp_path / "model"))
    (model.folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"model\.safetensors was cut short"):
        read_tensor(model.weights.embedding, None)
