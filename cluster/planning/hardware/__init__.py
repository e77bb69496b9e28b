"""The hardware that a plan is for: described in a file, known by name, or measured."""
