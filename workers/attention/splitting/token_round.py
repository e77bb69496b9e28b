"""The owner's side of a step that is split by tokens."""

import time
from array import array
from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from moesaic.protos.admin_pb2 import SplitStatus
from moesaic.workers.attention.cache.states import NO_STATE
from moesaic.workers.attention.scheduling import sequence as sequences
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.step import Chunk, StepPlan
from moesaic.workers.attention.splitting.helper import Helper
from moesaic.workers.attention.splitting.messages import Kind
from moesaic.workers.attention.splitting.pieces import Holding, Pieces, Span, as_bytes
from moesaic.workers.attention.splitting.team import Team
from moesaic.workers.exchange.siblings.channel import Message
from moesaic.workers.kernels.memory import upload
from moesaic.workers.models.decoder import LayerMixing
from moesaic.workers.models.layers.layer import Cache, TokenMixer


def shareable_end(sequence: sequences.Sequence) -> int:
    """The end of what helpers may compute. They return no logits, so it is before any position that needs some."""
    return min(sequence.next_logits, sequence.length - 1)


class TokenRound:
    """Gives helpers the ranges that follow a chunk, and adopts what they compute. The owner's own place is 0."""

    may_cut = True

    def __init__(
        self, team: Team, helpers: list[Helper], scheduler: Scheduler, pieces: Pieces, plan: StepPlan, chunk: Chunk
    ) -> None:
        self._team = team
        self._scheduler = scheduler
        self._pieces = pieces
        self._sequence = sequence = scheduler.running[chunk.sequence_id]
        state = plan.states[sequence.id].last if plan.states else NO_STATE
        self._holding = Holding(scheduler.cache.blocks_of(sequence.id), state)
        self._number = team.new_round()
        self._started_s = time.monotonic()
        self._ends = ends = [chunk.end]  # of each worker's range
        self._helpers = []
        for helper in helpers:
            end = min(ends[-1] + len(plan.token_ids), shareable_end(sequence))
            if end > ends[-1]:  # only the state at the end of a range comes back
                ends.append(scheduler.cache.next_snapshot(sequence.id, ends[-1], end))
                self._helpers.append(helper)
        for place, helper in enumerate(self._helpers, 1):
            helper.relay = partial(self._relay, self._helpers[place:])
            tokens = self._as_payload(sequence.tokens(ends[place - 1], ends[place]))
            helper.send(Message(Kind.TOKENS, (self._number, helper.held_tokens, *ends[: place + 1]), tokens))

    def mixing(self, is_first: bool, is_last: bool) -> LayerMixing:
        return self._mix_and_send if is_last else lambda layer, mixer, rows, caches: mixer.mix(rows, caches)

    def void(self) -> None:
        for helper in self._helpers:
            helper.relay = None
            helper.void(self._number)
        self._helpers = []

    def finish(self, counts: SplitStatus) -> None:
        """Adopt the helpers' ranges, once the step is committed.

        It waits about as long as the owner would take to compute a range.
        """
        ended_s = time.monotonic()
        until_s = 2 * ended_s - self._started_s + self._team.grace_s
        place = 1
        while self._helpers and self._sequence.computed == self._ends[place - 1]:
            helper = self._helpers[0]
            span = Span(self._ends[place - 1], self._ends[place])
            routes = helper.take(Kind.DONE, (self._number,), until_s)
            layers = [helper.take(Kind.DATA, (self._number, layer, place), 0) for layer in self._pieces.layers]
            payloads = [own for own in layers if own is not None]
            if routes is None or len(payloads) < len(layers):
                counts.lost_parts += 1
                helper.invested_s += time.monotonic() - ended_s
                self._team.dismiss(helper, has_failed=True)
                break
            if not self._scheduler.adopt(self._sequence, span.end, partial(self._fill, span, payloads, routes)):
                break
            counts.shared_tokens += span.end - span.start
            helper.held_tokens = span.end
            helper.relay = None
            del self._helpers[0]
            place += 1
        self.void()  # the later ranges follow from one that has not come

    def _mix_and_send(self, layer: int, mixer: TokenMixer, rows: Tensor, caches: Sequence[Cache]) -> Tensor:
        result = mixer.mix(rows, caches)
        for helper in self._helpers:
            payload = self._pieces.read(
                [layer], Span(helper.held_tokens, self._ends[0], is_context=True), self._holding
            )
            helper.send(Message(Kind.DATA, (self._number, layer, 0), payload))
        return result

    def _relay(self, later: list[Helper], message: Message) -> None:
        for helper in later if message.numbers[0] == self._number else ():
            helper.send(message)

    def _fill(self, span: Span, payloads: list[Tensor], routes: Tensor, state: int) -> None:
        holding = self._holding._replace(state=state)
        for layer, payload in zip(self._pieces.layers, payloads, strict=True):
            self._pieces.write([layer], span, holding, payload)
        self._pieces.write_routes(span, holding, routes)

    def _as_payload(self, tokens: "array[int]") -> Tensor:
        return as_bytes(upload(np.asarray(tokens), self._pieces.device))
