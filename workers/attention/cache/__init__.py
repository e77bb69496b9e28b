"""Managing the blocks of the KV cache."""
