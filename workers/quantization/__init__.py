"""Quantizing a checkpoint's experts, one layer at a time."""
