"""Setting sequences aside while the rows of their images are fetched."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from moesaic.protos.contracts.images import HELD_IMAGE_TOKENS
from moesaic.protos.contracts.kv_blocks import BLOCK_TOKENS
from moesaic.protos.errors import InvalidRequestError, MoesaicError, UnavailableError
from moesaic.protos.worker_pb2 import EncodeRequest, Progress
from moesaic.workers.attention.cache.manager import Hit
from moesaic.workers.attention.encoding.encoders import Encoders
from moesaic.workers.attention.scheduling.prompt_images import Image
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.shared_prompt import SharedPrompt

_MOST_HOLDS = 64  # each has a thread while it fetches


class _Engine(Protocol):
    """As much of `Engine` as the fetcher uses."""

    def post(self, work: Callable[[], None]) -> None: ...

    def wake(self) -> None: ...

    def refuse(self, sequence: Sequence, progress: Progress) -> None: ...


@dataclass(eq=False)
class _Hold:
    """The room that one prompt's rows take, for as long as any of its sequences has yet to compute them."""

    tokens: int = 0
    users: set[Sequence] = field(default_factory=set)
    waiters: list[Sequence] = field(default_factory=list)  # for the fetch that is under way, if one is
    cancelled: threading.Event = field(default_factory=threading.Event)


class ImageFetcher:
    """Gets the rows of the images that the prefix cache does not cover. It belongs to the engine's thread.

    A sequence has neither blocks nor a place among the running while it waits, so it holds up no text.
    """

    def __init__(
        self, scheduler: Scheduler, engine: _Engine, encoders: Encoders, most_tokens: int = HELD_IMAGE_TOKENS
    ) -> None:
        """It becomes the scheduler's last fetcher, since a prefix that an earlier one brings may cover the images."""
        self._encoders = encoders
        self._scheduler = scheduler
        self._engine = engine
        self._most_tokens = most_tokens
        self._holds: dict[SharedPrompt, _Hold] = {}
        self._parked: list[Sequence] = []  # until there is room
        scheduler.fetchers.append(self)

    def after_step(self) -> None:
        """Free the rows that are no longer needed. After a preemption, a sequence asks for them again."""
        for prompt, hold in list(self._holds.items()):
            hold.users = {own for own in hold.users if not own.is_removed and own.computed < prompt.images[-1].end}
            if not hold.users:
                self._release(prompt)
        if self._parked and not self._holds:
            self._unpark()

    def close(self) -> None:
        for hold in self._holds.values():
            hold.cancelled.set()

    def abandon(self) -> bool:
        """As `Fetching.abandon`. Its sequences hold no blocks."""
        return False

    def takes(self, sequence: Sequence, keys: list[bytes], hit: Hit) -> bool:
        """As `Fetching.takes`."""
        prompt = sequence.prompt
        needed = [image for image in prompt.images if image.end > hit.length * BLOCK_TOKENS]
        if not needed:
            return False
        missing = {image.digest: image for image in needed if image.digest not in prompt.image_rows}
        tokens = sum(image.tokens for image in missing.values())
        hold = self._holds.get(prompt)
        if not hold and (self._parked or not self._has_room(tokens)):
            self._parked.append(sequence)
        else:
            # A prompt that has a hold never waits for more room, or two could wait for each other.
            hold = self._holds.setdefault(prompt, _Hold())
            hold.users.add(sequence)
            if not missing:
                return False
            if not hold.waiters:
                hold.tokens += tokens
                fetch = partial(self._fetch, prompt, hold, list(missing.values()))
                threading.Thread(target=fetch, name="fetch images", daemon=True).start()
            hold.waiters.append(sequence)
        self._scheduler.in_pool.add(sequence)
        return True

    def _has_room(self, tokens: int) -> bool:
        held_tokens = sum(hold.tokens for hold in self._holds.values())
        return not self._holds or (len(self._holds) < _MOST_HOLDS and held_tokens + tokens <= self._most_tokens)

    def _release(self, prompt: SharedPrompt) -> None:
        self._holds.pop(prompt).cancelled.set()
        prompt.image_rows = {}
        self._unpark()

    def _unpark(self) -> None:
        if self._parked:
            self._engine.wake()
        while self._parked:
            self._scheduler.end_fetch(self._parked.pop())

    def _fetch(self, prompt: SharedPrompt, hold: _Hold, images: list[Image]) -> None:
        """Encode the images, on a thread of its own. They go one at a time, so that other requests get their turns."""
        outcome: Callable[[], None]
        try:
            requests = (EncodeRequest(image=image.message, cache_owner=prompt.cache_owner) for image in images)
            rows = {own.image.digest: self._encoders.encode(own, hold.cancelled) for own in requests}
            outcome = partial(self._finish, prompt, hold, rows)
        except MoesaicError as error:
            outcome = partial(self._fail, hold, error)
        self._engine.post(outcome)

    def _finish(self, prompt: SharedPrompt, hold: _Hold, rows: dict[bytes, bytearray]) -> None:
        if not hold.cancelled.is_set():
            prompt.image_rows = prompt.image_rows | rows
        while hold.waiters:
            self._scheduler.end_fetch(hold.waiters.pop())

    def _fail(self, hold: _Hold, error: MoesaicError) -> None:
        is_invalid = isinstance(error, InvalidRequestError)
        is_unavailable = isinstance(error, UnavailableError)
        while hold.waiters:
            if not (sequence := hold.waiters.pop()).is_removed:
                progress = Progress(error=str(error), is_invalid=is_invalid, is_unavailable=is_unavailable)
                self._engine.refuse(sequence, progress)
