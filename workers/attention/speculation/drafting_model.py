"""Loading the model that drafts, if there is one, and putting a worker's speculation together."""

from typing import NamedTuple, Self

from moesaic.protos.contracts.settings import AttentionSettings
from moesaic.workers.attention.execution.build_runner import build_companion
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.speculation.model_drafters import PredictionDrafter, SmallModelDrafter
from moesaic.workers.attention.speculation.speculator import Drafter, Speculator
from moesaic.workers.attention.speculation.step_costs import StepCosts
from moesaic.workers.attention.speculation.suffix import SuffixDrafter
from moesaic.workers.experts.local_experts import LocalExperts
from moesaic.workers.models.decoder import Decoder
from moesaic.workers.models.drafting import as_draft_model, prediction_model
from moesaic.workers.models.model import Model, open_model
from moesaic.workers.models.prediction import PredictionDecoder


class DraftingModel(NamedTuple):
    """A small model or a prediction layer that makes drafts.

    All its weights are in the attention worker, so that a draft takes no round trip and needs no failover.
    """

    decoder: Decoder
    experts: LocalExperts
    fingerprint: str

    @classmethod
    def load(cls, model: Model, main: Decoder, settings: AttentionSettings) -> Self | None:
        speculation = settings.speculation
        if speculation.method == "mtp":
            own, inputs = prediction_model(model)
            decoder: Decoder = PredictionDecoder(own, inputs, main, settings.max_model_len, settings.max_batch_tokens)
        elif speculation.draft_folder:
            own = as_draft_model(open_model(speculation.draft_folder), model)
            decoder = Decoder(own, main.kernels, settings.max_model_len)
        else:
            return None
        return cls(decoder, LocalExperts(own, main.kernels, settings.max_batch_tokens), own.fingerprint)


def build_speculator(
    settings: AttentionSettings, scheduler: Scheduler, runner: ModelRunner, drafting: DraftingModel | None
) -> Speculator | None:
    speculation = settings.speculation
    if speculation.method == "off":
        return None
    drafter: Drafter = SuffixDrafter(limits_searches=not speculation.tokens)
    if drafting:
        forward = build_companion(drafting.decoder, drafting.experts, runner.forward.cache, settings)
        drafter = (PredictionDrafter if speculation.method == "mtp" else SmallModelDrafter)(scheduler, runner, forward)
    decoder = runner.forward.decoder
    return Speculator(scheduler, drafter, StepCosts(decoder.spec, decoder.kernels.device.type), speculation.tokens)
