"""Experts are found and read alike, however a checkpoint lays them out."""

import pytest
import torch
from safetensors.torch import save_file

from moesaic.protos.errors import CheckpointError
from moesaic.workers.kernels.formats import SILU, Activation, ExpertFormat
from moesaic.workers.models.checkpoint.expert_storage import PlainExperts
from moesaic.workers.models.checkpoint.find_matrix import Matrices
from moesaic.workers.models.checkpoint.index import Checkpoint
from moesaic.workers.models.checkpoint.layer_tensors import LayerTensors
from moesaic.workers.models.checkpoint.read_tensors import read_expert, read_tensor

PREFIX = "model.layers.0."
EXPERTS, WIDTH = 3, 8
RELU2 = Activation("relu2")


def layer_of(folder, tensors):
    save_file({PREFIX + name: own.contiguous() for name, own in tensors.items()}, folder / "model.safetensors")
    return LayerTensors(Matrices(Checkpoint(folder)), PREFIX, 2 * WIDTH)


def apart(parent, **stacks):
    return {
        f"{parent}experts.{e}.{name}.weight": own[e].clone() for name, own in stacks.items() for e in range(EXPERTS)
    }


def stacked(gate, up, down):
    return {"experts.gate_up_proj": torch.cat([gate, up], dim=1), "experts.down_proj": down}


def transposed(gate, up, down):
    return {name: stack.mT for name, stack in stacked(gate, up, down).items()}


LAYOUTS = {
    "stacked": (SILU, stacked),
    "transposed": (SILU, transposed),
    "apart": (SILU, lambda gate, up, down: apart("", gate_proj=gate, up_proj=up, down_proj=down)),
    "other parent": (SILU, lambda gate, up, down: apart("moe.", gate_proj=gate, up_proj=up, down_proj=down)),
    "ungated": (RELU2, lambda gate, up, down: apart("", up_proj=up, down_proj=down)),
    "ungated stacked": (RELU2, lambda gate, up, down: {"experts.up_proj": up, "experts.down_proj": down}),
}


@pytest.mark.parametrize("inner", [WIDTH // 2, WIDTH, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_matrices(tmp_path, layout, inner):
    activation, lay_out = LAYOUTS[layout]
    stacks = [*torch.randn(2, EXPERTS, inner, WIDTH), torch.randn(EXPERTS, WIDTH, inner)]
    storage = PlainExperts(transposed=activation.is_gated, other_parents=("moe",))
    experts = storage.locate(layer_of(tmp_path, lay_out(*stacks)), "", EXPERTS, WIDTH, inner, activation)
    assert [expert.format for expert in experts] == [ExpertFormat(WIDTH, inner, activation=activation)] * EXPERTS
    for index, expert in enumerate(experts):
        for read, stack in zip(read_expert(expert, torch.float32), stacks[-activation.matrices :], strict=True):
            assert torch.equal(read, stack[index])


def test_transposed_stacks_are_refused_unless_the_family_has_them(tmp_path):
    layer = layer_of(tmp_path, transposed(*torch.randn(3, EXPERTS, WIDTH, WIDTH)))
    with pytest.raises(CheckpointError, match=r"gate_up_proj .* has shape"):
        PlainExperts().locate(layer, "", EXPERTS, WIDTH, WIDTH, SILU)


def test_a_table_of_integers_is_read(tmp_path):
    table = torch.randint(256, (7, 2))
    extent = layer_of(tmp_path, {"tid2eid": table}).integers("tid2eid", 7, 2)
    assert torch.equal(read_tensor(extent, torch.int32), table.int())
