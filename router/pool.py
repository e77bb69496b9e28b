"""The attention workers that a router can use now."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from moesaic.protos.blocks import BLOCK_TOKENS
from moesaic.protos.errors import UnavailableError
from moesaic.protos.network import Address
from moesaic.protos.worker_pb2 import Load, Step
from moesaic.router.dispatch import Dispatcher
from moesaic.router.worker_stream import WorkerStream

logger = logging.getLogger(__name__)


class WorkerPool:
    def __init__(self, timeout_s: float, secret: str, on_step: Callable[[Step], None]) -> None:
        self.changed = asyncio.Event()  # for one listener, who clears it
        self.lost: dict[str, str] = {}  # why, by worker id
        self._timeout_s = timeout_s
        self._secret = secret
        self._on_step = on_step
        self._streams: dict[str, WorkerStream] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._dispatcher = Dispatcher()
        self._why_empty = "the cluster is still starting"

    @property
    def ready(self) -> bool:
        return bool(self._streams)

    @property
    def streams(self) -> list[WorkerStream]:
        return list(self._streams.values())

    def total_load(self) -> Load:
        loads = [stream.load for stream in self._streams.values()]
        return Load(
            **{field.name: sum(getattr(load, field.name) for load in loads) for field in Load.DESCRIPTOR.fields}
        )

    def largest_cache_tokens(self) -> int:
        if not self._streams:
            raise UnavailableError(self._why_empty)
        return max(map(_cache_tokens, self._streams.values()))

    def choose(self, block_keys: Sequence[bytes], max_length: int) -> WorkerStream:
        loads = {
            name: stream.open_jobs for name, stream in self._streams.items() if _cache_tokens(stream) >= max_length
        }
        if not loads:  # lost while the request was being tokenized
            raise UnavailableError(self._why_empty)
        return self._streams[self._dispatcher.choose(block_keys, loads)]

    async def add(self, worker_id: str, address: Address, prefix_cache: bool) -> None:
        """Returns once the worker has answered."""
        stream = WorkerStream(worker_id, address, self._timeout_s, self._secret, self._on_step)
        task, connected = asyncio.create_task(self._keep(stream)), asyncio.create_task(stream.connected.wait())
        self._tasks.append(task)
        await asyncio.wait([task, connected], return_when=asyncio.FIRST_COMPLETED)
        connected.cancel()
        if task.done():
            raise UnavailableError(self._why_empty)
        self._streams[worker_id] = stream
        self._dispatcher.add_worker(worker_id, stream.load.total_blocks if prefix_cache else 0)
        self.changed.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep(self, stream: WorkerStream) -> None:
        error = UnavailableError("the cluster is stopping")
        try:
            error = await stream.run()
        except Exception as bug:
            logger.exception("The stream to %s has failed", stream.id)
            error = UnavailableError(f"the stream to attention worker {stream.id} failed: {bug}")
        finally:
            if self._streams.pop(stream.id, None):
                self._dispatcher.remove_worker(stream.id)
            self.lost[stream.id] = self._why_empty = str(error)
            stream.fail_jobs(error)
            self.changed.set()


def _cache_tokens(stream: WorkerStream) -> int:
    return stream.load.total_blocks * BLOCK_TOKENS
