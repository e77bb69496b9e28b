"""Running the calls of prefill workers in pieces, so that a decode step's call never waits for more than one."""

import threading
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moesaic.workers.exchange.protocol.received import Compute, ExpertRows

_PIECE_S = {"cpu": 1e-3, "cuda": 3e-4}  # a decode step may wait so long in each layer
_LONE_PIECE_S = 0.05  # while no other calls come, since larger pieces are more efficient
_LONE_AFTER_S = 1.0
_LEAST_PAIRS = 64  # with fewer, reading an expert's weights would take most of a piece's time
_YIELDED_PIECES = 4  # other calls get so many times a piece's time before the next piece, at most
_POLL_S = 1e-4
_SMOOTHING = 0.2


class BackgroundCalls:
    """Cuts a call into runs of (row, expert) pairs, sorted by expert, so that the cuts read few weights again.

    Each pair's output is the same in any company, so the pieces change no bit.
    """

    def __init__(self, run_piece: Compute, count_others: Callable[[], object], device: torch.device) -> None:
        """`count_others` gives a value that changes whenever another call has been answered."""
        self._run_piece = run_piece
        self._count_others = count_others
        self._piece_s = _PIECE_S[device.type]
        self._others = count_others()
        self._others_seen_s = float("-inf")
        self._pair_s = self._piece_s / _LEAST_PAIRS
        self._turn = threading.Lock()  # one call at a time, or decode calls would queue behind a piece of each

    def compute(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> tuple[int, int]:
        """As `Compute`."""
        with self._turn:
            started_ns = time.time_ns()
            tokens, ranks = torch.nonzero(expert_ids >= 0, as_tuple=True)
            if len(tokens) != len(out):
                raise ValueError("a call's ids disagree with its number of outputs")
            experts, order = expert_ids[tokens, ranks].sort(stable=True)
            done = 0
            while done < len(order):
                piece = slice(done, done + self._next_size())
                ids = expert_ids.new_full((len(order[piece]), expert_ids.shape[1]), -1)
                ids[:, 0] = experts[piece]
                outputs = out.new_empty(len(ids), out.shape[1])
                first_ns, last_ns = self._run_piece(layer, rows.index_select(0, tokens[order[piece]]), ids, outputs)
                out.index_copy_(0, order[piece], outputs)
                done += len(ids)
                piece_s = max(last_ns - first_ns, 1) / 1e9
                if len(ids) >= _LEAST_PAIRS:
                    self._pair_s += _SMOOTHING * (piece_s / len(ids) - self._pair_s)
                self._give_way(piece_s)
            return started_ns, time.time_ns()

    def compute_each(self, layer: int, calls: Sequence[ExpertRows]) -> None:
        """As `ComputeTogether`."""
        for call in calls:
            try:
                call.result = self.compute(layer, call.rows, call.expert_ids, call.out)
            except Exception as error:
                call.result = error

    def _next_size(self) -> int:
        self._have_others_run()
        is_alone = time.monotonic() > self._others_seen_s + _LONE_AFTER_S
        return max(int((_LONE_PIECE_S if is_alone else self._piece_s) / self._pair_s), _LEAST_PAIRS)

    def _give_way(self, piece_s: float) -> None:
        """Wait for the calls that have come during a piece, but not for so long that they starve the next piece."""
        until_s = time.monotonic() + _YIELDED_PIECES * piece_s
        while self._have_others_run() and time.monotonic() < until_s:
            time.sleep(_POLL_S)

    def _have_others_run(self) -> bool:
        """Whether other calls were answered since this was last asked."""
        before, self._others = self._others, self._count_others()
        if self._others != before:
            self._others_seen_s = time.monotonic()
        return self._others != before
