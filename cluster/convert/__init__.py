"""`moesaic convert`: writing a quantized copy of a checkpoint."""
