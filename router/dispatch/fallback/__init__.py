"""Passing new requests to another cluster, or to any OpenAI-compatible server, while this one cannot serve."""

from moesaic.router.dispatch.fallback.forwarding import Fallback, Forwarded

__all__ = ["Fallback", "Forwarded"]
