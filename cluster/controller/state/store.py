"""Saving a detached cluster's state for the next controller.

Each controller saves under a key of its own, so a late save cannot overwrite a successor's. It saves and then reads
the current epoch, while a successor raises the epoch and then loads. So either the successor sees a save, or the
controller that made it learns that it has been superseded before it acts on it.
"""

import asyncio
import copyreg
import io
import logging
import pickle
import zlib
from typing import Any

from moesaic.cluster.controller.processes.interfaces import Runtime, SupersededError
from moesaic.cluster.controller.processes.waits import START_TIMEOUT_S, answer_within
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.errors import MoesaicError
from moesaic.protos.process.back_off import BackOff
from moesaic.protos.process.logs import log_warning

logger = logging.getLogger(__name__)

_EPOCH_KEY = "epoch"
_CHECK_RESTS = 5  # times `rest_s` between two checks for a change that nobody has asked to save


def _state_key(epoch: int) -> str:
    return f"state-{epoch}"


async def save_first(runtime: Runtime, state: ClusterState) -> None:
    await runtime.save(_state_key(0), pickle.dumps(state))
    await runtime.save(_EPOCH_KEY, b"0")


async def take_over(runtime: Runtime) -> ClusterState | None:
    """Return the state for a new controller, or None if the cluster has ended."""
    state = await supersede(runtime)
    if state and state.epoch > 1:  # the last controller's node may be gone, and this one's may be new
        state.nodes = await runtime.nodes(state.nodes)
    return state


async def supersede(runtime: Runtime) -> ClusterState | None:
    """Supersede all earlier controllers, and return the latest state, or None if the cluster has ended.

    Two controllers must not raise the epoch at the same time. Ray and `serve` start a successor only after a death.
    """
    last_epoch = await runtime.load(_EPOCH_KEY)
    if last_epoch is None:
        return None
    epoch = int(last_epoch) + 1
    await runtime.save(_EPOCH_KEY, b"%d" % epoch)
    for earlier in reversed(range(epoch)):
        if saved := await runtime.load(_state_key(earlier)):
            await runtime.save(_state_key(epoch), saved)
            await runtime.save(_state_key(earlier), None)
            state: ClusterState = pickle.loads(saved)
            state.epoch = epoch
            return state
    await _check_epoch(runtime, epoch)
    await runtime.save(_EPOCH_KEY, None)  # the last controller died while it cleared the store
    return None


class StateStore:
    """The saves of one controller. It saves nothing unless the cluster is detached.

    Every change is saved in the background. A task also awaits `save` before a step that a successor must know about:
    starting or killing a process, switching to a placement, asking for nodes, or answering an order.
    """

    def __init__(self, runtime: Runtime, state: ClusterState) -> None:
        self._runtime = runtime
        self._state = state
        self._saved = b""
        self._saves_begun = 0
        self._last_save_done = 0
        self._one_at_a_time = asyncio.Lock()
        self._packed: dict[int, tuple[Placement, bytes]] = {}  # by `id`, for those in the state at the last check

    async def keep_saving(self) -> None:
        while self._runtime.is_detached:
            while self._pickle() == self._saved:
                await self._state.changes.next(after_s=_CHECK_RESTS * self._state.rest_s)
            await self.save()
            await asyncio.sleep(_CHECK_RESTS * self._state.rest_s)

    async def save(self) -> None:
        """Return once the present state is saved, or raise `SupersededError`. After the cluster's start, it retries."""
        begun_before = self._saves_begun
        back_off = BackOff(first_s=0.1, longest_s=5.0)
        async with self._one_at_a_time:
            while self._runtime.is_detached and self._last_save_done <= begun_before:  # callers that wait share a save
                self._saves_begun += 1
                try:
                    await answer_within("Ray's head", self._write(), START_TIMEOUT_S)
                    self._last_save_done = self._saves_begun
                except MoesaicError as error:
                    if not self._state.has_started:
                        raise
                    log_warning(logger, "cannot save the cluster's state", reason=str(error))
                    await asyncio.sleep(back_off.next_pause_s())

    async def clear(self) -> None:
        """Leave the runtime as it was found: put back another job's request for nodes, and delete what was saved."""
        if self._state.others_request is not None:
            await self._runtime.request_nodes([], [], self._state.others_request)
        if self._runtime.is_detached:  # the oldest state goes first, so that a successor never finds an outdated one
            for key in (*map(_state_key, range(self._state.epoch + 1)), _EPOCH_KEY):
                await self._runtime.save(key, None)

    def _pickle(self) -> bytes:
        """Placements are most of the state and rarely change, so each is pickled and compressed only once."""
        known = self._packed
        self._packed = {}

        def reduce(placement: Placement) -> Any:
            _, packed = known.get(id(placement)) or (placement, zlib.compress(pickle.dumps(placement), 1))
            self._packed[id(placement)] = placement, packed
            return _unpack, (packed,)

        pickler = pickle.Pickler(pickled := io.BytesIO())
        pickler.dispatch_table = copyreg.dispatch_table | {Placement: reduce}
        pickler.dump(self._state)
        return pickled.getvalue()

    async def _write(self) -> None:
        epoch = self._state.epoch
        pickled = self._pickle()
        if pickled != self._saved:
            self._saved = b""  # a save that fails or is cancelled may still take effect
            await self._runtime.save(_state_key(epoch), pickled)
            self._saved = pickled
        await _check_epoch(self._runtime, epoch)


def _unpack(packed: bytes) -> Any:
    return pickle.loads(zlib.decompress(packed))


async def _check_epoch(runtime: Runtime, epoch: int) -> None:
    if await runtime.load(_EPOCH_KEY) != b"%d" % epoch:
        await runtime.save(_state_key(epoch), None)
        raise SupersededError(f"a later controller has taken over from controller {epoch}")
