"""Whether a deployment takes images, and where its first encoder workers go.

They get the room that the other workers leave, so those have the same sizes with and without them.
"""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.node_assignment import Node, NodePacker, Resources, Taken
from moesaic.cluster.layout.pool_sizes import count_groups, encoder_pool, most_groups
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.images import ImageSettings
from moesaic.protos.contracts.roles import Role
from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.footprint import encoder_bytes, image_rows_bytes
from moesaic.workers.models.model import Model
from moesaic.workers.models.vision import image_settings, tower_tensors

NOT_WANTED = "encoder.workers is 0"
_MOST_AUTO_THREADS = 16


class NoImagesError(ConfigError):
    """A deployment can serve only text. The message continues a sentence about its model."""


class Encoders(NamedTuple):
    """A deployment's first encoder workers."""

    images: ImageSettings
    workers: list[tuple[Resources, Node]]  # in the order of their numbers
    threads: int
    rows_bytes: int  # that each attention or prefill worker needs beside all else

    @property
    def encoding(self) -> str:
        """Everything that decides the bits of an image's rows, for `AttentionSettings.encoding`."""
        return repr((self.images, self.threads, *map(version, ("torch", "transformers", "pillow"))))

    def with_rows(self, need: Resources) -> Resources:
        return replace(need, reserved_bytes=need.reserved_bytes + self.rows_bytes) if need.role.attends else need


def can_take_images(config: Config, model: Model) -> bool:
    try:
        _image_settings(config, model)
    except NoImagesError:
        return False
    return True


def fit_encoders(
    config: Config, model: Model, dtype: str, taken: Taken, nodes: Sequence[Node], kv_dram_bytes: int
) -> Encoders:
    """Place the encoder workers in the room that the deployment's other workers and their KV tiers leave."""
    encoders = Encoders(_image_settings(config, model), [], 0, image_rows_bytes(model.spec, dtype))
    attending = {node.id: node for need, node in taken if need.role.attends}
    tiers = [(Resources(Role.ATTENTION, "cpu", kv_dram_bytes), node) for node in attending.values()]
    packer = NodePacker(nodes, [(encoders.with_rows(need), node) for need, node in taken], most_groups(config), tiers)
    if any(packer.free_bytes(node) < 0 for node in attending.values()):
        raise NoImagesError(f"an attention worker needs {format_size(encoders.rows_bytes)} more for images' rows")
    size_bytes = encoder_bytes(sum(own.elements for own in tower_tensors(model).values()))
    for group in range(count_groups(config)):
        for _ in encoder_pool(config).numbers(group):
            need = Resources(Role.ENCODER, "cpu", size_bytes, group=group)
            if not (node := packer.choose_node(need)):
                raise NoImagesError(f"an encoder worker needs {format_size(size_bytes)}, and no node has that left")
            packer.add(need, node)
            encoders.workers.append((need, node))
    cores = min(node.cpus for _, node in encoders.workers)
    auto_threads = min(max(cores // 2, 1), _MOST_AUTO_THREADS)  # the other cores keep the streams going
    return encoders._replace(threads=or_auto(config.encoder.threads, auto_threads))


def _image_settings(config: Config, model: Model) -> ImageSettings:
    try:
        images = image_settings(model, config.encoder.max_image_tokens)
    except CheckpointError as error:
        raise NoImagesError(str(error)) from None
    if not config.encoder.workers:
        raise NoImagesError(NOT_WANTED)
    return images
