"""Reading checkpoints, and the decoder that runs them. Only `decoder` and `tensors` import torch."""
