"""Dense weights that do not all fit in an attention worker's memory, and stream through it in every step."""
