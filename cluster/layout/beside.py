"""Laying a deployment out on nodes that other deployments use too."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.encoders import NOT_WANTED
from moesaic.cluster.layout.initial import Layout, lay_out
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources, Taken
from moesaic.cluster.layout.pool_sizes import with_encoders, with_sizes
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import ConfigError
from moesaic.workers.models.model import Model


def lay_out_beside(config: Config, model: Model, nodes: Sequence[Node], taken: Taken, number: int) -> Layout:
    """The layout of the deployment with this number, in the room that others leave."""
    packer = NodePacker(nodes, others=taken)
    left = [replace(node, memory_bytes=max(packer.free_bytes(node), 0), gpus=packer.free_gpus(node)) for node in nodes]
    if any(node.gpus for node in nodes):  # so that "auto" does not fall back to CPUs once the GPUs are taken
        attention = config.attention.model_copy(update={"device": or_auto(config.attention.device, "cuda")})
        config = config.model_copy(update={"attention": attention})
    layout = lay_out(config, model, left, number, taken)
    whole = {node.id: node for node in nodes}
    return replace(layout, workers=[replace(worker, node=whole[worker.node.id]) for worker in layout.workers])


def lay_out_all(listed: Sequence[tuple[Config, Model]], nodes: Sequence[Node]) -> list[Layout]:
    """The layouts that a cluster starts with. The first deployment gets what the others leave."""
    if len(listed) == 1:
        return [lay_out(*listed[0], nodes)]
    # An encoder pool that nobody has asked for must not take the memory that another model needs.
    for_text = [(with_encoders(own, or_auto(own.encoder.workers, 0)), model) for own, model in listed]
    layouts = _lay_out_several(for_text, nodes)
    if any(model.spec.vision for _, model in listed):
        with contextlib.suppress(ConfigError):
            with_images = _lay_out_several(listed, nodes)
            if sum(map(_dram_bytes, with_images)) >= sum(map(_dram_bytes, layouts)):
                return with_images
    return [_explained(layout, config) for layout, (config, _) in zip(layouts, listed, strict=True)]


def _explained(layout: Layout, config: Config) -> Layout:
    """Give the real reason for taking no images, where "auto" was turned into no encoder workers to save memory."""
    if config.encoder.workers != "auto" or layout.deployment.why_no_images != NOT_WANTED:
        return layout
    reason = "its encoder worker needs memory that the other deployments have"
    return replace(layout, deployment=replace(layout.deployment, why_no_images=reason))


def _lay_out_several(listed: Sequence[tuple[Config, Model]], nodes: Sequence[Node]) -> list[Layout]:
    if any(node.numa for node in nodes) and not any(node.gpus for node in nodes):
        # A copy of one model for each NUMA node must not take the memory that another model needs.
        with contextlib.suppress(ConfigError):
            layouts = _lay_out_in_turn(listed, nodes)
            if not any(layout.has_tiers for layout in layouts):
                return layouts
        listed = [(with_sizes(own, or_auto(own.attention.workers, 1), own.experts.workers), m) for own, m in listed]
    return _lay_out_in_turn(listed, nodes)


def _lay_out_in_turn(listed: Sequence[tuple[Config, Model]], nodes: Sequence[Node]) -> list[Layout]:
    layouts = []
    taken: list[tuple[Resources, Node]] = []
    for number, (config, model) in reversed(list(enumerate(listed, 1))):
        if number > 1 and any(node.gpus for node in nodes):  # "auto" would take all GPUs
            config = with_sizes(config, or_auto(config.attention.workers, 1), or_auto(config.experts.workers, 0))
        try:
            layouts.append(lay_out_beside(config, model, nodes, taken, number))
        except ConfigError as error:
            raise ConfigError(f"{config.model}: {error}") from None
        taken += [(worker.need, worker.node) for worker in layouts[-1].workers]
    return layouts[::-1]


def at_full_size(config: Config, model: Model, nodes: Sequence[Node], taken: Taken, full: Layout) -> Layout | None:
    """A layout beside the `taken` room that is as good as `full`, which had more room, or None if there is none."""
    first_group = [worker.need for worker in full.workers if not worker.need.group]
    counts = Counter(need.role for need in first_group)
    config = with_sizes(config, counts[Role.ATTENTION], counts[Role.EXPERT], counts[Role.PREFILL])
    config = with_encoders(config, counts.get(Role.ENCODER))
    attention: dict[str, object] = {"device": first_group[0].device}
    if not first_group[0].gpus:
        attention["kv_cache"] = full.attention.kv_cache_bytes
        attention["weights"] = full.attention.weights_bytes or full.weights.dense_bytes
    changes = {
        "attention": config.attention.model_copy(update=attention),
        "experts": config.experts.model_copy(update={"device": full.last_with_experts.need.device}),
    }
    try:
        layout = lay_out_beside(config.model_copy(update=changes), model, nodes, taken, full.deployment.number)
    except ConfigError:
        return None
    return layout if _dram_bytes(layout) >= _dram_bytes(full) else None


def _dram_bytes(layout: Layout) -> int:
    return sum(worker.need.dram_bytes for worker in layout.workers)
