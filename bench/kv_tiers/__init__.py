"""The KV tiers: a returning context, a drained worker, the cost of writing, and a trace's hit rate."""
