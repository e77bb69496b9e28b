"""Turning a request into the tokens, grammar and sampling settings that a worker needs."""
