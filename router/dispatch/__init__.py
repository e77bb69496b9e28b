"""Giving each answer to an attention worker, and to another if that one is lost."""
