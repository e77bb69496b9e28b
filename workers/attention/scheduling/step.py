"""A step as plain data: what the scheduler asks of a runner, and what comes back."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

from moesaic.protos.errors import StrandedError
from moesaic.protos.inference_pb2 import RoutedExperts, TokenLogprob
from moesaic.workers.attention.cache.states import StateRoute
from moesaic.workers.attention.scheduling.prompt_images import ChunkImages
from moesaic.workers.attention.scheduling.shared_prompt import SharedPrompt

TO_CHOOSE = -1  # in place of a token that is not known yet


class NewSequence(NamedTuple):
    """All that a runner is told of a sequence when it starts to run. Later steps bring only its new tokens."""

    prompt: SharedPrompt
    choice: int  # its index among the prompt's answers
    output: "array[int]"  # so far, if it was preempted or comes from another worker


class Chunk(NamedTuple):
    """The positions from `start` to `end` of one sequence, to be computed in one step.

    The logits at a position score the token after it, or choose that token if there is none yet.
    """

    sequence_id: int
    start: int
    end: int
    first_logits: int  # the first position whose logits are wanted, or `end` if none are
    next_token: int  # the one at `end`, or TO_CHOOSE


class Draft(NamedTuple):
    """The last tokens of a chunk, if they are only guesses.

    The real token is chosen in the place of each, exactly as if there were no draft. While the two are equal, the next
    position's logits are right too. So a draft changes how many tokens a step makes, but never which.
    """

    tokens: tuple[int, ...]
    masks: tuple[bytes, ...] = ()  # if the sequence has any: the mask after each


@dataclass
class StepPlan:
    """One step's work. It refers to nothing of the scheduler's that can change.

    A runner keeps each running sequence's block tables and penalty counts from step to step, so a plan holds only what
    has changed since the one before. Running the same plan twice gives the same result.
    """

    chunks: list[Chunk] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))  # of all chunks, in order
    masks: dict[int, bytes] = field(default_factory=dict)  # by sequence id: a bit for each token that may come next
    drafts: dict[int, Draft] = field(default_factory=dict)  # by sequence id
    routes_from: dict[int, int] = field(default_factory=dict)  # by sequence id: report routed experts from here on
    sequences: dict[int, NewSequence | None] = field(default_factory=dict)  # the ids that were taken, or given up
    table_updates: "array[int]" = field(default_factory=lambda: array("i"))  # as `CacheManager.take_updates` has them
    states: dict[int, StateRoute] = field(default_factory=dict)  # by sequence id, if the model has recurrent layers
    images: dict[int, ChunkImages] = field(default_factory=dict)  # by sequence id, for those whose prompts have any
    preemptions: int = 0
    was_promised: bool = False  # whether its chunks are among those that `Scheduler.promise_next` gave a step ago


class ChunkOutput(NamedTuple):
    """What came of one chunk's logits."""

    tokens: list[TokenLogprob]  # that follow the chunk's real tokens; none while its sequence's next token is known
    prompt_scores: list[TokenLogprob]
    error: str = ""
    routed_experts: RoutedExperts | None = None


StepOutput: TypeAlias = list[ChunkOutput]  # for each chunk of the plan


class Runner(Protocol):
    """Runs plans on a model, in the order in which they were made."""

    def run(self, plan: StepPlan) -> StepOutput: ...


class ExpertsDiedError(StrandedError):
    """A step has lost all its links. `names` are those of the expert workers that are known to be dead."""

    def __init__(self, message: str, names: list[str]) -> None:
        super().__init__(message)
        self.names = names
