"""What both kinds of worker do first."""

import torch

from moesaic.protos.errors import CheckpointError
from moesaic.protos.settings import WorkerSettings
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.kernels.select import load_kernels
from moesaic.workers.models.families import Model, open_model


def open_model_and_kernels(settings: WorkerSettings) -> tuple[Model, Kernels]:
    model = open_model(settings.folder)
    if model.fingerprint != settings.fingerprint:
        raise CheckpointError(
            f"{settings.folder} on {settings.host} is not the checkpoint that the cluster serves"
            f" (fingerprint {model.fingerprint}, not {settings.fingerprint})"
        )
    return model, load_kernels(settings.kernels, getattr(torch, settings.dtype), settings.threads)
