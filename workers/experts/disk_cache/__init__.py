"""Experts on disk in the layout that kernels compute in, so that loading one costs the cores next to nothing."""
