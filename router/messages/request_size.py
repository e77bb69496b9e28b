"""The largest request. It has a module of its own, since the client needs it and must import little."""

MAX_REQUEST_BYTES = 8 << 20
