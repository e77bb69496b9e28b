"""Trials of unpatched agents and their SDKs against Moesaic."""
