"""The command that measures a server under load."""

from moesaic.protos.errors import MoesaicError


def bench() -> None:
    """Measure the latency and throughput of this or any OpenAI-compatible server."""
    raise MoesaicError("this command is not written yet")
