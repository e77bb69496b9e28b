"""What images add to a step's batch."""
