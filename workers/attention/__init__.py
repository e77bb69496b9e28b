"""The attention worker: it schedules requests, runs all of the model but its experts, and samples."""
