"""Multiplying by the transposes of a quantized matrix's heads, as latent attention does. `reference` defines it."""
