"""The controller's handle on a Ray actor that hosts a router or a worker."""

import asyncio
import pickle
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Concatenate, NoReturn, cast

from ray.exceptions import RayError, RayTaskError

from moesaic.cluster.config.schema import LogConfig
from moesaic.cluster.controller.processes.control_api import SupersededError
from moesaic.cluster.controller.processes.runtime_interface import Arguments, Info, Method, Result
from moesaic.cluster.runtime.actor_host import PIECE_BYTES, ActorHost
from moesaic.protos.contracts.settings import RouterSettings, WorkerSettings
from moesaic.protos.errors import MoesaicError, UnavailableError


class ActorHandle:
    """A `Process` that is a Ray actor. Its `title` names it in errors, and `actor` resolves once Ray knows of it."""

    def __init__(self, title: str, actor: "asyncio.Future[Any]", epoch: int) -> None:
        self._title = title
        self._actor = actor
        self._epoch = epoch

    async def pid(self) -> int:
        return await self._call_host(ActorHost.pid)

    async def version(self) -> str:
        return await self._call_host(ActorHost.version)

    async def progress(self) -> int:
        return await self._call_host(ActorHost.progress)

    async def fetch(self, model: str, folder: Path, weights: bool, stall_timeout_s: float, files: list[str]) -> Path:
        return await self._call_host(ActorHost.fetch, model, folder, weights, stall_timeout_s, files)

    async def create(
        self, log: LogConfig, api: Callable[Arguments, object], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        pickled = pickle.dumps(args)
        for offset in range(0, len(pickled), PIECE_BYTES):
            await self._call_host(ActorHost.receive, pickled[offset : offset + PIECE_BYTES])
        await self._call_host(ActorHost.create, log.level, log.file)

    async def info(self, kind: type[Info]) -> Info | None:
        return cast(Info | None, await self._call_host(ActorHost.info))

    async def settings(self) -> RouterSettings | WorkerSettings:
        return cast(RouterSettings | WorkerSettings, await self._fetch_in_pieces(None))

    async def call(
        self, method: Method[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return cast(Result, await self._call_host(ActorHost.call, method.__name__, *args))

    async def call_for_large_result(self, method: Callable[[Any], Result]) -> Result:
        return cast(Result, await self._fetch_in_pieces(method.__name__))

    async def raise_when_lost(self) -> NoReturn:
        await self._call_host(ActorHost.wait_for_ever)

    async def _fetch_in_pieces(self, method: str | None) -> object:
        pickled = bytearray()
        while True:
            piece = await self._call_host(ActorHost.reply_piece, len(pickled), method)
            pickled += piece
            if len(piece) < PIECE_BYTES:
                return pickle.loads(pickled)

    async def _call_host(
        self,
        method: Callable[Concatenate[ActorHost, int, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        actor = await asyncio.shield(self._actor)
        call: Awaitable[Result] = getattr(actor, method.__name__).remote(self._epoch, *args, **kwargs)
        return await result_of(self._title, call)


async def result_of(title: str, call: Awaitable[Result]) -> Result:
    """Return the result of a Ray call, or raise its failure as one line."""
    try:
        return await call
    except RayTaskError as error:
        if isinstance(error.cause, SupersededError):
            raise error.cause from None
        if isinstance(error.cause, MoesaicError):
            raise type(error.cause)(f"{title}: {error.cause}") from None
        raise MoesaicError(f"{title} failed:\n{error.traceback_str}") from None
    except RayError as error:
        raise UnavailableError(f"{title} has died: {str(error).strip().splitlines()[-1][:300]}") from None
