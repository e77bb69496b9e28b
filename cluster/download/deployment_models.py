"""Fetching all the checkpoints that one deployment's config names."""

from dataclasses import replace

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.cluster.layout.speculation import speculation_method
from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.model import Model


def fetch_for(config: Config, weights: bool) -> Model:
    """The model, with any draft model. `weights` is as for `fetch_model`."""
    draft = None
    if speculation_method(config) == "draft" and (name := config.speculation.draft_model):
        try:  # first, since it is the smaller download
            draft = fetch_model(name, None, config.stall_timeout_s, weights)
        except CheckpointError as error:
            raise CheckpointError(f"speculation.draft_model: {error}") from None
    model = fetch_model(config.model, or_auto(config.revision, None), config.stall_timeout_s, weights)
    return replace(model, draft=draft)
