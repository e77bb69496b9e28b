"""Models that only claim to be large, for layouts."""

from dataclasses import replace

from moesaic.workers.models.checkpoint.weight_map import ExpertWeights


def enlarged(layer):
    """With experts of 768 MiB."""
    matrix = replace(layer.feed_forward.experts[0].gate, shape=(8192, 8192))
    return replace(
        layer, feed_forward=replace(layer.feed_forward, experts=(ExpertWeights(matrix, matrix, matrix),) * 8)
    )
