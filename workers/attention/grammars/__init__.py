"""Holding answers to their grammars."""
