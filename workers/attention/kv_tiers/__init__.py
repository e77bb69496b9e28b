"""Copies of cached blocks outside the worker: in DRAM, on disk, and in its siblings."""
