"""Reading checkpoints, and the decoder that runs them. Describing or opening a model does not import torch."""
