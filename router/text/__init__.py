"""Turning text into tokens, and tokens into text."""
