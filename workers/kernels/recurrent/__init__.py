"""The operations of recurrent layers: the gated delta rule and Mamba-2. `reference` defines them."""
