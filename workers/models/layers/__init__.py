"""A model as a list of layers. Each has a mixer, a feed-forward part and a residual rule.

Each kind of part has one file, which takes it through three stages: a spec from config.json, its weights' places in a
checkpoint, and the loaded part with its forward pass. Only `loader` imports torch, so the controller and the planner
can use the first two stages without it. Tensor dimensions are as in `kernels.interface`.
"""
