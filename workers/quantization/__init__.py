"""Quantizing a checkpoint, one layer at a time."""
