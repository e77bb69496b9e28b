"""What the commands print about a cluster and its models."""
