"""Deciding whether a request may enter: API keys, rate limits, room in the queue, and memory limits."""
