"""What a router publishes about its cluster."""
