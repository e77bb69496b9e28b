"""One cluster serves one checkpoint: any changed byte is refused by name, and nothing else counts as a change."""

import fcntl
import hashlib
import os
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from moesaic.protos.errors import CheckpointError
from moesaic.protos.process.network import Address
from moesaic.router.server import RouterServer
from moesaic.workers.attention.worker import AttentionWorker
from moesaic.workers.experts.worker import ExpertWorker
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.checkpoint.read_tensors import read_tensor
from moesaic.workers.models.model import open_model
from tests.support.checkpoints import edit_json, write_granite
from tests.support.clusters import LOOPBACK, bits, local_layout, start_cluster

pytestmark = pytest.mark.usefixtures("cache_home")

GATE = "model.layers.1.block_sparse_moe.router.layer.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def edit_in_place(folder):
    """One bit of a gate. The file keeps its inode, its size and its modification time."""
    gate = Checkpoint(folder)[GATE]
    before = gate.path.stat()
    with gate.path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, gate.offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), gate.offset)
    os.utime(gate.path, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_and_chmod(folder):
    edit_in_place(folder)
    (folder / "model.safetensors").chmod(0o444)


def apply_fs_group(path):
    """What the kubelet does to each file of a volume at each mount, even if the group and the mode are right."""
    os.chown(path, -1, path.stat().st_gid)
    path.chmod(path.stat().st_mode)


HARMLESS = {
    "chmod": lambda path: path.chmod(0o444),
    "hard link": lambda path: os.link(path, path.parents[1] / "link"),
    "fsGroup": apply_fs_group,
    "an equal copy": lambda path: shutil.copy(path, path.parents[1] / "copy").replace(path),
}
SMALL_CHANGES = {
    "tokenizer.json has changed": lambda f: (f / "tokenizer.json").write_text(
        (f / "tokenizer.json").read_text().replace('"cat"', '"dog"')
    ),
    "tokenizer_config.json has changed": lambda f: edit_json(f / "tokenizer_config.json", chat_template="other"),
    "chat_template.jinja was added": lambda f: (f / "chat_template.jinja").write_text("other"),
    "generation_config.json has changed": lambda f: edit_json(f / "generation_config.json", eos_token_id=7),
    "generation_config.json is missing": lambda f: (f / "generation_config.json").unlink(),
    ": config.json has changed": lambda f: edit_json(f / "config.json", eos_token_id=7),
}


@pytest.mark.parametrize("edit", [edit_in_place, edit_and_chmod])
def test_a_new_worker_of_either_kind_refuses_one_changed_bit(folder, edit):
    layout = local_layout(folder, {"experts.workers": 1})
    edit(folder)
    with pytest.raises(CheckpointError, match=r"model\.safetensors has changed"):
        ExpertWorker(layout.first("expert").settings, []).close()
    with pytest.raises(CheckpointError, match=r"model\.safetensors has changed"):
        AttentionWorker(layout.first("attention").settings, layout.attention, {}, layout.placement).close()


def test_only_the_changed_shard_is_named(tmp_path):
    folder = write_granite(tmp_path / "model", save_options={"max_shard_size": "100KB"})
    settings = local_layout(folder).first("expert").settings
    edit_in_place(folder)
    with pytest.raises(CheckpointError, match=rf"serves: {Checkpoint(folder)[GATE].path.name} has changed\."):
        ExpertWorker(settings, []).close()


@pytest.mark.parametrize("message", SMALL_CHANGES)
def test_a_new_router_or_worker_refuses_a_changed_small_file(folder, message):
    layout = local_layout(folder)
    SMALL_CHANGES[message](folder)
    router = RouterServer(layout.router, Address(LOOPBACK, 0), Address(LOOPBACK, 0))
    try:
        with pytest.raises(CheckpointError, match=message):
            router.load_tokenizer()
    finally:
        router.close()
    with pytest.raises(CheckpointError, match=message):
        ExpertWorker(layout.first("expert").settings, []).close()


@pytest.mark.parametrize("touch", HARMLESS.values(), ids=HARMLESS)
def test_a_file_with_the_same_bytes_is_no_change(folder, touch):
    model = open_model(folder)
    touch(folder / "model.safetensors")
    for name in ("README.md", "results.json", "chat_template.jinja~"):
        (folder / name).write_text("{}")
    expected = load_file(folder / "model.safetensors")["model.norm.weight"]
    assert torch.equal(read_tensor(model.weights.ends.norm.stored, torch.float32), expected)
    assert open_model(folder).fingerprint == model.fingerprint


@pytest.mark.parametrize("edit", [edit_in_place, edit_and_chmod])
def test_a_read_notices_an_edit_that_hides_itself(folder, edit):
    model = open_model(folder)
    edit(folder)
    with pytest.raises(CheckpointError, match=r"model\.safetensors was changed"):
        read_tensor(model.weights.ends.norm.stored, torch.float32)


def test_a_tiered_worker_serves_the_same_bits_through_changes_of_mode_and_links(folder):
    settings = {"experts.workers": 1, "experts.dram": "200KiB", "attention.prefix_cache": False}
    with start_cluster(folder, settings | {"recovery_timeout_s": 3}) as cluster:
        options = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        expected = bits(cluster.client.generate("hello", **options))
        for touch in HARMLESS.values():
            touch(folder / "model.safetensors")
            assert bits(cluster.client.generate("hello", **options)) == expected


@pytest.fixture
def padded(folder):
    """With so many bytes behind its tensors that a whole read of the shard stands out."""
    os.truncate(folder / "model.safetensors", 16 << 20)
    return folder


def times_read(folder):
    """How often opening the model reads its shard whole."""
    before = psutil.Process().io_counters().read_chars
    open_model(folder)
    return (psutil.Process().io_counters().read_chars - before) // (folder / "model.safetensors").stat().st_size


def test_a_shard_is_hashed_once_and_its_record_is_safe_to_delete_or_damage(padded, cache_home):
    assert [times_read(padded), times_read(padded)] == [1, 0]
    expected = hashlib.sha256((padded / "model.safetensors").read_bytes()).hexdigest()
    [record] = cache_home.rglob("*.v1.*")
    whole = record.read_text()
    for content in ("", "[]", whole[:-9], whole.replace(expected, "x")):
        record.write_text(content)
        assert [times_read(padded), times_read(padded)] == [1, 0]
    shutil.rmtree(cache_home)
    cache_home.write_text("a file in the folder's place")
    assert open_model(padded).digests["model.safetensors"] == expected


def test_a_process_that_froze_while_it_hashed_holds_nobody_up(folder, cache_home):
    fingerprint = open_model(folder).fingerprint
    [record] = cache_home.rglob("*.v1.*")
    with record.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert open_model(folder).fingerprint == fingerprint


def test_a_hub_caches_names_are_not_taken_for_hashes(padded, tmp_path):
    fingerprint = open_model(padded).fingerprint
    shard = padded / "model.safetensors"
    blob = Path("..", "blobs", hashlib.sha256(shard.read_bytes()).hexdigest())
    edit_in_place(padded)
    (tmp_path / "blobs").mkdir()
    shard.rename(padded / blob)
    shard.symlink_to(blob)
    assert open_model(padded).fingerprint != fingerprint
