"""Helping other attention workers, for as long as this one has no job of its own."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch

from moesaic.protos.errors import StrandedError
from moesaic.workers.attention.execution.forward import ForwardRunner
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.splitting.guest import CannotHelpError, Guest, RoundIsVoidError
from moesaic.workers.attention.splitting.messages import Kind, Mailbox
from moesaic.workers.attention.splitting.pieces import Pieces
from moesaic.workers.exchange.protocol.link import LinkLostError
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.exchange.siblings.channel import Channel, Message
from moesaic.workers.exchange.siblings.opening import accept_channels


class _Engine(Protocol):
    jobs_submitted: int

    def post(self, work: Callable[[], None]) -> None: ...

    def post_pass(self, work: Callable[[], None]) -> None: ...


class Host:
    """Accepts owners' links, and has one guest at a time. A job of its own sends the guest away, even in mid-round."""

    def __init__(
        self, engine: _Engine, scheduler: Scheduler, forward: ForwardRunner, end: LinkEnd, most_workers: int
    ) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._forward = forward
        self._pieces = Pieces(forward.cache, scheduler.cache.layout)
        self._guest: Guest | None = None
        self._last_round = 0  # of the guest's orders
        self._most_links = most_workers - 1
        self._channels: list[Channel] = []
        self._lock = threading.Lock()  # for that list
        self._acceptor = accept_channels(end, self._serve)
        self.port = self._acceptor.address.port

    def before_step(self) -> None:
        if self._guest and not self._scheduler.is_empty:
            self._send_away(self._guest.channel, self._last_round)

    def close(self) -> None:
        self._acceptor.close()
        with self._lock:
            for channel in self._channels:
                channel.close()

    def _serve(self, channel: Channel) -> None:
        with self._lock:
            guest = self._guest
            if len(self._channels) >= self._most_links:  # on a GPU, each takes memory
                idle = next((own for own in self._channels if not (guest and own is guest.channel)), channel)
                idle.close()
            self._channels.append(channel)
        try:
            channel.run(partial(self._on_message, channel, Mailbox()))
        finally:
            with self._lock:
                self._channels.remove(channel)
            self._engine.post(partial(self._drop, channel))

    def _on_message(self, channel: Channel, mailbox: Mailbox, message: Message) -> None:
        """Handle a message on the link's thread, so that a busy worker refuses an order without finishing its step."""
        if message.kind == Kind.DATA:
            mailbox.put(message)
        elif message.kind == Kind.VOID:
            mailbox.forget_before(message.numbers[0] + 1)
        elif message.kind == Kind.LEAVE:
            self._engine.post(partial(self._drop, channel))
        elif self._is_taken(channel):
            mailbox.forget_before(message.numbers[0] + 1)
            channel.send(Message(Kind.LEAVE, message.numbers[:1]))
            self._engine.post(partial(self._drop, channel))
        else:
            self._engine.post_pass(partial(self._carry_out, channel, mailbox, message))

    def _is_taken(self, channel: Channel) -> bool:
        guest = self._guest
        return bool(self._scheduler.running or (guest and guest.channel is not channel))

    @torch.inference_mode()
    def _carry_out(self, channel: Channel, mailbox: Mailbox, order: Message) -> None:
        experts = self._forward.experts
        try:
            if self._is_taken(channel) or not self._scheduler.is_empty:
                raise CannotHelpError
            self._guest = self._guest or self._new_guest(channel, mailbox)
            self._last_round = order.numbers[0]
            if isinstance(experts, RemoteExperts):
                experts.apply_changes()  # which also ends the calls of a pass that was cut short
            with contextlib.suppress(RoundIsVoidError):
                self._guest.carry_out(order, experts.confirm if isinstance(experts, RemoteExperts) else lambda: None)
        except (CannotHelpError, LinkLostError, StrandedError):
            self._send_away(channel, order.numbers[0])
        finally:
            mailbox.forget_before(order.numbers[0] + 1)
            self._forward.decoder.kernels.rest()

    def _new_guest(self, channel: Channel, mailbox: Mailbox) -> Guest:
        jobs = self._engine.jobs_submitted

        def must_leave() -> bool:
            return channel.has_ended or self._engine.jobs_submitted != jobs

        return Guest(self._forward, self._scheduler.cache, self._pieces, channel, mailbox, must_leave)

    def _send_away(self, channel: Channel, last_round: int) -> None:
        channel.send(Message(Kind.LEAVE, (last_round,)))
        self._drop(channel)

    def _drop(self, channel: Channel) -> None:
        if self._guest and self._guest.channel is channel:
            self._guest.release()
            self._guest = None
