"""Checks that refuse oversized work before it starts."""
