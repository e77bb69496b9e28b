"""The kinds of residual rule: how a layer's parts read the residual stream, and how their results join it."""
