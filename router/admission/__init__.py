"""Deciding whether a request may enter: API keys, rate limits and memory limits."""
