"""Deciding which sequences each step computes."""
