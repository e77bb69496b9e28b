"""Attention over some of the earlier tokens: those that an indexer selects, a window, or compressed entries."""
