"""The operations as Triton kernels.

Each kernel is compiled once for a model's shapes, and never specialized on anything that a batch decides. So every
batch runs the same machine code, and a token's bits depend on nothing else in it.
"""
