"""The rendezvous of a two-rank group. It uses the link's own socket, so it needs no server and no further port."""

import base64
import contextlib
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Store

from moesaic.protos.process.silence import SilenceTimer
from moesaic.workers.exchange.protocol.wire import Header, Kind, Wire


class WireStore(Store):
    """A key-value store for torch.distributed, which sends each key to the other end of a wire."""

    def __init__(self, wire: Wire) -> None:
        super().__init__()
        self._wire = wire
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = bytes(value)
        if "finished" not in self._values:  # after that the wire carries calls, and torch sets keys on errors
            self._wire.send_note(key=key, value=base64.b64encode(value).decode())

    def get(self, key: str) -> bytes:
        while key not in self._values:
            note = self._wire.receive_note()
            self._values[note["key"]] = base64.b64decode(note["value"])
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def finish(self) -> None:
        """Leave nothing of the rendezvous unread on the wire."""
        self._wire.send_note(key="finished", value="")
        self.get("finished")


class PeerWatch:
    """Exchanges signs of life with the other end of a wire, while a slow set-up keeps both ends' own threads busy."""

    def __init__(self, wire: Wire, limit_s: float, tick_s: float) -> None:
        self.silence = SilenceTimer(limit_s, tick_s)
        self._wire = wire

    def is_lost(self) -> bool:
        """Call it at every tick. It hangs up on a silent peer, which ends any wait for that peer's notes."""
        with contextlib.suppress(OSError):
            self._wire.send(Header(Kind.ALIVE))
        self.silence.tick()
        self.silence.note_progress(self._wire.signs_of_life())
        if self.silence.has_expired:
            self._wire.hang_up()
        return self._wire.wait_for_hang_up(0)
