"""Running a planned step through the model."""
