import dataclasses
import shutil

import pytest

from moesaic.protos.errors import CheckpointError, UnavailableError
from moesaic.workers.experts.worker import ExpertWorker
from moesaic.workers.models.checkpoint import read_tensors
from moesaic.workers.models.checkpoint.read_tensors import read_tensor
from moesaic.workers.models.model import open_model
from tests.support.clusters import local_layout, start_cluster


def test_a_worker_reads_only_its_own_experts(tiny, monkeypatch):
    read, original = set(), read_tensors.read_extents
    monkeypatch.setattr(
        read_tensors, "read_extents", lambda extents, *rest: read.update(extents) or original(extents, *rest)
    )
    ExpertWorker(local_layout(tiny).workers[-1].settings, [(0, 3), (2, 7)]).close()
    layers = open_model(tiny).weights.moe_layers
    assert read == {*layers[0].experts[3].extents, *layers[2].experts[7].extents}


def test_a_worker_refuses_another_checkpoint(tiny):
    settings = dataclasses.replace(local_layout(tiny).workers[-1].settings, fingerprint="other")
    with pytest.raises(CheckpointError, match="not the checkpoint that the cluster serves"):
        ExpertWorker(settings, [])


def test_a_shard_cut_short_after_it_was_checked_is_named(tiny, tmp_path):
    model = open_model(shutil.copytree(tiny, tmp_path / "model"))
    (model.folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"model\.safetensors was cut short"):
        read_tensor(model.weights.embedding, None)


@pytest.mark.parametrize(
    "settings",
    [{}, {"experts.workers": 2}, *({"experts.workers": 2, "exchange.link": link} for link in ("tcp", "gloo"))],
    ids=str,
)
def test_a_client_is_told_which_shard_broke_while_it_served(tiny, tmp_path, cache_home, settings):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with start_cluster(folder, settings | {"experts.dram": "200KiB", "experts.disk_cache": "off"}) as cluster:
        assert cluster.client.generate("hello", max_tokens=2).token_ids
        (folder / "model.safetensors").write_bytes(b"")
        with pytest.raises(UnavailableError, match=r"model/model\.safetensors was cut short"):
            cluster.client.generate("another prompt", max_tokens=2)
