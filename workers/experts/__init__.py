"""Holding experts and running them, in an expert worker or inside an attention worker."""
