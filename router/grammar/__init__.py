"""Turning a JSON schema into a grammar that constrains an answer."""
