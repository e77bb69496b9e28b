"""Hyper-connections, which are several residual streams, and the gates of the models that have them."""
