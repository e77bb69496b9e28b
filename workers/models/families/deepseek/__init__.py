"""DeepSeek's models, and those of other makers that have their architecture."""
