"""The owner's side of a decode step that is split by heads."""

import time
from collections.abc import Collection, Sequence
from typing import cast

import torch
from torch import Tensor

from moesaic.protos.admin_pb2 import SplitStatus
from moesaic.workers.attention.scheduling import sequence as sequences
from moesaic.workers.attention.scheduling.step import Chunk
from moesaic.workers.attention.splitting.helper import Helper
from moesaic.workers.attention.splitting.messages import Kind
from moesaic.workers.attention.splitting.pieces import as_bytes
from moesaic.workers.attention.splitting.team import Team
from moesaic.workers.exchange.siblings.channel import Message
from moesaic.workers.models.decoder import LayerMixing
from moesaic.workers.models.layers.layer import Cache, SeparableMixer, TokenMixer


class HeadRound:
    """Gives each helper a part of the heads, and computes a part itself as soon as its helper is late."""

    may_cut = False

    def __init__(
        self, team: Team, helpers: list[Helper], layers: Collection[int], sequence: sequences.Sequence, chunk: Chunk
    ) -> None:
        """The helpers must have all tokens before the chunk. `layers` are those that can be split."""
        self._team = team
        self._helpers = dict(enumerate(helpers, 1))  # by part, while they deliver
        self._parts = len(helpers) + 1
        self._layers = layers
        self._sequence = sequence
        self._number = team.new_round()
        self._lost_parts = 0
        for part, helper in self._helpers.items():
            helper.has_only_heads = True
            helper.send(Message(Kind.HEADS, (self._number, chunk.start, chunk.end, part, self._parts)))

    def mixing(self, is_first: bool, is_last: bool) -> LayerMixing:
        return self._mix

    def void(self) -> None:
        for helper in self._helpers.values():
            helper.void(self._number)
        self._helpers = {}

    def finish(self, counts: SplitStatus) -> None:
        """Count the round and note what the helpers now have. Call this once the step is committed."""
        counts.shared_steps += 1 if self._helpers else 0
        counts.lost_parts += self._lost_parts
        for helper in self._helpers.values():
            helper.held_tokens = self._sequence.computed  # which leaves out a rejected draft

    def _mix(self, layer: int, mixer: TokenMixer, rows: Tensor, caches: Sequence[Cache]) -> Tensor:
        if not self._helpers or layer not in self._layers:
            return mixer.mix(rows, caches)
        started_s = time.monotonic()
        request = Message(Kind.DATA, (self._number, layer, 0), as_bytes(rows))
        for helper in self._helpers.values():
            helper.send(request)
        separable = cast(SeparableMixer, mixer)
        attend = separable.open_heads(rows, caches)
        parts = [attend(0, self._parts)]
        until_s = 2 * time.monotonic() - started_s + self._team.grace_s
        for part in range(1, self._parts):
            payload = self._await_part(layer, part, until_s)
            parts.append(
                attend(part, self._parts) if payload is None else payload.view(parts[0].dtype).view_as(parts[0])
            )
        return separable.close_heads(rows, torch.cat(parts, dim=1))

    def _await_part(self, layer: int, part: int, until_s: float) -> Tensor | None:
        if not (helper := self._helpers.get(part)):
            return None
        started_s = time.monotonic()
        payload = helper.take(Kind.DATA, (self._number, layer, part), until_s)
        if payload is None:
            helper.invested_s += time.monotonic() - started_s
            self._lost_parts += 1
            self._team.dismiss(self._helpers.pop(part), has_failed=True)
        return payload
